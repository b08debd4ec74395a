#include "tests/sim/campaign.h"

#include <inttypes.h>
#include <stdlib.h>

#include "tests/unit/expect.h"

Campaign campaign_from_arguments(int count, char **arguments, uint64_t usual_seed_count)
{
    uint64_t first = count > 1 ? strtoull(arguments[1], NULL, 10) : 0;
    uint64_t seed_count = count > 2 ? strtoull(arguments[2], NULL, 10) : usual_seed_count;
    return (Campaign){arguments[0], first, first + seed_count, seed_count, .is_long = seed_count >= usual_seed_count};
}

int campaign_name_failing_seed(void **state)
{
    const Campaign *campaign = *state;
    if (campaign->seed < campaign->end_seed)
        print_error("To see this again: %s %" PRIu64 " 1\n", campaign->program, campaign->seed);
    return 0;
}

void campaign_expect(const Campaign *campaign, const char *what, uint64_t count, double least)
{
    if (!campaign->is_long)
        return;
    double rate = 100 * (double)count / (double)campaign->seed_count;
    print_message("%10.1f for every hundred seeds (at least %g): %s\n", rate, least, what);
    EXPECT(rate >= least, "the traffic is too easy: %s", what);
}
