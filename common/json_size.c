#include "common/json_size.h"

bool json_size_add(JsonSize *size, Text text, const char *what, Error *error)
{
    char quote = 0;
    for (size_t i = 0; i < text.length; i++) {
        char byte = text.bytes[i];
        if (quote && byte == quote)
            quote = 0;
        else if (quote)
            i += byte == '\\';
        else if (byte == '"' || byte == '\'') /* json-c takes a key in single quotes even when it is strict */
            quote = byte;
        else if (byte == '[' || byte == '{')
            size->containers++;
        else
            size->values += byte == ',';
    }
    if (size->values > JSON_VALUES_MAX || size->containers > JSON_CONTAINERS_MAX)
        return error_set(error, ERROR_BAD_REQUEST,
                         "%s holds %zu values and %zu arrays or objects; the limits are %d and %d.", what, size->values,
                         size->containers, JSON_VALUES_MAX, JSON_CONTAINERS_MAX);
    return true;
}
