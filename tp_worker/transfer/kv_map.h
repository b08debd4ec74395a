/* Where the bytes that a page id names lie on one rank, and which of them a rank of another instance needs.
 *
 * A plane is a tensor with a row for each page. A row has some parts (keys, values), and each part has this rank's
 * heads. Ranks divide the heads or, if there are too few, hold copies of them. A latent is one head, which all hold. */
#pragma once

#include "common/memory.h"
#include "common/text.h"
#include "kernels/copier.h"

/* Among the ranks of a shard. */
typedef struct {
    int32_t rank;
    int32_t count;
} Place;

typedef struct {
    char *data;
    const char *type_name;
    int32_t parts;
    int32_t all_heads;
    size_t head_bytes;
} KvPlane;

typedef struct {
    Place place;
    int32_t page_count;
    char *allocation; /* that holds every plane */
    ARRAY(KvPlane) planes;
} KvMap;

/* Whether that many ranks can share out the heads. */
bool kv_map_can_split(const KvMap *map, int32_t rank_count);
size_t kv_map_page_bytes(const KvMap *map);
/* Of the largest part of a page, which no piece exceeds. */
size_t kv_map_part_bytes(const KvMap *map);
/* In words. It is the same for two maps exactly if pages can pass between them. */
void kv_map_describe(const KvMap *map, TextBuffer *out);

typedef struct {
    size_t offset; /* in a page */
    size_t stride; /* from page to page */
} Extent;

typedef struct {
    size_t plane;
    size_t bytes;
    Extent at_source;
    Extent at_reader;
} Piece;

/* The part of every page that one rank reads from one rank. Over a source's shard, each byte is read once. */
typedef struct {
    ARRAY(Piece) pieces;
    size_t page_bytes;
    Strip *strips; /* room for one a piece */
} KvSlice;

KvSlice kv_slice_make(const KvMap *map, Place source, Place reader);
void kv_slice_release(KvSlice *slice);

/* A run of a slice's pieces. A large page travels as several, so that each stays in the cache from copy to copy. */
typedef struct {
    size_t first_piece;
    size_t end_piece;
    size_t page_bytes;
} Band;

/* The longest from `first_piece` that is within `most_bytes` or is a single piece. Past the last piece it is empty. */
Band kv_slice_band(const KvSlice *slice, size_t first_piece, size_t most_bytes);

/* One end of a copy: some pages of a rank's planes, or without planes the band of each page end to end. */
typedef struct {
    const KvPlane *planes;
    const int32_t *pages;
    char *packed;
} KvEnd;

bool kv_slice_copy(const KvSlice *slice, Band band, Copier *copier, KvEnd source, KvEnd reader, size_t page_count,
                   Error *error);
/* Whether all are pages that a request can hold, in a pool of `pool_pages`. */
bool kv_pages_are_valid(const int32_t *pages, size_t count, int32_t pool_pages);
