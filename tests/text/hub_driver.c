/* hub_driver NAME weights|no-weights [REVISION [DOWNLOAD_DIR]] prints the folder that the name resolves to. */
#include <stdio.h>

#include "common/log.h"
#include "common/memory.h"
#include "common/text.h"
#include "launch/hub/hub.h"

int main(int count, char **arguments)
{
    CHECK(count >= 3);
    log_start("hub", LOG_LEVEL_INFO);
    HubRequest request = {
        .name = arguments[1],
        .needs_weights = strcmp(arguments[2], "weights") == 0,
        .revision = count > 3 ? arguments[3] : NULL,
        .download_dir = count > 4 ? arguments[4] : NULL,
    };
    Error error;
    char *folder = hub_resolve(&request, &error);
    if (!folder) {
        log_error("%s", error.message);
        return 1;
    }
    puts(folder);
    free(folder);
    return 0;
}
