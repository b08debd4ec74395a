/* The folder, open to its owner alone, that holds the local sockets of one node. */
#pragma once

#include "common/arena.h"
#include "common/error.h"

char *socket_folder_create(Arena *arena, Error *error);
/* With the sockets in it. NULL, or a folder that is gone already, is fine. */
void socket_folder_remove(const char *path);
