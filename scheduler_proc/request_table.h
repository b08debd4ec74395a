/* Owns the requests, and finds them by id. Empty when zeroed. */
#pragma once

#include "scheduler_proc/request.h"

typedef struct {
    Request **buckets;
    size_t bucket_count;
    size_t count;
} RequestTable;

void request_table_add(RequestTable *table, Request *request);
Request *request_table_find(const RequestTable *table, uint64_t id);
/* Both destroy what they remove. */
void request_table_remove(RequestTable *table, Request *request);
void request_table_release(RequestTable *table);
