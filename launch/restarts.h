/* Ends an instance that has had a fault, on all its nodes, and starts it again.
 *
 * Any node may report a fault, and node 0 decides. It orders the next life only once every node has reported its
 * processes of the last one gone, so processes of two lives never meet, and can use the same addresses. */
#pragma once

#include "common/notice.h"
#include "launch/supervisor.h"

typedef struct Restarts Restarts;

Restarts *restarts_create(const Supervised *supervised);
void restarts_destroy(Restarts *restarts);

/* A fault before the first start is complete would only come again, so until this call it ends the deployment. */
void restarts_allow(Restarts *restarts);

/* Each returns false, with the cause in `error`, when the deployment has to end. */

/* For a scheduler or a worker that was reaped. `error` comes in saying how it failed. */
bool restarts_take_death(Restarts *restarts, const Child *child, Error *error);
bool restarts_take_notice(Restarts *restarts, const Notice *notice, Error *error);
/* Follows the other nodes' reports and the clock. */
bool restarts_advance(Restarts *restarts, Error *error);

/* When restarts_advance is next due; INT64_MAX for never. */
int64_t restarts_deadline_ns(const Restarts *restarts);
/* Returns false while a restart is under way, and says which. */
bool restarts_are_over(const Restarts *restarts, Error *error);
