#include "tokenizer_proc/api/response_store.h"

#include <pthread.h>
#include <sys/queue.h>

#include "common/memory.h"

typedef struct Entry {
    TAILQ_ENTRY(Entry) links;
    Text id;
    Text parts[STORED_PART_COUNT];
    size_t bytes;
    char storage[];
} Entry;

struct ResponseStore {
    pthread_mutex_t lock;
    TAILQ_HEAD(Entries, Entry) entries; /* most recently used first, which is where a search mostly ends */
    size_t count;
    size_t bytes;
};

ResponseStore *response_store_create(void)
{
    ResponseStore *store = NEW(ResponseStore);
    pthread_mutex_init(&store->lock, NULL);
    TAILQ_INIT(&store->entries);
    return store;
}

void response_store_destroy(ResponseStore *store)
{
    for (Entry *entry = TAILQ_FIRST(&store->entries), *next; entry; entry = next) {
        next = TAILQ_NEXT(entry, links);
        free(entry);
    }
    pthread_mutex_destroy(&store->lock);
    free(store);
}

static void remove_entry(ResponseStore *store, Entry *entry)
{
    TAILQ_REMOVE(&store->entries, entry, links);
    store->count--;
    store->bytes -= entry->bytes;
    free(entry);
}

static Text keep(Entry *entry, Text text)
{
    Text copy = {memcpy(entry->storage + entry->bytes, text.bytes, text.length), text.length};
    entry->bytes += text.length;
    return copy;
}

void response_store_put(ResponseStore *store, Text id, Text reply, Text messages)
{
    Entry *entry = memory_allocate(1, sizeof *entry + id.length + reply.length + messages.length);
    entry->id = keep(entry, id);
    entry->parts[STORED_REPLY] = keep(entry, reply);
    entry->parts[STORED_MESSAGES] = keep(entry, messages);

    pthread_mutex_lock(&store->lock);
    for (Entry *oldest = TAILQ_LAST(&store->entries, Entries), *next;
         oldest && (store->count == STORED_RESPONSES_MAX || store->bytes + entry->bytes > STORED_BYTES_MAX);
         oldest = next) {
        next = TAILQ_PREV(oldest, Entries, links);
        remove_entry(store, oldest);
    }
    TAILQ_INSERT_HEAD(&store->entries, entry, links);
    store->count++;
    store->bytes += entry->bytes;
    pthread_mutex_unlock(&store->lock);
}

static Entry *find_entry(const ResponseStore *store, Text id, Error *error)
{
    for (Entry *entry = TAILQ_FIRST(&store->entries); entry; entry = TAILQ_NEXT(entry, links))
        if (text_equal(entry->id, id))
            return entry;
    error_write(error, ERROR_NOT_FOUND,
                "No response with the id \"%.*s\" is stored. The server keeps only the latest ones, until it restarts.",
                TEXT_ARGUMENTS(id));
    return NULL;
}

bool response_store_get(ResponseStore *store, Text id, StoredPart part, TextBuffer *out, Error *error)
{
    pthread_mutex_lock(&store->lock);
    Entry *entry = find_entry(store, id, error);
    if (entry) {
        text_buffer_append(out, entry->parts[part]);
        TAILQ_REMOVE(&store->entries, entry, links);
        TAILQ_INSERT_HEAD(&store->entries, entry, links);
    }
    pthread_mutex_unlock(&store->lock);
    return entry != NULL;
}

bool response_store_delete(ResponseStore *store, Text id, Error *error)
{
    pthread_mutex_lock(&store->lock);
    Entry *entry = find_entry(store, id, error);
    bool is_found = entry != NULL;
    if (is_found)
        remove_entry(store, entry);
    pthread_mutex_unlock(&store->lock);
    return is_found;
}
