/* The choice of a replica for each sequence, under --dp.
 *
 * The router does not see the schedulers' prefix caches. It remembers which prefixes it sent where, and forgets one
 * once as many newer tokens have gone to that replica as its KV pool holds. */
#pragma once

#include <stdint.h>

#include "common/text.h"

typedef struct Router Router;

/* The unfinished sequences that a replica has been given. */
typedef struct {
    int32_t sequences;
    int64_t tokens; /* their prompts, and the most that they may generate */
    bool is_down;   /* it is given nothing; at least one replica must be up */
} Backlog;

typedef struct {
    const int32_t *tokens;
    size_t count;
    Text cache_salt;
} RoutedPrompt;

/* `method` is a value of --load-balance-method. `cache_tokens` is 0 where there is no prefix cache. */
Router *router_create(const char *method, int32_t replica_count, int64_t cache_tokens);
void router_destroy(Router *router);

/* `backlogs` has one entry for each replica. A `pinned` replica other than -1 is only recorded, and returned. */
int32_t router_place(Router *router, RoutedPrompt prompt, const Backlog *backlogs, int32_t pinned);
void router_forget_prefixes(Router *router, int32_t replica);
