#include "tokenizer_proc/work_pool.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/error.h"
#include "common/memory.h"

typedef STAILQ_HEAD(JobQueue, Job) JobQueue;

struct WorkPool {
    pthread_t *threads;
    int thread_count;
    int doorbell; /* an eventfd, rung for each finished job */
    struct event *on_doorbell;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t has_work;
    JobQueue waiting;
    JobQueue finished;
    bool is_closing;
};

static Job *take_job(WorkPool *pool)
{
    pthread_mutex_lock(&pool->lock);
    while (STAILQ_EMPTY(&pool->waiting) && !pool->is_closing)
        pthread_cond_wait(&pool->has_work, &pool->lock);
    Job *job = STAILQ_FIRST(&pool->waiting);
    if (job)
        STAILQ_REMOVE_HEAD(&pool->waiting, queue);
    pthread_mutex_unlock(&pool->lock);
    return job;
}

static void *run_jobs(void *context)
{
    WorkPool *pool = context;
    for (Job *job; (job = take_job(pool));) {
        job->run(job->context);
        pthread_mutex_lock(&pool->lock);
        STAILQ_INSERT_TAIL(&pool->finished, job, queue);
        pthread_mutex_unlock(&pool->lock);
        CHECK(eventfd_write(pool->doorbell, 1) == 0);
    }
    return NULL;
}

static void report_finished(WorkPool *pool)
{
    JobQueue finished = STAILQ_HEAD_INITIALIZER(finished);
    pthread_mutex_lock(&pool->lock);
    STAILQ_CONCAT(&finished, &pool->finished);
    pthread_mutex_unlock(&pool->lock);
    for (Job *job = STAILQ_FIRST(&finished), *next; job; job = next) {
        next = STAILQ_NEXT(job, queue);
        job->done(job->context);
    }
}

static void on_doorbell(evutil_socket_t doorbell, short events, void *pool)
{
    (void)events;
    eventfd_t rings;
    if (eventfd_read(doorbell, &rings) == 0)
        report_finished(pool);
}

WorkPool *work_pool_create(struct event_base *loop, int thread_count)
{
    WorkPool *pool = NEW(WorkPool);
    pool->doorbell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    pool->on_doorbell = event_new(loop, pool->doorbell, EV_READ | EV_PERSIST, on_doorbell, pool);
    CHECK(pool->doorbell >= 0 && pool->on_doorbell && event_add(pool->on_doorbell, NULL) == 0);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->has_work, NULL);
    STAILQ_INIT(&pool->waiting);
    STAILQ_INIT(&pool->finished);

    pool->threads = NEW_ARRAY(pthread_t, thread_count);
    pool->thread_count = thread_count;
    for (int i = 0; i < thread_count; i++)
        CHECK(pthread_create(&pool->threads[i], NULL, run_jobs, pool) == 0);
    return pool;
}

void work_pool_destroy(WorkPool *pool)
{
    pthread_mutex_lock(&pool->lock);
    pool->is_closing = true;
    pthread_cond_broadcast(&pool->has_work);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->thread_count; i++)
        pthread_join(pool->threads[i], NULL);
    report_finished(pool);

    event_free(pool->on_doorbell);
    close(pool->doorbell);
    pthread_cond_destroy(&pool->has_work);
    pthread_mutex_destroy(&pool->lock);
    free(pool->threads);
    free(pool);
}

void work_pool_give(WorkPool *pool, Job *job)
{
    pthread_mutex_lock(&pool->lock);
    STAILQ_INSERT_TAIL(&pool->waiting, job, queue);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_signal(&pool->has_work);
}
