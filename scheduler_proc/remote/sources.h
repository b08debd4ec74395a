/* The prefill instances that a decode instance knows, and its session with each:
 *
 *   DOWN -> GREETING        it is dialled
 *   GREETING -> ATTACHING   it has answered, and its terms are ours
 *   ATTACHING -> UP         every mover has reached its ranks
 *   any -> DOWN             it refuses, hangs up or falls silent; it is dialled again shortly */
#pragma once

#include "common/disaggregation.h"
#include "scheduler_proc/remote/outlet.h"
#include "scheduler_proc/remote/prefix_memory.h"
#include "scheduler_proc/remote/terms.h"

typedef enum {
    SOURCE_DOWN,
    SOURCE_GREETING,
    SOURCE_ATTACHING,
    SOURCE_UP,
} SourceState;

typedef struct {
    PeerAddress address;
    PeerAddress server; /* the address of its server's instance 0, by which flags and requests name it */
    SourceState state;
    bool has_failed; /* and so no request waits for it to come up */
    uint64_t line;   /* also its name to the movers */
    int64_t deadline_ns;
    int64_t named_ns;
    RankSet attached;
    int32_t shard_count;
    int64_t pending_tokens;
    uint64_t last_choice;
    PrefixMemory prefixes;
    Error complaint; /* the last one logged */
} Source;

/* A bit for each place in Sources.items. */
typedef uint64_t SourceSet;

typedef struct {
    const Scheduler *scheduler;
    Terms *terms;
    RemoteOutlet outlet;
    Source *items[PREFILL_INSTANCES_MAX]; /* NULL where there is none */
    uint64_t line_count;
    uint64_t choice_count;
    int64_t heartbeat_ns;
    bool has_news; /* for sources_report */
} Sources;

/* Fill in the first three fields, then call this. */
void sources_start(Sources *sources);
void sources_release(Sources *sources);

/* The source whose session this line is, or NULL if that has ended. */
Source *sources_find(const Sources *sources, uint64_t line);
int32_t sources_up_count(const Sources *sources);
/* Lists them all for the tokenizer process, if one has come, gone or failed in a new way. */
void sources_report(Sources *sources, Outbox *outbox);
void sources_send(const Sources *sources, uint64_t line, const Pb__ToPrefill *message);
void sources_drop(Sources *sources, Source *source, const char *reason, int64_t now_ns);

/* Returns the sender if it is UP, and so may speak of fetches. */
Source *sources_take_message(Sources *sources, uint64_t line, const Pb__FromPrefill *message, int64_t now_ns);
void sources_take_report(Sources *sources, int32_t rank, const Pb__SourceReport *report, int64_t now_ns);
void sources_advance(Sources *sources, int64_t now_ns);

/* A request names this server. It is dialled, unless --prefill-servers says which ones may be. */
void sources_introduce(Sources *sources, const PeerAddress *server, int64_t now_ns);

typedef struct {
    Source *source;     /* or NULL */
    bool is_worth_wait; /* without one: some source is being dialled for the first time */
} SourceChoice;

/* The source that should have `prefix` soonest, going by its queue and its cache. Those of `server`, which may be NULL,
 * go first, and those in `*tried` are left out. The chosen one joins them. */
SourceChoice sources_choose(Sources *sources, Prefix prefix, const PeerAddress *server, SourceSet *tried);
