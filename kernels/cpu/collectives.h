/* The CPU's collectives, through Peers. With no peers, a rank is alone. */
#pragma once

#include "common/peers.h"
#include "kernels/launch.h"

size_t cpu_collective_workspace_bytes(const Op *op, int32_t shard_count);
/* Every rank must take part, even one whose shard has no rows. */
bool cpu_collective(Peers *peers, const Op *op, const Launch *launch, void *workspace, Error *error);
