/* Downloading a client's image or recording. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "common/error.h"
#include "common/text.h"

enum {
    FETCH_SECONDS_MAX = 30, /* for all of a request's downloads together */
};

/* What one request's downloads share. Zero all but `is_unwanted`. */
typedef struct {
    const atomic_bool *is_unwanted; /* another thread sets it to call them off */
    int64_t spent_ns;
} Downloads;

/* Appends the body to `bytes`. `hosts` are separated by commas or spaces, and may be NULL. Every redirect must lead to
 * one of them too. */
bool fetch_url(const char *url, const char *hosts, Downloads *downloads, TextBuffer *bytes, Error *error);
