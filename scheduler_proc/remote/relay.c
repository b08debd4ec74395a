#include "scheduler_proc/remote/relay.h"

#include "common/disaggregation.h"
#include "proto/switchboard.h"
#include "scheduler_proc/remote/fetch.h"
#include "scheduler_proc/remote/supply.h"

enum {
    MESSAGES_A_TURN_MAX = 1024, /* a flood from the peers must not keep the next step from the device */
};

struct Relay {
    const Options *options;
    const Topology *topology;
    Link *workers;
    Switchboard *board;
    Terms terms;
    Fetcher *fetcher; /* one of the two, once started */
    Supplier *supplier;
    Error send_error;
};

static void to_movers(void *context, RankRange ranks, const Pb__ToMover *message)
{
    Relay *relay = context;
    Error error;
    if (!link_broadcast(relay->workers, relay->topology->rank_count + ranks.first, ranks.count, &message->base, &error))
        error_write(&relay->send_error, error.kind, "A rank is lost: %.900s", error.message);
}

static bool to_peer(void *context, uint64_t line, const ProtobufCMessage *message)
{
    return switchboard_send(((Relay *)context)->board, line, message, NULL);
}

static void dial(void *context, uint64_t line, const PeerAddress *address)
{
    switchboard_dial(((Relay *)context)->board, line, address->host, address->port);
}

static void hang_up(void *context, uint64_t line)
{
    switchboard_hang_up(((Relay *)context)->board, line);
}

static bool open_board(Relay *relay, Error *error)
{
    const Options *options = relay->options;
    const Topology *topology = relay->topology;
    if (!topology->cluster_key && topology->instance == 0)
        log_warning("SLUICE_CLUSTER_KEY is not set, so prompts and KV pass between prefill and decode servers without "
                    "authentication or encryption. Set it to the same secret on both sides.");
    if (disaggregation_is_decode(options))
        return (relay->board = switchboard_for_dialling(topology->cluster_key, error)) != NULL;
    relay->board =
        switchboard_listen(*topology->host ? topology->host : options->host,
                           options->disaggregation_bootstrap_port + topology->instance, topology->cluster_key, error);
    return relay->board || error_prefix(error, "--disaggregation-bootstrap-port");
}

Relay *relay_open(const Options *options, const Topology *topology, Link *workers, Error *error)
{
    static const char *const deciding_flags[] = {"attention_mask", "attention_mask_token", "json_model_override_args",
                                                 "quantization",   "quantize_lm_head",     NULL};
    Relay *relay = NEW(Relay);
    *relay = (Relay){.options = options, .topology = topology, .workers = workers};
    terms_start(&relay->terms, topology->rank_count);
    if (fact_list_add_flags(&relay->terms.facts, options, options_write_json, deciding_flags, error) &&
        fact_list_add_configuration(&relay->terms.facts, topology->model_folder, error) && open_board(relay, error))
        return relay;
    relay_close(relay);
    return NULL;
}

void relay_close(Relay *relay)
{
    if (!relay)
        return;
    fetcher_destroy(relay->fetcher);
    supplier_destroy(relay->supplier);
    switchboard_close(relay->board);
    terms_release(&relay->terms);
    free(relay);
}

void relay_start(Relay *relay, Scheduler *scheduler)
{
    RemoteOutlet outlet = {relay, to_movers, to_peer, dial, hang_up};
    SiblingHosts siblings = {relay->topology->sibling_hosts, relay->topology->sibling_count};
    if (disaggregation_is_decode(relay->options))
        relay->fetcher = fetcher_create(scheduler, &relay->terms, outlet);
    else
        relay->supplier = supplier_create(scheduler, &relay->terms, siblings, outlet);
}

bool relay_take_from_mover(Relay *relay, int32_t rank, const Pb__FromMover *message, Error *error)
{
    if (!message || (!message->hello && !relay->fetcher))
        return error_set(error, ERROR_SYSTEM, "The mover of rank %d spoke out of turn.", rank);
    if (!message->hello)
        return fetcher_take_from_mover(relay->fetcher, rank, message, clock_now_ns(), error);
    terms_take_hello(&relay->terms, rank, message->hello);
    return true;
}

bool relay_advance(Relay *relay, Error *error)
{
    const ProtobufCMessageDescriptor *type =
        relay->fetcher ? &pb__from_prefill__descriptor : &pb__to_prefill__descriptor;
    uint64_t line;
    const void *message;
    for (int i = 0; i < MESSAGES_A_TURN_MAX && (message = switchboard_receive(relay->board, type, &line, NULL)); i++) {
        if (relay->fetcher)
            fetcher_take_from_peer(relay->fetcher, line, message, clock_now_ns());
        else
            supplier_take_from_peer(relay->supplier, line, message, clock_now_ns());
    }
    if (relay->fetcher)
        fetcher_advance(relay->fetcher, clock_now_ns());
    else
        supplier_advance(relay->supplier, clock_now_ns());
    if (relay->send_error.kind == ERROR_NONE)
        return true;
    *error = relay->send_error;
    return false;
}

int64_t relay_deadline_ns(const Relay *relay)
{
    if (switchboard_has_input(relay->board))
        return 0;
    return relay->fetcher ? fetcher_deadline_ns(relay->fetcher) : supplier_deadline_ns(relay->supplier);
}

int relay_descriptor(const Relay *relay)
{
    return switchboard_descriptor(relay->board);
}
