/* What other servers answer Sluice: the hub, and a server under a benchmark. */
#include "bench/protocol.h"
#include "common/arithmetic.h"
#include "launch/hub/listing.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/stand_in.h"

struct HubClient {
    Text input;
};

STAND_IN(hub_client_get_json);

bool fake_hub_client_get_json(HubClient *client, const char *route, Json **document, TextBuffer *next_query,
                              Error *error)
{
    (void)route;
    Text answer = fuzz_take_part(&client->input);
    if (next_query && !client->input.length)
        text_buffer_truncate(next_query, 0);
    return json_parse(answer, document, error);
}

/* Parts: the revision, and the pages of its list of files. */
void fuzz_hub(Text input)
{
    Arena arena = {0};
    HubListing listing = {0};
    hub_listing_fetch(&listing, &(HubClient){input}, "owner/model", "main", &arena, &(Error){0});
    for (size_t i = 0; i < listing.files.count; i++) {
        const HubFile *file = &listing.files.items[i];
        const char *path = arena_format(&arena, "/%s/", file->path);
        CHECK(!strstr(path, "/../") && !strstr(path, "//") && !(file->hash && strpbrk(file->hash, "./")));
    }
    free(listing.files.items);
    arena_release(&arena);
}

static Reply read_in_pieces(const RequestShape *shape, Text bytes, size_t piece_bytes)
{
    Reply reply = {.shape = shape};
    for (size_t at = 0; at < bytes.length; at += piece_bytes)
        reply_receive(&reply, text_slice(bytes, at, MIN(at + piece_bytes, bytes.length)));
    reply_finish(&reply, NULL);
    return reply;
}

/* The parts are the events of a stream. */
void fuzz_events(Text input)
{
    TextBuffer stream = {0};
    while (input.length) {
        Text event = fuzz_take_part(&input);
        text_buffer_append(&stream, text_starts_with(event, TEXT("{")) ? TEXT("\n\ndata: ") : TEXT(""));
        text_buffer_append(&stream, event);
    }
    for (RequestShape shape = {.is_streamed = true}; shape.api <= API_COMPLETIONS; shape.api++) {
        Reply whole = read_in_pieces(&shape, text_buffer_view(&stream), stream.length);
        Reply cut = read_in_pieces(&shape, text_buffer_view(&stream), 1 + stream.length % 3);
        CHECK(!whole.failure == !cut.failure && whole.streamed_tokens == cut.streamed_tokens &&
              whole.output_tokens == cut.output_tokens);
        free(whole.failure);
        free(cut.failure);
    }
    text_buffer_release(&stream);
}
