#include "tokenizer_proc/engine/replica.h"

#include <inttypes.h>

#include "common/clock.h"
#include "common/log.h"

double replica_token_usage(const ReplicaStatus *replica)
{
    return (double)replica->load.used_tokens / (double)replica->kv_tokens;
}

double replica_cache_hit_rate(const ReplicaStatus *replica)
{
    uint64_t cached = replica->load.prompt_tokens_cached, all = cached + replica->load.prompt_tokens_computed;
    return all ? (double)cached / (double)all : 0;
}

double replica_accept_length(const ReplicaStatus *replica)
{
    const Pb__Load *load = &replica->load;
    return load->rounds ? 1 + (double)load->accepted_guesses / (double)load->rounds : 0;
}

double replica_accept_rate(const ReplicaStatus *replica)
{
    const Pb__Load *load = &replica->load;
    return load->guessed_tokens ? (double)load->accepted_guesses / (double)load->guessed_tokens : 0;
}

double replica_throughput(const ReplicaStatus *replica)
{
    return replica->load.running_requests ? replica->tokens_per_second : 0;
}

void replica_start_window(ReplicaStatus *replica, int64_t now_ns)
{
    replica->window_start_ns = now_ns;
    replica->window_start_tokens = replica->load.tokens_generated;
}

static void log_throughput(const ReplicaStatus *replica, int32_t number)
{
    const Pb__Load *load = &replica->load;
    log_info("Replica %d: #running-req: %d, #queue-req: %d, #token: %" PRId64
             ", token usage: %.2f, gen throughput (token/s): %.1f",
             number, load->running_requests, load->waiting_requests, load->used_tokens, replica_token_usage(replica),
             replica->tokens_per_second);
}

void replica_take_load(ReplicaStatus *replica, int32_t number, const Pb__Load *load, int32_t log_steps, int64_t now_ns)
{
    replica->load = *load;
    int64_t elapsed_ns = now_ns - replica->window_start_ns;
    uint64_t generated = load->tokens_generated - replica->window_start_tokens;
    bool has_gone_idle = load->running_requests + load->waiting_requests == 0 && generated > 0;
    if (elapsed_ns < (has_gone_idle ? 1 : NS_PER_SECOND))
        return;
    replica->tokens_per_second = (double)generated * NS_PER_SECOND / (double)elapsed_ns;
    replica_start_window(replica, now_ns);
    if (!has_gone_idle && load->steps - replica->logged_steps >= (uint64_t)log_steps) {
        replica->logged_steps = load->steps;
        log_throughput(replica, number);
    }
}
