#include "proto/folding.h"

#include "common/memory.h"
#include "proto/message.h"
#include "tests/unit/expect.h"

static Text packed(Arena *arena, const Pb__FromScheduler *message)
{
    uint8_t *bytes = ARENA_ARRAY(arena, uint8_t, protobuf_c_message_get_packed_size(&message->base));
    return (Text){(const char *)bytes, protobuf_c_message_pack(&message->base, bytes)};
}

static Pb__Output *lone_token(Arena *arena, uint64_t id, int32_t token)
{
    Pb__Output *output = ARENA_NEW(arena, Pb__Output);
    pb__output__init(output);
    output->id = id;
    output->tokens = arena_copy(arena, (int32_t[]){token, token}, 2 * sizeof token);
    output->n_tokens = 1;
    return output;
}

/* Through the descriptor, so that a new field of Output is tested without anyone's remembering to. */
static void add_field(Arena *arena, Pb__Output *output, const ProtobufCFieldDescriptor *field)
{
    char *base = (char *)output;
    if (field->label == PROTOBUF_C_LABEL_REPEATED) {
        *(void **)(base + field->offset) = ARENA_ARRAY(arena, uint64_t, 2);
        *(size_t *)(base + field->quantifier_offset) = 2;
    } else if (field->type == PROTOBUF_C_TYPE_MESSAGE) {
        const ProtobufCMessageDescriptor *type = field->descriptor;
        void *member = arena_allocate(arena, 1, type->sizeof_message);
        protobuf_c_message_init(type, member);
        *(void **)(base + field->offset) = member;
    } else {
        *(protobuf_c_boolean *)(base + field->quantifier_offset) = true;
    }
}

static void test_every_field_survives_in_its_place(void **state)
{
    (void)state;
    Arena arena = {0};
    for (size_t i = 0; i < pb__output__descriptor.n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &pb__output__descriptor.fields[i];
        if (field->label == PROTOBUF_C_LABEL_REQUIRED)
            continue;
        Pb__Output *outputs[] = {lone_token(&arena, 7, 0), lone_token(&arena, 7, 11),
                                 lone_token(&arena, UINT64_MAX, 12)};
        add_field(&arena, outputs[1], field);
        Pb__FromScheduler sent = PB__FROM_SCHEDULER__INIT;
        sent.outputs = outputs;
        sent.n_outputs = COUNT_OF(outputs);
        Text expected = packed(&arena, &sent);

        outputs_fold(&sent, &arena);
        EXPECT(sent.n_outputs == 1, "with %s, %zu outputs stayed whole", field->name, sent.n_outputs);
        Pb__FromScheduler *received = message_copy(&arena, &sent.base);
        Error error;
        assert_true(outputs_unfold(received, &arena, &error));
        EXPECT(text_equal(packed(&arena, received), expected), "%s did not survive", field->name);
    }
    arena_release(&arena);
}

static void test_counts_that_disagree_are_refused(void **state)
{
    (void)state;
    Arena arena = {0};
    Pb__FromScheduler sound = PB__FROM_SCHEDULER__INIT;
    sound.outputs = (Pb__Output *[]){lone_token(&arena, 1, 5), lone_token(&arena, 2, 6)};
    sound.n_outputs = 2;
    sound.outputs[1]->n_tokens = 0;
    outputs_fold(&sound, &arena);
    Pb__FromScheduler cut[] = {sound, sound, sound};
    cut[0].n_outputs--;
    cut[1].n_folded_ids--;
    cut[2].n_folded_tokens--;
    Error error;
    for (size_t i = 0; i < COUNT_OF(cut); i++)
        assert_false(outputs_unfold(&cut[i], &arena, &error));
    assert_true(outputs_unfold(&sound, &arena, &error));
    arena_release(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_field_survives_in_its_place),
        cmocka_unit_test(test_counts_that_disagree_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
