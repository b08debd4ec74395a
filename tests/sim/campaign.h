/* A run of many seeds. `PROGRAM FIRST COUNT` runs other seeds than the usual, or one again. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const char *program;
    uint64_t seed; /* the one being run */
    uint64_t end_seed;
    uint64_t seed_count;
    bool is_long; /* enough for its coverage to be judged */
} Campaign;

Campaign campaign_from_arguments(int count, char **arguments, uint64_t usual_seed_count);
/* A cmocka teardown for a test whose state is a Campaign. */
int campaign_name_failing_seed(void **state);

/* The traffic must be hard enough to prove something: it fails unless `what` came about `least` times for every hundred
 * seeds. Set that to a quarter of what it prints, or less, so that a change to the traffic's dice does not trip it. */
void campaign_expect(const Campaign *campaign, const char *what, uint64_t count, double least);
