/* Writing compact JSON into a buffer. The writer places the commas; the caller balances the brackets.
 *
 * Each function takes the member's key, or NULL for an array's item or the outermost value. The output is always
 * valid: broken UTF-8 becomes U+FFFD, and NaN and the infinities become null. */
#pragma once

#include <stdint.h>

#include "common/json.h"
#include "common/text.h"

/* JsonWriter writer = {.out = &buffer}; */
typedef struct {
    TextBuffer *out;
    bool keeps_non_finite; /* as NaN and Infinity, which is not JSON, for passing on what a Python client wrote */
    bool needs_comma;
} JsonWriter;

void json_begin_object(JsonWriter *writer, const char *key);
void json_end_object(JsonWriter *writer);
void json_begin_array(JsonWriter *writer, const char *key);
void json_end_array(JsonWriter *writer);

/* For a key that is users' text. Write its value next, with a NULL key. */
void json_write_key(JsonWriter *writer, Text key);

void json_write_null(JsonWriter *writer, const char *key);
void json_write_bool(JsonWriter *writer, const char *key, bool value);
void json_write_integer(JsonWriter *writer, const char *key, int64_t value);
void json_write_real(JsonWriter *writer, const char *key, double value);
void json_write_float(JsonWriter *writer, const char *key, float value); /* with no more digits than a float has */
void json_write_text(JsonWriter *writer, const char *key, Text value);
void json_write_string(JsonWriter *writer, const char *key, const char *value_or_null);
void json_write_value(JsonWriter *writer, const char *key, const Json *value);
void json_write_verbatim(JsonWriter *writer, const char *key, Text valid_json);

/* The fewest digits that read back as the finite `value`, laid out as Python's repr does: 0.1, 2.0, 1e-07. */
void text_buffer_append_real(TextBuffer *buffer, double value);
