/* Reading JSON: the only file that knows the parser behind it is json.c.
 *
 * JSON's null is the NULL pointer, and every reader takes NULL, so a missing field and a null one look alike unless
 * json_has tells them apart. Values are borrowed from their document. Objects keep their order. NaN and Infinity are
 * read, because Python's clients send them. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/text.h"

typedef struct json_object Json;

typedef enum {
    JSON_NULL,
    JSON_BOOL,
    JSON_INTEGER,
    JSON_REAL,
    JSON_STRING,
    JSON_ARRAY,
    JSON_OBJECT,
} JsonType;

enum {
    JSON_DEPTH_MAX = 128,
};

bool json_parse(Text text, Json **document, Error *error);
/* The file must hold an object. Errors name the file. */
bool json_parse_file(const char *path, Json **document, Error *error);
void json_release(Json *document);
/* Keeps `value` beyond its document, until its own json_release. All who share it must be on one thread at a time. */
Json *json_retain(const Json *value);

/* Lays the members of `overrides` over those of `object`, descending where both sides have an object. */
void json_merge(Json *object, const Json *overrides);

JsonType json_kind(const Json *value);
/* "a string", "an array" and so on, for messages. */
const char *json_kind_name(const Json *value);
bool json_is_number(const Json *value);

/* A value of another type reads as false, zero or empty. */
bool json_is_true(const Json *value);
int64_t json_integer(const Json *value);   /* saturates */
uint64_t json_unsigned(const Json *value); /* saturates */
double json_number(const Json *value);
Text json_text(const Json *value); /* followed by a NUL */

size_t json_count(const Json *array_or_object);
const Json *json_at(const Json *array, size_t index);
const Json *json_get(const Json *object, const char *key);
bool json_has(const Json *object, const char *key);

/* for (JsonMember member = {0}; json_next_member(object, &member);) */
typedef struct {
    const char *key;
    const Json *value;
    const void *position;
} JsonMember;

bool json_next_member(const Json *object, JsonMember *member);

/* Typed fields. A missing or null field leaves `*value` as it was; a wrong type or range is an error that names
 * `key`. An integer may be written as 2.0. A real must be finite. */
bool json_field_bool(const Json *object, const char *key, bool *value, Error *error);
bool json_field_int32(const Json *object, const char *key, int32_t lowest, int32_t highest, int32_t *value,
                      Error *error);
bool json_field_real(const Json *object, const char *key, double *value, Error *error);
bool json_field_text(const Json *object, const char *key, Text *value, Error *error);
