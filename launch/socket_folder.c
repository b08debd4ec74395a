#include "launch/socket_folder.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    PARENT_BYTES_MAX = 70, /* a socket's whole path must fit in 107 */
};

char *socket_folder_create(Arena *arena, Error *error)
{
    const char *parent = getenv("TMPDIR");
    if (!parent || parent[0] != '/' || strlen(parent) > PARENT_BYTES_MAX)
        parent = "/tmp";
    char *path = mkdtemp(arena_format(arena, "%s/sluice-XXXXXX", parent));
    if (!path)
        error_write(error, ERROR_SYSTEM, "Cannot make a folder for sockets in %s: %s. TMPDIR names another place.",
                    parent, strerror(errno));
    return path;
}

void socket_folder_remove(const char *path)
{
    DIR *entries = path ? opendir(path) : NULL;
    if (!entries)
        return;
    for (const struct dirent *entry; (entry = readdir(entries));)
        unlinkat(dirfd(entries), entry->d_name, 0);
    closedir(entries);
    rmdir(path);
}
