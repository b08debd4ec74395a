#include "launch/restarts.h"

#include <signal.h>
#include <sys/wait.h>

#include "common/arithmetic.h"
#include "common/clock.h"
#include "common/memory.h"

#define NEVER INT64_MAX
#define STAGE(name) PB__INSTANCE_REPORT__STAGE__##name
#define RETRY_PAUSE_NS NS_PER_SECOND /* after a restart that failed, for whatever was in its way to clear */

enum {
    FORGIVEN_AFTER_SECONDS = 600, /* of serving, after which an instance's restarts count from 0 again */
    DYING_SECONDS = 60,           /* for killed processes to give up their GPUs */
};

typedef struct {
    Pb__InstanceReport report;
    bool has_fault; /* in this life; its processes are killed at due_ns, unless they have been */
    bool is_cause_certain;
    Error cause;
    int64_t due_ns;

    /* On node 0 */
    bool is_recovering;
    int32_t restart_count;
    int64_t down_since_ns;
    int64_t recovered_ns;
    int64_t earliest_start_ns;
} Instance;

struct Restarts {
    const Supervised *given;
    bool is_allowed;
    int64_t created_ns;
    double start_seconds_max;
    int32_t instance_count;
    Instance *instances;
    ARRAY(Pb__InstanceReport *) reports; /* of the instances that have ever had a fault */
};

Restarts *restarts_create(const Supervised *supervised)
{
    Restarts *restarts = NEW(Restarts);
    int32_t count = options_instance_count(supervised->options);
    *restarts = (Restarts){.given = supervised,
                           .created_ns = clock_now_ns(),
                           .instance_count = count,
                           .instances = NEW_ARRAY(Instance, count)};
    for (int32_t i = 0; i < count; i++) {
        restarts->instances[i] = (Instance){.report = PB__INSTANCE_REPORT__INIT, .due_ns = NEVER};
        restarts->instances[i].report.instance = i;
    }
    return restarts;
}

void restarts_destroy(Restarts *restarts)
{
    cluster_report_instances(restarts->given->cluster, NULL, 0);
    free(restarts->reports.items);
    free(restarts->instances);
    free(restarts);
}

void restarts_allow(Restarts *restarts)
{
    const Supervised *given = restarts->given;
    /* MPI cannot take a new process into a job. */
    restarts->is_allowed = given->options->max_restarts > 0 && !given->node->uses_mpi;
    restarts->start_seconds_max = clock_seconds_since(restarts->created_ns) + given->options->dist_timeout;
}

static bool leads(const Restarts *restarts)
{
    return restarts->given->tokenizer != NULL;
}

static int64_t after_seconds(double seconds)
{
    return clock_now_ns() + (int64_t)(MIN(seconds, INT32_MAX) * NS_PER_SECOND);
}

static void enter(Restarts *restarts, Instance *instance, Pb__InstanceReport__Stage stage, int64_t due_ns)
{
    if (instance->report.life == 0 && stage == STAGE(ENDING))
        array_push(&restarts->reports, &instance->report);
    instance->report.stage = stage;
    instance->report.reason = stage == STAGE(RUNNING) ? NULL : instance->cause.message;
    instance->due_ns = due_ns;
    cluster_report_instances(restarts->given->cluster, restarts->reports.items, restarts->reports.count);
}

/* Faults */

static void note_fault(Instance *instance, const Error *cause, bool is_certain)
{
    if (instance->report.stage != STAGE(RUNNING))
        return;
    if (!instance->has_fault || (is_certain && !instance->is_cause_certain)) {
        instance->cause = *cause;
        instance->is_cause_certain = is_certain;
    }
    if (!instance->has_fault)
        instance->due_ns = clock_now_ns() + CHILD_SETTLE_MICROSECONDS * INT64_C(1000);
    instance->has_fault = true;
}

bool restarts_take_death(Restarts *restarts, const Child *child, Error *error)
{
    if (restarts->is_allowed)
        note_fault(&restarts->instances[child->instance], error, WIFSIGNALED(child->status));
    return restarts->is_allowed;
}

bool restarts_take_notice(Restarts *restarts, const Notice *notice, Error *error)
{
    CHECK(notice->instance >= 0 && notice->instance < restarts->instance_count);
    Instance *instance = &restarts->instances[notice->instance];
    if (notice->life != instance->report.life || instance->has_fault)
        return true;
    if (notice->kind == NOTICE_FAULT) {
        *error = notice->reason;
        if (restarts->is_allowed)
            note_fault(instance, error, false);
        return restarts->is_allowed;
    }
    instance->is_recovering = false;
    instance->recovered_ns = clock_now_ns();
    instance->due_ns = NEVER;
    log_info("Instance %d serves again, after %.2f s.", notice->instance, clock_seconds_since(instance->down_since_ns));
    return true;
}

static const Pb__InstanceReport *find_report(const Contact *contact, const Instance *instance)
{
    for (size_t i = 0; i < contact->instance_count; i++)
        if (contact->instances[i]->instance == instance->report.instance)
            return contact->instances[i];
    return NULL;
}

static void heed_other_nodes(const Restarts *restarts, Instance *instance)
{
    const Cluster *cluster = restarts->given->cluster;
    for (size_t i = 0; i < cluster_contact_count(cluster); i++) {
        const Contact *contact = cluster_contact(cluster, i);
        const Pb__InstanceReport *theirs = find_report(contact, instance);
        if (!theirs || theirs->life != instance->report.life || theirs->stage == STAGE(RUNNING))
            continue;
        Error cause;
        error_write(&cause, ERROR_UNAVAILABLE, "Node %d reports: %s", contact->rank,
                    theirs->reason ? theirs->reason : "An instance has failed.");
        note_fault(instance, &cause, false);
    }
}

