/* The machine under this process, and the cores of it that the process may use. */
#pragma once

#include <stdint.h>

#include "common/arena.h"

/* The same in every container and network namespace of one running kernel. */
char *machine_name(Arena *arena);

/* Bounded by the affinity mask and by the cgroup's quota. */
int32_t machine_core_count(void);
/* On one machine, equal for processes that run on the same cores. */
uint64_t machine_core_set(void);

/* Unless told otherwise, mpirun pins a rank to one core or socket, and its threads and children inherit that. This
 * takes the launcher's cores instead, but leaves a binding that the user asked for. */
void machine_undo_default_binding(void);

/* Sets how the OpenMP threads of processes started from now on wait for work, unless the user has. */
void machine_set_wait_policy(int32_t thread_count);
