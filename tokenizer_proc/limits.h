/* Bounds on what a client may send, beyond those of common/limits.h and common/json_size.h. docs/api.md lists them. */
#pragma once

enum {
    HEADER_BYTES_MAX = 64 << 10,
    BODY_BYTES_MAX = 64 << 20,
    SMALL_REQUEST_BYTES = 64 << 10, /* such a request is outside --max-open-bodies-mib */
    SMALL_PROMPTS_BYTES = 1 << 20,  /* unless more than this is made of it */
    UPLOAD_GRACE_SECONDS = 20,
    UPLOAD_BYTES_PER_SECOND = 16 << 10,
    CONNECTIONS_MAX = 32768,
    OPEN_REQUESTS_MAX = 16384,
    OPEN_SEQUENCES_MAX = 1 << 20,

    /* For one request. A sequence is one of the n choices of one prompt. */
    CHOICES_MAX = 1024,
    SEQUENCES_MAX = 65536,
    SUBMITTED_BYTES_MAX = 256 << 20, /* prompts at 4 bytes a token, grammars and stops, over all sequences */
    REPORTED_VALUES_MAX = 1 << 28,   /* logprobs and hidden states, over all sequences */
    STOP_REGEXES_TOTAL_MAX = 16384,  /* over all sequences, each of which compiles its own */
    TOOLS_MAX = 1024,

    /* For one prompt. */
    GRAMMAR_BYTES_MAX = 1 << 20,
    NAME_BYTES_MAX = 1024, /* rid, model, cache_salt */
};