/* Ending a life */

static bool grant_restart(const Restarts *restarts, Instance *instance, Error *error)
{
    const Supervised *given = restarts->given;
    int32_t number = instance->report.instance, limit = given->options->max_restarts;
    if (!given->tokenizer->pid) {
        *error = instance->cause;
        return false;
    }
    if (!instance->is_recovering && clock_seconds_since(instance->recovered_ns) > FORGIVEN_AFTER_SECONDS)
        instance->restart_count = 0;
    if (instance->restart_count++ == limit)
        return error_set(error, ERROR_SYSTEM, "%s Instance %d has no restart left (--max-restarts %d).",
                         instance->cause.message, number, limit);

    log_warning("%s Restarting instance %d (%d of %d).", instance->cause.message, number, instance->restart_count,
                limit);
    notice_send(given->tokenizer->channel,
                &(Notice){NOTICE_RESTARTING, number, instance->report.life, instance->cause});
    instance->earliest_start_ns = clock_now_ns() + (instance->is_recovering ? RETRY_PAUSE_NS : 0);
    instance->down_since_ns = instance->is_recovering ? instance->down_since_ns : clock_now_ns();
    instance->is_recovering = true;
    return true;
}

static bool end_life(Restarts *restarts, Instance *instance, Error *error)
{
    const Supervised *given = restarts->given;
    for (size_t i = 0; i < given->child_count; i++)
        if (given->children[i].instance == instance->report.instance)
            child_dismiss(&given->children[i]);
    if (!leads(restarts))
        log_warning("%s Ending instance %d.", instance->cause.message, instance->report.instance);
    else if (!grant_restart(restarts, instance, error))
        return false;
    enter(restarts, instance, STAGE(ENDING), after_seconds(DYING_SECONDS));
    return true;
}

static bool await_deaths(Restarts *restarts, Instance *instance, Error *error)
{
    const Supervised *given = restarts->given;
    for (size_t i = 0; i < given->child_count; i++) {
        const Child *child = &given->children[i];
        if (child->pid && child->instance == instance->report.instance)
            return clock_now_ns() < instance->due_ns ||
                   error_set(error, ERROR_SYSTEM, "%s was still there %d s after it was killed.", child->description,
                             DYING_SECONDS);
    }
    enter(restarts, instance, STAGE(ENDED), leads(restarts) ? instance->earliest_start_ns : NEVER);
    return true;
}

/* Beginning the next */

static bool may_begin_life(const Restarts *restarts, const Instance *instance)
{
    const Cluster *cluster = restarts->given->cluster;
    for (size_t i = 0; i < cluster_contact_count(cluster); i++) {
        const Pb__InstanceReport *theirs = find_report(cluster_contact(cluster, i), instance);
        bool agrees =
            theirs && (leads(restarts) ? theirs->life == instance->report.life && theirs->stage == STAGE(ENDED)
                                       : theirs->life > instance->report.life);
        if (!agrees)
            return false;
    }
    return true;
}

static void begin_life(Restarts *restarts, Instance *instance)
{
    const Supervised *given = restarts->given;
    instance->report.life++;
    instance->has_fault = false;
    enter(restarts, instance, STAGE(RUNNING), leads(restarts) ? after_seconds(restarts->start_seconds_max) : NEVER);
    for (size_t i = 0; i < given->child_count; i++) {
        Child *child = &given->children[i];
        if (child->instance != instance->report.instance)
            continue;
        Pb__Assignment *assignment = &given->assignments[i];
        assignment->life = instance->report.life;
        Error error;
        if (!child_start(child, assignment, given->options->tp_size, &error) ||
            !child_assign(child, assignment, &error))
            note_fault(instance, &error, false);
    }
}

static bool advance_instance(Restarts *restarts, Instance *instance, Error *error)
{
    heed_other_nodes(restarts, instance);
    if (instance->report.stage == STAGE(RUNNING) && clock_now_ns() >= instance->due_ns) {
        if (!instance->has_fault)
            error_write(&instance->cause, ERROR_UNAVAILABLE, "The restart took more than %.0f s (--dist-timeout).",
                        restarts->start_seconds_max);
        instance->has_fault = true;
        if (!end_life(restarts, instance, error))
            return false;
    }
    if (instance->report.stage == STAGE(ENDING) && !await_deaths(restarts, instance, error))
        return false;
    if (instance->report.stage == STAGE(ENDED) && clock_now_ns() >= instance->earliest_start_ns) {
        instance->due_ns = NEVER;
        if (may_begin_life(restarts, instance)) {
            begin_life(restarts, instance);
            heed_other_nodes(restarts, instance);
        }
    }
    return true;
}

bool restarts_advance(Restarts *restarts, Error *error)
{
    for (int32_t i = 0; i < restarts->instance_count; i++)
        if (!advance_instance(restarts, &restarts->instances[i], error))
            return false;
    return true;
}

int64_t restarts_deadline_ns(const Restarts *restarts)
{
    int64_t deadline_ns = NEVER;
    for (int32_t i = 0; i < restarts->instance_count; i++)
        deadline_ns = MIN(deadline_ns, restarts->instances[i].due_ns);
    return deadline_ns;
}

bool restarts_are_over(const Restarts *restarts, Error *error)
{
    for (int32_t i = 0; i < restarts->instance_count; i++)
        if (restarts->instances[i].has_fault || restarts->instances[i].is_recovering)
            return error_set(error, ERROR_SYSTEM, "Instance %d was still restarting after the drain.", i);
    return true;
}
