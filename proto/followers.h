/* The values of Step.followers (worker.proto) that are not tokens. */
#pragma once

enum {
    FOLLOWER_DRAW = -1,
    FOLLOWER_NOTHING = -2,
};
