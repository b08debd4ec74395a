#include "client/event_stream.h"

static void read_line(const EventStream *stream, Text line)
{
    const Text field = TEXT("data:");
    if (!text_starts_with(line, field))
        return;
    Text data = text_slice(line, field.length + strspn(line.bytes + field.length, " "), line.length);
    if (!text_starts_with(data, TEXT("[DONE]")))
        stream->take(stream->context, data);
}

void event_stream_receive(EventStream *stream, Text bytes)
{
    TextBuffer *unread = &stream->unread;
    size_t start = 0, from = unread->length;
    text_buffer_append(unread, bytes);
    for (size_t end; (end = text_find(text_buffer_view(unread), TEXT("\n"), from)) != TEXT_NOT_FOUND;) {
        read_line(stream, text_slice(text_buffer_view(unread), start, end));
        start = from = end + 1;
    }
    if (start) {
        memmove(unread->bytes, unread->bytes + start, unread->length - start);
        text_buffer_truncate(unread, unread->length - start);
    }
}

void event_stream_finish(EventStream *stream, bool is_whole)
{
    if (is_whole)
        read_line(stream, text_buffer_view(&stream->unread));
    text_buffer_release(&stream->unread);
}
