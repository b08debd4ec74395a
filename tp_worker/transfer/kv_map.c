#include "tp_worker/transfer/kv_map.h"

#include "common/arithmetic.h"

typedef struct {
    int32_t first;
    int32_t count;
} Heads;

static Heads held_heads(const KvPlane *plane, Place place)
{
    return (Heads){place.rank * plane->all_heads / place.count, MAX(plane->all_heads / place.count, 1)};
}

bool kv_map_can_split(const KvMap *map, int32_t rank_count)
{
    for (size_t i = 0; i < map->planes.count; i++)
        if (map->planes.items[i].all_heads % rank_count && rank_count % map->planes.items[i].all_heads)
            return false;
    return true;
}

static Extent extent_of(const KvPlane *plane, Heads held, int32_t part, int32_t head)
{
    return (Extent){(size_t)(part * held.count + head - held.first) * plane->head_bytes,
                    (size_t)plane->parts * held.count * plane->head_bytes};
}

size_t kv_map_page_bytes(const KvMap *map)
{
    size_t bytes = 0;
    for (const KvPlane *plane = map->planes.items; plane < map->planes.items + map->planes.count; plane++)
        bytes += (size_t)plane->parts * held_heads(plane, map->place).count * plane->head_bytes;
    return bytes;
}

size_t kv_map_part_bytes(const KvMap *map)
{
    size_t bytes = 0;
    for (const KvPlane *plane = map->planes.items; plane < map->planes.items + map->planes.count; plane++)
        bytes = MAX(bytes, held_heads(plane, map->place).count * plane->head_bytes);
    return bytes;
}

static bool are_alike(const KvPlane *a, const KvPlane *b)
{
    return a->parts == b->parts && a->all_heads == b->all_heads && a->head_bytes == b->head_bytes &&
           strcmp(a->type_name, b->type_name) == 0;
}

void kv_map_describe(const KvMap *map, TextBuffer *out)
{
    const KvPlane *planes = map->planes.items;
    for (size_t first = 0, end = 0; first < map->planes.count; first = end) {
        while (end < map->planes.count && are_alike(&planes[first], &planes[end]))
            end++;
        text_buffer_format(out, "%s%zu x %s[%d][%d][%zu bytes]", first ? " + " : "", end - first,
                           planes[first].type_name, planes[first].parts, planes[first].all_heads,
                           planes[first].head_bytes);
    }
}

/* Where several ranks hold a head, readers spread over them. Between shards of one size, each reads its twin. */
static bool answers_for_its_heads(const KvPlane *plane, Place source, Place reader)
{
    int32_t copies = MAX(source.count / plane->all_heads, 1);
    return source.rank % copies == reader.rank % copies;
}

KvSlice kv_slice_make(const KvMap *map, Place source, Place reader)
{
    KvSlice slice = {0};
    for (size_t i = 0; i < map->planes.count; i++) {
        const KvPlane *plane = &map->planes.items[i];
        Heads has = held_heads(plane, source), needs = held_heads(plane, reader);
        int32_t first = MAX(has.first, needs.first), end = MIN(has.first + has.count, needs.first + needs.count);
        if (first >= end || !answers_for_its_heads(plane, source, reader))
            continue;
        size_t bytes = (size_t)(end - first) * plane->head_bytes;
        for (int32_t part = 0; part < plane->parts; part++)
            array_push(&slice.pieces,
                       (Piece){i, bytes, extent_of(plane, has, part, first), extent_of(plane, needs, part, first)});
        slice.page_bytes += plane->parts * bytes;
    }
    slice.strips = NEW_ARRAY(Strip, slice.pieces.count);
    return slice;
}

void kv_slice_release(KvSlice *slice)
{
    free(slice->pieces.items);
    free(slice->strips);
}

Band kv_slice_band(const KvSlice *slice, size_t first_piece, size_t most_bytes)
{
    Band band = {first_piece, .end_piece = first_piece};
    for (; band.end_piece < slice->pieces.count; band.end_piece++) {
        size_t bytes = band.page_bytes + slice->pieces.items[band.end_piece].bytes;
        if (band.page_bytes && bytes > most_bytes)
            break;
        band.page_bytes = bytes;
    }
    return band;
}

bool kv_slice_copy(const KvSlice *slice, Band band, Copier *copier, KvEnd source, KvEnd reader, size_t page_count,
                   Error *error)
{
    size_t strip_count = band.end_piece - band.first_piece, packed_offset = 0;
    for (size_t i = 0; i < strip_count; i++) {
        const Piece *piece = &slice->pieces.items[band.first_piece + i];
        slice->strips[i] = (Strip){
            .to = reader.planes ? reader.planes[piece->plane].data + piece->at_reader.offset
                                : reader.packed + packed_offset,
            .from = source.planes ? source.planes[piece->plane].data + piece->at_source.offset
                                  : source.packed + packed_offset,
            .to_stride = reader.planes ? piece->at_reader.stride : band.page_bytes,
            .from_stride = source.planes ? piece->at_source.stride : band.page_bytes,
            .bytes = piece->bytes,
        };
        packed_offset += piece->bytes;
    }
    return copier->copy(copier, &(PageCopy){slice->strips, strip_count, reader.pages, source.pages, page_count}, error);
}

bool kv_pages_are_valid(const int32_t *pages, size_t count, int32_t pool_pages)
{
    for (size_t i = 0; i < count; i++)
        if (pages[i] < 1 || pages[i] >= pool_pages)
            return false;
    return true;
}
