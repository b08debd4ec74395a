/* A prefill rank's mover: gives decode ranks the bytes of any page that they ask for. It knows nothing of requests; the
 * schedulers see to it that only the right bytes are ever used. */
#pragma once

#include "proto/transfer.pb-c.h"
#include "tp_worker/transfer/dock.h"

typedef struct PageServer PageServer;

PageServer *page_server_create(Dock *dock, Error *error);
void page_server_destroy(PageServer *server);
Pb__PagePort page_server_port(const PageServer *server);

/* Answers whatever has come. Call it at least once a heartbeat. */
void page_server_advance(PageServer *server, int64_t now_ns);
