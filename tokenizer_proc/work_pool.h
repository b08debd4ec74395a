/* Threads for work that would hold up the event loop. Jobs start in the order in which they were given. */
#pragma once

#include <event2/event.h>
#include <sys/queue.h>

typedef struct WorkPool WorkPool;

typedef struct Job {
    void (*run)(void *context);  /* on one of the pool's threads */
    void (*done)(void *context); /* afterwards, on the loop's */
    void *context;
    STAILQ_ENTRY(Job) queue;
} Job;

WorkPool *work_pool_create(struct event_base *loop, int thread_count);
/* Runs the jobs that remain, and calls their `done`, which must give no new ones. */
void work_pool_destroy(WorkPool *pool);

/* `job` must last until its `done` is called. */
void work_pool_give(WorkPool *pool, Job *job);
