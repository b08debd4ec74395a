/* Starts a rank's mover (transfer/mover.h) over every tensor that a page id names. */
#pragma once

#include "tp_worker/rank.h"
#include "tp_worker/transfer/mover.h"

/* The rank must be complete, and must outlast the mover. */
Mover *rank_start_mover(const Rank *rank, Error *error);
