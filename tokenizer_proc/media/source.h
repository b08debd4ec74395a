/* From what a client writes for an image or a recording to the bytes of its file. It may block, so it is for a pool. */
#pragma once

#include "common/options.h"
#include "tokenizer_proc/media/fetch.h"

enum {
    SOURCE_BYTES_MAX = 64 << 20,
};

/* `reference` is a data URL or plain base64. It may also be an http or https URL on a host that
 * --allowed-media-domains names, or a path or file URL within --allowed-local-media-path. Appends to `bytes`. */
bool source_read(Text reference, const Options *options, Downloads *downloads, TextBuffer *bytes, Error *error);

/* Once, before any thread reads. */
bool source_check_flags(const Options *options, Error *error);
