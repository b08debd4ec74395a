#include "tokenizer_proc/http/form.h"

#include <stdio.h>
#include <strings.h>

enum {
    BOUNDARY_BYTES_MAX = 200,
};

static bool begins_with_any_case(Text text, size_t at, const char *word)
{
    return text.length - at >= strlen(word) && strncasecmp(text.bytes + at, word, strlen(word)) == 0;
}

static size_t find_any(Text text, size_t at, const char *bytes)
{
    while (at < text.length && !(text.bytes[at] && strchr(bytes, text.bytes[at])))
        at++;
    return at;
}

/* The value of `key`, which ends in "=", among a header's parameters. */
static Text parameter_of(Text header, const char *key)
{
    for (size_t at = 0; (at = find_any(header, at, ";\"")) < header.length;) {
        if (header.bytes[at++] == '"') {
            at = find_any(header, at, "\"");
            at += at < header.length;
            continue;
        }
        while (at < header.length && (header.bytes[at] == ' ' || header.bytes[at] == '\t'))
            at++;
        if (!begins_with_any_case(header, at, key))
            continue;
        at += strlen(key);
        bool is_quoted = begins_with_any_case(header, at, "\"");
        return text_slice(header, at + is_quoted, find_any(header, at + is_quoted, is_quoted ? "\"" : "; \t\r"));
    }
    return TEXT("");
}

static Text name_in(Text headers)
{
    for (size_t at = 0, end; at < headers.length; at = end + 1) {
        end = find_any(headers, at, "\n");
        if (begins_with_any_case(headers, at, "content-disposition:"))
            return parameter_of(text_slice(headers, at, end), "name=");
    }
    return TEXT("");
}

/* `part` begins with the end of its boundary's line. */
static bool add_field(Form *form, Text part, Error *error)
{
    size_t blank = text_find(part, TEXT("\r\n\r\n"), 0);
    if (blank == TEXT_NOT_FOUND)
        return error_set(error, ERROR_BAD_REQUEST, "A field of the form has no blank line after its headers.");
    if (form->count == FORM_FIELDS_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "The form has more than %d fields.", FORM_FIELDS_MAX);
    form->names[form->count] = name_in(text_slice(part, 0, blank));
    form->values[form->count++] = text_slice(part, blank + 4, part.length);
    return true;
}

bool form_parse(Form *form, Text content_type, Text body, Error *error)
{
    Text boundary = parameter_of(content_type, "boundary=");
    if (!begins_with_any_case(content_type, 0, "multipart/form-data") || !boundary.length ||
        boundary.length > BOUNDARY_BYTES_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "The body must be multipart/form-data, with a boundary.");
    char line[BOUNDARY_BYTES_MAX + sizeof "\r\n--"];
    snprintf(line, sizeof line, "\r\n--%.*s", TEXT_ARGUMENTS(boundary));
    Text divider = text_of(line), opener = text_slice(divider, 2, divider.length);

    form->count = 0;
    size_t at = body.length ? text_find(body, opener, 0) : TEXT_NOT_FOUND;
    while (at != TEXT_NOT_FOUND) {
        at += opener.length;
        if (begins_with_any_case(body, at, "--"))
            return true;
        size_t end = text_find(body, divider, at);
        if (end == TEXT_NOT_FOUND)
            break;
        if (!add_field(form, text_slice(body, at, end), error))
            return false;
        at = end + 2;
    }
    return error_set(error, ERROR_BAD_REQUEST, "The form is cut short: its last boundary is missing.");
}

Text form_value(const Form *form, const char *name)
{
    for (size_t i = 0; i < form->count; i++)
        if (text_is(form->names[i], name))
            return form->values[i];
    return TEXT("");
}
