/* GET requests to the hub, over one reused connection. The token goes to the hub alone, never where it redirects.
 *
 * A failure that may pass (no connection, a stall, a 5xx) is ERROR_UNAVAILABLE. */
#pragma once

#include <stdint.h>

#include "common/json.h"
#include "launch/hub/settings.h"

typedef struct HubClient HubClient;

/* Borrows the settings. */
HubClient *hub_client_create(const HubSettings *settings);
void hub_client_destroy(HubClient *client);

/* `route` follows the endpoint. `next_query`, unless NULL, is set to the query of the next page, or emptied. */
bool hub_client_get_json(HubClient *client, const char *route, Json **document, TextBuffer *next_query, Error *error);

/* Takes the bytes that belong at `offset` in the file. */
typedef bool HubSink(void *target, int64_t offset, Text bytes, Error *error);

/* Asks for the file from `offset` on. A server that ignores ranges starts again at 0. */
bool hub_client_get_file(HubClient *client, const char *route, int64_t offset, HubSink *sink, void *target,
                         Error *error);

/* Percent-encodes all but the characters in `kept`. */
const char *hub_escape(const char *text, const char *kept, Arena *arena);
