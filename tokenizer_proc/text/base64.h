/* Base64, as clients and tokenizer.json write it. */
#pragma once

#include "common/text.h"

/* Appends the bytes. It takes the URL-safe alphabet too, white space anywhere, and missing padding. */
bool base64_decode(Text text, TextBuffer *out);
void base64_encode(Text bytes, TextBuffer *out);
