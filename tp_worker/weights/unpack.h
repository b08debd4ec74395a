/* Reads rows of a packed matrix, whatever its layout. */
#pragma once

#include "common/weight_codes.h"
#include "tp_worker/weights/packed.h"

/* `out` has room for that many whole rows, one after the other in each of its arrays. */
bool unpack_rows(const PackedMatrix *matrix, Span rows, LooseRow out, Error *error);
