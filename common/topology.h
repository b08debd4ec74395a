/* Where one process stands in a deployment. Every way of launching ends in this struct, so the tokenizer, the
 * schedulers and the workers do not know which one started them.
 *
 * An instance is one scheduler and its workers; --dp makes several. A rank is one worker of an instance. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    const char *endpoint; /* ZeroMQ's form: ipc://PATH or tcp://HOST:PORT */
    int listener;         /* for the side that binds: a socket that already listens there, or -1 */
    const char *secret;   /* when set, the link is encrypted, and only holders of the same secret get in */
} Address;

typedef struct {
    const char *model_folder; /* on this host, with any download finished */
    const char *tokenizer_folder;
    const char *draft_folder; /* or NULL */

    int32_t instance; /* schedulers and workers */
    int32_t instance_count;
    int32_t life; /* how often the instance has been restarted */
    int32_t rank; /* workers */
    int32_t rank_count;

    int32_t device_index;  /* the GPU that this worker takes, if it takes one */
    int32_t device_shares; /* workers that share that GPU, this one included */
    int32_t host_shares;   /* workers that share this host's memory, this one included */
    int32_t thread_count;  /* this worker's share of the cores */

    Address front;   /* the tokenizer process binds it, and schedulers connect */
    Address workers; /* this instance's scheduler binds it, and its workers connect */
    Address peers;   /* rank 0 binds it, and the instance's other ranks connect, unless MPI joins them */

    /* For the other side of prefill/decode disaggregation. A host is numeric, or empty for that of node 0. */
    const char *host;
    const char *machine;  /* the same for processes that can share a GPU's memory */
    char **sibling_hosts; /* instance 0's scheduler: where the other instances' run */
    size_t sibling_count;
    const char *cluster_key; /* or NULL */

    int http_listener; /* the tokenizer process: the public socket, already listening */
    int supervisor;    /* the tokenizer process: a socket for notices (common/notice.h) */
} Topology;
