/* The servers that `bench serve` loads. */
#pragma once

#include "client/client.h"
#include "common/command_flags.h"

typedef struct {
    const char *base_urls; /* with commas between, or NULL */
    const char *host;
    int32_t port;
    const char *labels; /* with commas between, or NULL */
    const char *api_key;
    const char *model;
    int32_t timeout_seconds;
} TargetSettings;

typedef struct {
    char *address;
    char *label;
    char *model; /* the name to ask for */
    Client *client;
} Target;

/* Empty when zeroed. */
typedef ARRAY(Target) Targets;

/* Sets the defaults too. */
void targets_add_flags(TargetSettings *settings, CommandFlags *flags);

/* Gives each its address and label, and sends nothing. */
bool targets_read(Targets *targets, const TargetSettings *settings, Error *error);
/* Gives each its client, and asks for its model unless the settings name one. */
bool targets_connect(Targets *targets, const TargetSettings *settings, Error *error);
void targets_release(Targets *targets);
