/* A process that the supervisor starts: this program again, under another title, with a channel (channel.h) as its
 * standard input. role.h is the other side. */
#pragma once

#include <sys/types.h>

#include "common/error.h"
#include "proto/launch.pb-c.h"

#define CHILD_TITLE_PREFIX "sluice::"

enum {
    /* A process that loses a peer can be quicker to exit than that peer is to finish dying. After this pause, one that
     * a signal killed can be named as the likelier cause, and the others have logged what they know. */
    CHILD_SETTLE_MICROSECONDS = 100000,
};

typedef struct {
    char description[64]; /* "worker-3 (pid 4711)" */
    pid_t pid;            /* 0 before it starts and once it has been reaped */
    int status;           /* as waitpid gives it */
    int channel;
    int32_t instance;  /* -1 for the tokenizer process */
    bool is_dismissed; /* how it ends is no news */
} Child;

/* Starts the process for `assignment`, which inherits the listeners named there. It waits for an order. */
bool child_start(Child *child, const Pb__Assignment *assignment, int32_t rank_count, Error *error);
bool child_assign(Child *child, Pb__Assignment *assignment, Error *error);

/* Returns true if the child had ended, and had not been reaped before. */
bool child_reap(Child *child);
/* For a child that has been reaped: true if it exited with status 0, and otherwise how it ended. */
bool child_check_status(const Child *child, Error *error);

/* These do nothing to a child that is not running. */
void child_signal(const Child *child, int signal);
void child_dismiss(Child *child); /* kills it, and does not wait */
/* Kills the child unless it ends by the deadline, and reaps it. */
void child_finish(Child *child, int64_t deadline_ns);
