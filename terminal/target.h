/* The server that a command talks to: one that is running or, if the flags describe one, its own. */
#pragma once

#include "client/client.h"
#include "client/own_server.h"
#include "common/options.h"

typedef struct {
    const char *url;
    const char *host;
    int32_t port;
    const char *api_key;
    const char *model;     /* after target_open, the name to put in requests */
    Arguments serve_flags; /* what the command's own flags leave over */

    Client *client; /* NULL until target_open */
    bool is_own;
    OwnServer server;
    Options options;
    char *address;
    char *listed_model;
    Arena arena;
} Target;

/* `target` is zeroed. */
void target_add_flags(Target *target, CommandFlags *flags);
/* Once the flags are parsed. Starts nothing. */
bool target_settle(Target *target, Error *error);

/* Returns once the server has answered, and has accepted the key. */
bool target_open(Target *target, Error *error);
/* Fails if the command's own server has ended. */
bool target_check(const Target *target, Error *error);

/* Stops the command's own server. No request may be in flight. */
void target_release(Target *target);
