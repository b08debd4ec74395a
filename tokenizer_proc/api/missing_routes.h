/* The routes of SGLang's that Sluice lacks. */
#pragma once

#include "common/error.h"
#include "common/text.h"

/* Says why `path`, which is not one of Sluice's routes, cannot be served. */
void missing_route_explain(Text path, Error *error);
