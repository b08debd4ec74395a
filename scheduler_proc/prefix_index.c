#include "scheduler_proc/prefix_index.h"

#include <xxhash.h>

#include "common/error.h"
#include "common/memory.h"

typedef struct {
    PageId parent;
    PageId next_in_bucket;
    int32_t child_count;
    uint32_t hash;
    char *salt;
    size_t salt_length;
} Node;

struct PrefixIndex {
    int32_t page_count;
    int32_t page_tokens;
    uint32_t bucket_mask;
    PageId *buckets;
    Node *nodes;     /* by page */
    int32_t *tokens; /* by page */
};

PrefixIndex *prefix_index_create(int32_t page_count, int32_t page_tokens)
{
    size_t bucket_count = 1;
    while (bucket_count < (size_t)page_count)
        bucket_count *= 2;
    PrefixIndex *index = NEW(PrefixIndex);
    *index = (PrefixIndex){
        .page_count = page_count,
        .page_tokens = page_tokens,
        .bucket_mask = (uint32_t)(bucket_count - 1),
        .buckets = NEW_ARRAY(PageId, bucket_count),
        .nodes = NEW_ARRAY(Node, page_count),
        .tokens = NEW_ARRAY(int32_t, (size_t)page_count * page_tokens),
    };
    return index;
}

void prefix_index_destroy(PrefixIndex *index)
{
    for (int32_t page = 0; page < index->page_count; page++)
        free(index->nodes[page].salt);
    free(index->buckets);
    free(index->nodes);
    free(index->tokens);
    free(index);
}

static size_t page_token_bytes(const PrefixIndex *index)
{
    return (size_t)index->page_tokens * sizeof(int32_t);
}

static int32_t *tokens_of(const PrefixIndex *index, PageId page)
{
    return index->tokens + (size_t)page * index->page_tokens;
}

static uint32_t hash_key(const PrefixIndex *index, PrefixKey key)
{
    uint64_t seed = key.parent == NO_PAGE ? XXH3_64bits(key.salt.bytes, key.salt.length) : (uint64_t)key.parent;
    return (uint32_t)XXH64(key.tokens, page_token_bytes(index), seed);
}

static bool has_key(const PrefixIndex *index, PageId page, PrefixKey key)
{
    const Node *node = &index->nodes[page];
    return node->parent == key.parent && memcmp(tokens_of(index, page), key.tokens, page_token_bytes(index)) == 0 &&
           (key.parent != NO_PAGE || text_equal(key.salt, (Text){node->salt, node->salt_length}));
}

PageId prefix_index_find(const PrefixIndex *index, PrefixKey key)
{
    uint32_t hash = hash_key(index, key);
    PageId page = index->buckets[hash & index->bucket_mask];
    while (page != NO_PAGE && !(index->nodes[page].hash == hash && has_key(index, page, key)))
        page = index->nodes[page].next_in_bucket;
    return page;
}

void prefix_index_add(PrefixIndex *index, PrefixKey key, PageId page)
{
    uint32_t hash = hash_key(index, key);
    PageId *bucket = &index->buckets[hash & index->bucket_mask];
    Node *node = &index->nodes[page];
    *node = (Node){.parent = key.parent, .next_in_bucket = *bucket, .hash = hash};
    *bucket = page;
    memcpy(tokens_of(index, page), key.tokens, page_token_bytes(index));
    index->nodes[key.parent].child_count++;
    if (key.parent == NO_PAGE && key.salt.length) {
        node->salt = memory_copy(key.salt.bytes, key.salt.length);
        node->salt_length = key.salt.length;
    }
}

void prefix_index_remove(PrefixIndex *index, PageId page)
{
    Node *node = &index->nodes[page];
    CHECK(node->child_count == 0);
    PageId *place = &index->buckets[node->hash & index->bucket_mask];
    while (*place != page) {
        CHECK(*place != NO_PAGE);
        place = &index->nodes[*place].next_in_bucket;
    }
    *place = node->next_in_bucket;
    index->nodes[node->parent].child_count--;
    free(node->salt);
    *node = (Node){0};
}

PageId prefix_index_parent(const PrefixIndex *index, PageId page)
{
    return index->nodes[page].parent;
}
