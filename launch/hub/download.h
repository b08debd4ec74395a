/* Downloads one file. It resumes from what an earlier attempt left, and appears under its name only once its size and
 * hash are right. */
#pragma once

#include "launch/hub/listing.h"

/* The caller holds the file's lock. */
bool hub_download(HubClient *client, const char *route, const HubFile *file, const char *destination, Error *error);
