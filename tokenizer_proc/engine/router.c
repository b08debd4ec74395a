#include "tokenizer_proc/engine/router.h"

#include <xxhash.h>

#include "common/memory.h"

enum {
    BLOCK_TOKENS = 32,
    ENTRIES_PER_BLOCK = 8,   /* in a direct-mapped table, few enough blocks then push each other out */
    WORTHWHILE_FRACTION = 4, /* a match of less than this part of the prompt saves too little to steer by */
    TOLERATED_SEQUENCES = 4, /* a match wins until its replica has this many, and half as many again, more */
};

typedef enum {
    BY_PREFIX,
    BY_TURN,
    BY_SEQUENCES,
    BY_TOKENS,
} Method;

typedef struct {
    uint64_t hash;   /* of the prompt up to the end of one block */
    int64_t sent_at; /* Memory.blocks_sent when it was last used */
} Entry;

typedef struct {
    Entry *entries;
    int64_t blocks_sent; /* only those that were new to the replica */
} Memory;

struct Router {
    Method method;
    int32_t replica_count;
    int32_t turn; /* the replica that wins a tie */
    int64_t cache_blocks;
    size_t entry_count;
    Memory *memories;       /* for each replica */
    ARRAY(uint64_t) hashes; /* of the prompt being placed */
};

static Method find_method(const char *name, bool has_cache)
{
    if (strcmp(name, "round_robin") == 0)
        return BY_TURN;
    if (strcmp(name, "total_tokens") == 0)
        return BY_TOKENS;
    return strcmp(name, "total_requests") == 0 || !has_cache ? BY_SEQUENCES : BY_PREFIX;
}

Router *router_create(const char *method, int32_t replica_count, int64_t cache_tokens)
{
    Router *router = NEW(Router);
    router->replica_count = replica_count;
    router->cache_blocks = cache_tokens / BLOCK_TOKENS;
    router->method = replica_count == 1 ? BY_TURN : find_method(method, router->cache_blocks > 0);
    router->entry_count = router->method == BY_PREFIX ? router->cache_blocks * ENTRIES_PER_BLOCK : 0;
    router->memories = NEW_ARRAY(Memory, replica_count);
    for (int32_t i = 0; i < replica_count; i++)
        router->memories[i].entries = NEW_ARRAY(Entry, router->entry_count);
    return router;
}

void router_destroy(Router *router)
{
    if (!router)
        return;
    for (int32_t i = 0; i < router->replica_count; i++)
        free(router->memories[i].entries);
    free(router->memories);
    free(router->hashes.items);
    free(router);
}

static void hash_prefixes(Router *router, RoutedPrompt prompt)
{
    router->hashes.count = 0;
    uint64_t hash = XXH3_64bits(prompt.cache_salt.bytes, prompt.cache_salt.length);
    for (size_t start = 0; start + BLOCK_TOKENS <= prompt.count; start += BLOCK_TOKENS) {
        hash = XXH3_64bits_withSeed(prompt.tokens + start, BLOCK_TOKENS * sizeof *prompt.tokens, hash);
        array_push(&router->hashes, hash);
    }
}

/* A hash covers all blocks before its own, so the last one found decides, and a lost entry costs one block at most. */
static size_t matched_blocks(const Router *router, const Memory *memory)
{
    for (size_t count = router->hashes.count; count > 0; count--) {
        uint64_t hash = router->hashes.items[count - 1];
        const Entry *entry = &memory->entries[hash % router->entry_count];
        if (entry->hash == hash && memory->blocks_sent - entry->sent_at < router->cache_blocks)
            return count;
    }
    return 0;
}

static void remember_prefixes(const Router *router, Memory *memory)
{
    memory->blocks_sent += (int64_t)(router->hashes.count - matched_blocks(router, memory));
    for (size_t i = 0; i < router->hashes.count; i++) {
        uint64_t hash = router->hashes.items[i];
        memory->entries[hash % router->entry_count] = (Entry){hash, memory->blocks_sent};
    }
}

static int64_t weigh(const Router *router, Backlog backlog)
{
    if (router->method == BY_TURN)
        return 0;
    return router->method == BY_TOKENS ? backlog.tokens : backlog.sequences;
}

static int32_t least_loaded(const Router *router, const Backlog *backlogs)
{
    int32_t best = router->turn;
    for (int32_t i = 1; i < router->replica_count; i++) {
        int32_t replica = (router->turn + i) % router->replica_count;
        if (!backlogs[replica].is_down &&
            (backlogs[best].is_down || weigh(router, backlogs[replica]) < weigh(router, backlogs[best])))
            best = replica;
    }
    return best;
}

static int32_t best_match(const Router *router, const Backlog *backlogs, int32_t idlest)
{
    int32_t tolerated = backlogs[idlest].sequences * 3 / 2 + TOLERATED_SEQUENCES;
    int32_t best = idlest;
    size_t best_blocks = matched_blocks(router, &router->memories[idlest]);
    for (int32_t replica = 0; replica < router->replica_count; replica++) {
        if (replica == idlest || backlogs[replica].is_down || backlogs[replica].sequences > tolerated)
            continue;
        size_t blocks = matched_blocks(router, &router->memories[replica]);
        bool is_better =
            blocks > best_blocks || (blocks == best_blocks && backlogs[replica].sequences < backlogs[best].sequences);
        if (is_better && blocks * WORTHWHILE_FRACTION >= router->hashes.count) {
            best = replica;
            best_blocks = blocks;
        }
    }
    return best;
}

int32_t router_place(Router *router, RoutedPrompt prompt, const Backlog *backlogs, int32_t pinned)
{
    int32_t replica = pinned >= 0 ? pinned : least_loaded(router, backlogs);
    if (router->method == BY_PREFIX) {
        hash_prefixes(router, prompt);
        if (pinned < 0)
            replica = best_match(router, backlogs, replica);
        remember_prefixes(router, &router->memories[replica]);
    }
    if (pinned < 0)
        router->turn = (replica + 1) % router->replica_count;
    return replica;
}

void router_forget_prefixes(Router *router, int32_t replica)
{
    router->memories[replica].blocks_sent += router->cache_blocks;
}
