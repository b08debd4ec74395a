/* Replaces a rank's weights while it runs, and gives back their memory and the KV pool's. No address changes, so
 * captured graphs stay valid.
 *
 * New weights are read whole into host memory before any byte of the old ones is overwritten. Undoing an update
 * therefore needs nothing of the old files, which a trainer has often written over. */
#pragma once

#include "proto/upkeep.pb-c.h"
#include "tp_worker/upkeep/weight_image.h"

typedef enum {
    UPKEEP_DONE,
    UPKEEP_REFUSED, /* and the rank is as it was */
    UPKEEP_FAILED,  /* the worker cannot go on */
} UpkeepOutcome;

/* Where weights came from. */
typedef struct {
    char *folder; /* NULL for dummy weights */
    uint64_t fingerprint;
} WeightSource;

typedef struct {
    const Rank *rank;
    WeightSource source;
    WeightImage backup; /* of weights that are not on the device */
    bool are_weights_released;
    bool are_weights_blank; /* from their release until they are refilled or updated */
    bool is_pool_released;

    WeightSource staged_source;
    WeightImage staged;
} WeightKeeper;

WeightKeeper weight_keeper_make(const Rank *rank);
void weight_keeper_release(WeightKeeper *keeper);

/* Names what to stage. The next function is an ErrandWork that then does so, beside the steps. */
void weight_keeper_expect(WeightKeeper *keeper, const Pb__Upkeep *order);
bool weight_keeper_stage(void *context, Error *error);
void weight_keeper_discard(WeightKeeper *keeper);

/* No step may be in flight for these. */
UpkeepOutcome weight_keeper_commit(WeightKeeper *keeper, const Pb__Upkeep *order, Error *error);
UpkeepOutcome weight_keeper_release_memory(WeightKeeper *keeper, const Pb__Upkeep *order, Error *error);
UpkeepOutcome weight_keeper_resume_memory(WeightKeeper *keeper, const Pb__Upkeep *order, Error *error);
UpkeepOutcome weight_keeper_refill(WeightKeeper *keeper, Error *error);
