#include "tests/fuzz/arbitrary.h"

#include <math.h>

#include "common/memory.h"
#include "proto/message.h"

enum {
    MESSAGES_MAX = 3,
    VALUES_MAX = 40,
    SMALL_INTEGERS = 240,
};

uint8_t arbitrary_byte(Text *input)
{
    if (!input->length)
        return 0;
    uint8_t byte = (uint8_t)input->bytes[0];
    *input = text_slice(*input, 1, input->length);
    return byte;
}

/* Mostly small, since those are the valid ones. */
static int64_t arbitrary_integer(Text *input)
{
    static const int64_t extremes[] = {-1, -2, -3, INT32_MAX, INT32_MAX - 1, INT32_MIN, 1 << 20, INT64_MAX};
    uint8_t byte = arbitrary_byte(input);
    return byte < SMALL_INTEGERS ? byte % (byte < SMALL_INTEGERS / 2 ? 4 : 40) : extremes[byte % COUNT_OF(extremes)];
}

static double arbitrary_real(Text *input)
{
    static const double reals[] = {1, 0, 0.5, 1, 0.25, 1e-30, -1, 3e38, INFINITY, -INFINITY, NAN};
    return reals[arbitrary_byte(input) % COUNT_OF(reals)];
}

static char *arbitrary_string(Text *input, Arena *arena)
{
    static const char *const strings[] = {"0", "1", "2", "3", "", "::1", "%s\n\xff"};
    uint8_t choice = arbitrary_byte(input) % (COUNT_OF(strings) + 1);
    return choice < COUNT_OF(strings) ? arena_format(arena, "%s", strings[choice]) : arena_format(arena, "%2000d", 0);
}

static size_t size_of(ProtobufCType type)
{
    switch (type) {
    case PROTOBUF_C_TYPE_INT64:
    case PROTOBUF_C_TYPE_SINT64:
    case PROTOBUF_C_TYPE_SFIXED64:
    case PROTOBUF_C_TYPE_UINT64:
    case PROTOBUF_C_TYPE_FIXED64:
    case PROTOBUF_C_TYPE_DOUBLE:
        return sizeof(int64_t);
    case PROTOBUF_C_TYPE_STRING:
    case PROTOBUF_C_TYPE_MESSAGE:
        return sizeof(void *);
    case PROTOBUF_C_TYPE_BYTES:
        return sizeof(ProtobufCBinaryData);
    default:
        return sizeof(int32_t);
    }
}

static void fill_value(Text *input, const ProtobufCFieldDescriptor *field, void *value, Arena *arena)
{
    if (field->type == PROTOBUF_C_TYPE_MESSAGE) {
        *(void **)value = arbitrary_message(input, field->descriptor, arena);
    } else if (field->type == PROTOBUF_C_TYPE_STRING) {
        *(char **)value = arbitrary_string(input, arena);
    } else if (field->type == PROTOBUF_C_TYPE_BYTES) {
        size_t length = arbitrary_byte(input) % VALUES_MAX;
        *(ProtobufCBinaryData *)value = (ProtobufCBinaryData){length, ARENA_ARRAY(arena, uint8_t, length)};
    } else if (field->type == PROTOBUF_C_TYPE_FLOAT) {
        *(float *)value = (float)arbitrary_real(input);
    } else if (field->type == PROTOBUF_C_TYPE_DOUBLE) {
        *(double *)value = arbitrary_real(input);
    } else if (field->type == PROTOBUF_C_TYPE_BOOL) {
        *(protobuf_c_boolean *)value = arbitrary_byte(input) % 2;
    } else if (size_of(field->type) == sizeof(int64_t)) {
        *(int64_t *)value = arbitrary_integer(input);
    } else {
        *(int32_t *)value = (int32_t)arbitrary_integer(input);
    }
}

static void fill_field(Text *input, const ProtobufCFieldDescriptor *field, char *message, Arena *arena)
{
    void *value = message + field->offset, *quantifier = message + field->quantifier_offset;
    if (field->label == PROTOBUF_C_LABEL_REPEATED) {
        size_t count = arbitrary_byte(input) % (field->type == PROTOBUF_C_TYPE_MESSAGE ? MESSAGES_MAX : VALUES_MAX);
        char *items = count ? arena_allocate(arena, count, size_of(field->type)) : NULL;
        for (size_t i = 0; i < count; i++)
            fill_value(input, field, items + i * size_of(field->type), arena);
        *(size_t *)quantifier = count;
        *(void **)value = items;
    } else if (field->label == PROTOBUF_C_LABEL_REQUIRED) {
        fill_value(input, field, value, arena);
    } else if (arbitrary_byte(input) % 2) {
        fill_value(input, field, value, arena);
        if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF)
            *(uint32_t *)quantifier = field->id;
        else if (field->quantifier_offset)
            *(protobuf_c_boolean *)quantifier = true;
    }
}

void *arbitrary_message(Text *input, const ProtobufCMessageDescriptor *type, Arena *arena)
{
    char *message = arena_allocate(arena, 1, type->sizeof_message);
    protobuf_c_message_init(type, message);
    for (unsigned i = 0; i < type->n_fields; i++)
        fill_field(input, &type->fields[i], message, arena);
    return message;
}

static void remove_field(const ProtobufCFieldDescriptor *field, char *message)
{
    void *quantifier = message + field->quantifier_offset;
    if (field->label == PROTOBUF_C_LABEL_REPEATED)
        *(size_t *)quantifier -= *(size_t *)quantifier > 0;
    else if (field->quantifier_offset)
        *(protobuf_c_boolean *)quantifier = false;
    else if (field->label == PROTOBUF_C_LABEL_OPTIONAL)
        *(void **)(message + field->offset) = NULL;
}

/* One of the field's values, or NULL if it has none. */
static void *pick_value(Text *input, const ProtobufCFieldDescriptor *field, char *message)
{
    void *value = message + field->offset;
    if (field->label != PROTOBUF_C_LABEL_REPEATED)
        return field->type == PROTOBUF_C_TYPE_MESSAGE && !*(void **)value ? NULL : value;
    size_t count = *(size_t *)(message + field->quantifier_offset);
    return count ? *(char **)value + arbitrary_byte(input) % count * size_of(field->type) : NULL;
}

static void change_field(Text *input, ProtobufCMessage *message, Arena *arena)
{
    const ProtobufCFieldDescriptor *field =
        &message->descriptor->fields[arbitrary_byte(input) % message->descriptor->n_fields];
    int way = arbitrary_byte(input) % 8;
    void *value = pick_value(input, field, (char *)message);
    if (way == 1)
        remove_field(field, (char *)message);
    else if (way == 2 || !value)
        fill_field(input, field, (char *)message, arena);
    else if (field->type == PROTOBUF_C_TYPE_MESSAGE)
        change_field(input, *(ProtobufCMessage **)value, arena);
    else
        fill_value(input, field, value, arena);
}

void *arbitrary_variant(Text *input, const ProtobufCMessage *message, Arena *arena)
{
    ProtobufCMessage *variant = message_copy(arena, message);
    while (arbitrary_byte(input) % 4 == 3)
        change_field(input, variant, arena);
    return message_copy(arena, variant);
}
