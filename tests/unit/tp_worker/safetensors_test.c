#include "tp_worker/weights/safetensors.h"

#include <unistd.h>

#include "common/memory.h"
#include "tests/unit/tp_worker/scratch.h"

static void assert_last_file_refused(const Scratch *scratch, const char *cause)
{
    Error error;
    assert_null(safetensors_open(scratch->path, &error));
    assert_mentions(&error, scratch->path);
    assert_mentions(&error, cause);
}

static void reads_part_of_a_tensor(void **state)
{
    Scratch *scratch = *state;
    const float values[] = {1, 2, 3, 4, 5, 6, 7};
    scratch_write_safetensors(scratch, "a.safetensors",
                              "{'b': {'dtype': 'F32', 'shape': [2, 3], 'data_offsets': [4, 28]}, '__metadata__': {}, "
                              "'a': {'dtype': 'I32', 'shape': [], 'data_offsets': [0, 4]}}   ",
                              values, sizeof values);
    Error error;
    SafetensorsFile *file = safetensors_open(scratch->path, &error);
    assert_non_null(file);
    assert_int_equal(file->tensor_count, 2);
    assert_false(file->tensors[0].has_dtype);
    const StoredTensor *matrix = &file->tensors[1];
    assert_string_equal(matrix->name, "b");
    assert_int_equal(matrix->shape[1], 3);

    float row[3];
    assert_succeeds(safetensors_read(matrix, sizeof row, sizeof row, row, &error), &error);
    assert_memory_equal(row, &values[4], sizeof row);

    assert_int_equal(truncate(scratch->path, (off_t)matrix->file_offset + 16), 0);
    assert_false(safetensors_read(matrix, sizeof row, sizeof row, row, &error));
    assert_mentions(&error, "tensor b: The file ends too soon");
    safetensors_close(file);
}

static void bad_headers_are_refused(void **state)
{
    static const char *const CASES[][2] = {
        {"", "header"},
        {"{'a': ", "header"},
        {"[]", "not an object"},
        {"{'a': 1}", "tensor a: It has no dtype"},
        {"{'a': {'dtype': 'F32', 'shape': [2]}}", "data_offsets"},
        {"{'a': {'dtype': 'F32', 'shape': [2], 'data_offsets': [8, 0]}}", "data_offsets"},
        {"{'a': {'dtype': 'F32', 'shape': [2], 'data_offsets': [-8, 0]}}", "data_offsets"},
        {"{'a': {'dtype': 'F32', 'shape': [5], 'data_offsets': [0, 20]}}", "truncated"},
        {"{'a': {'dtype': 'F32', 'shape': [2], 'data_offsets': [0, 18446744073709551615]}}", "truncated"},
        {"{'a': {'dtype': 'F32', 'shape': [3], 'data_offsets': [0, 8]}}", "needs 12 bytes"},
        {"{'a': {'dtype': 'F32', 'shape': 2, 'data_offsets': [0, 8]}}", "not a list"},
        {"{'a': {'dtype': 'F32', 'shape': [1, 1, 1, 1, 1, 1, 1, 1, 2], 'data_offsets': [0, 8]}}", "not a list"},
        {"{'a': {'dtype': 'F32', 'shape': [-1, -2], 'data_offsets': [0, 8]}}", "impossible size"},
        {"{'a': {'dtype': 'F32', 'shape': [4611686018427387906], 'data_offsets': [0, 8]}}", "impossible size"},
        {"{'a': {'dtype': 'F32', 'shape': [2], 'data_offsets': [0, 8]}, "
         "'b': {'dtype': 'F32', 'shape': [2], 'data_offsets': [4, 12]}}",
         "a and b overlap"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        scratch_write_safetensors(*state, "bad.safetensors", CASES[i][0], NULL, 16);
        assert_last_file_refused(*state, CASES[i][1]);
    }
}

static void other_files_are_refused(void **state)
{
    Scratch *scratch = *state;
    scratch_write(scratch, "a.safetensors", "", 0);
    assert_last_file_refused(scratch, "ends too soon");
    scratch_write(scratch, "a.safetensors", "\x40\0\0\0\0\0\0\0{}", 10);
    assert_last_file_refused(scratch, "claims a header of 64 bytes");
    scratch_write(scratch, "a.safetensors", "\xff\xff\xff\xff\xff\xff\xff\xff{}", 10);
    assert_last_file_refused(scratch, "not a safetensors file");
    scratch_write(scratch, "a.safetensors", "version https://git-lfs", 23);
    assert_last_file_refused(scratch, "Git LFS");
    assert_int_equal(unlink(scratch->path), 0);
    assert_last_file_refused(scratch, "No such file");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(reads_part_of_a_tensor),
        SCRATCH_TEST(bad_headers_are_refused),
        SCRATCH_TEST(other_files_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
