/* Draws curves as an SVG file: throughput against each kind of latency, in panels side by side. */
#pragma once

#include "bench/curves.h"

/* Refuses a name that does not end in .svg, so that no result file is overwritten, and a folder that cannot be written
 * to. Leaves the file as it is. */
bool figure_check_path(const char *path, Error *error);

/* Fails if no run has a latency. */
bool figure_write(const Curves *curves, const char *path, Error *error);
