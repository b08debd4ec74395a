#include "scheduler_proc/request_table.h"

static Request **bucket_of(const RequestTable *table, uint64_t id)
{
    uint64_t mixed = id * UINT64_C(0x9e3779b97f4a7c15) >> 32;
    return &table->buckets[mixed & (table->bucket_count - 1)];
}

static void insert(RequestTable *table, Request *request)
{
    Request **bucket = bucket_of(table, request->id);
    request->next_in_bucket = *bucket;
    *bucket = request;
}

static Request *pop(Request **place)
{
    Request *request = *place;
    *place = request->next_in_bucket;
    return request;
}

static void grow(RequestTable *table)
{
    RequestTable old = *table;
    table->bucket_count = old.bucket_count ? 2 * old.bucket_count : 16;
    table->buckets = NEW_ARRAY(Request *, table->bucket_count);
    for (size_t i = 0; i < old.bucket_count; i++)
        while (old.buckets[i])
            insert(table, pop(&old.buckets[i]));
    free(old.buckets);
}

void request_table_add(RequestTable *table, Request *request)
{
    if (table->count++ == table->bucket_count)
        grow(table);
    insert(table, request);
}

Request *request_table_find(const RequestTable *table, uint64_t id)
{
    Request *request = table->count ? *bucket_of(table, id) : NULL;
    while (request && request->id != id)
        request = request->next_in_bucket;
    return request;
}

void request_table_remove(RequestTable *table, Request *request)
{
    Request **place = bucket_of(table, request->id);
    while (*place != request)
        place = &(*place)->next_in_bucket;
    request_destroy(pop(place));
    table->count--;
}

void request_table_release(RequestTable *table)
{
    for (size_t i = 0; i < table->bucket_count; i++)
        while (table->buckets[i])
            request_destroy(pop(&table->buckets[i]));
    free(table->buckets);
    *table = (RequestTable){0};
}
