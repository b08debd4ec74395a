/* Downloading a client's image or recording. */
#pragma once

#include "common/error.h"
#include "common/text.h"

/* Appends the body to `bytes`. `hosts` are separated by commas or spaces, and may be NULL. Every redirect must lead to
 * one of them too. */
bool fetch_url(const char *url, const char *hosts, TextBuffer *bytes, Error *error);
