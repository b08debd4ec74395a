#include "scheduler_proc/prefix_index.h"

#include "tests/sim/random.h"
#include "tests/unit/expect.h"

enum {
    /* So many that some of the keys present and the keys absent share their 32-bit hash: about 16 pairs. */
    KEY_COUNT = 1 << 18,
};

typedef enum {
    VARY_TOKENS,
    VARY_SALT,
} Variation;

static PrefixKey make_key(const uint64_t *value, Variation variation)
{
    static const int32_t same_tokens[2] = {1, 2};
    if (variation == VARY_SALT)
        return (PrefixKey){NO_PAGE, {(const char *)value, sizeof *value}, same_tokens};
    return (PrefixKey){NO_PAGE, TEXT(""), (const int32_t *)value};
}

static void keys_with_one_hash_are_told_apart(void **state)
{
    (void)state;
    for (Variation variation = VARY_TOKENS; variation <= VARY_SALT; variation++) {
        PrefixIndex *index = prefix_index_create(KEY_COUNT, 2);
        for (PageId page = 1; page < KEY_COUNT; page++)
            prefix_index_add(index, make_key(&(uint64_t){mix(0, page)}, variation), page);
        for (PageId page = 1; page < KEY_COUNT; page++) {
            assert_int_equal(prefix_index_find(index, make_key(&(uint64_t){mix(0, page)}, variation)), page);
            assert_int_equal(prefix_index_find(index, make_key(&(uint64_t){mix(1, page)}, variation)), NO_PAGE);
        }
        prefix_index_destroy(index);
    }
}

static void the_same_tokens_under_another_parent_are_another_page(void **state)
{
    (void)state;
    const int32_t tokens[] = {7, 7};
    PrefixIndex *index = prefix_index_create(4, 2);
    for (PageId page = 1; page < 4; page++)
        prefix_index_add(index, (PrefixKey){page - 1, TEXT("salt"), tokens}, page);
    prefix_index_remove(index, 3);
    assert_int_equal(prefix_index_find(index, (PrefixKey){NO_PAGE, TEXT("salt"), tokens}), 1);
    assert_int_equal(prefix_index_find(index, (PrefixKey){1, TEXT("salt"), tokens}), 2);
    assert_int_equal(prefix_index_find(index, (PrefixKey){2, TEXT("salt"), tokens}), NO_PAGE);
    prefix_index_destroy(index);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(keys_with_one_hash_are_told_apart),
        cmocka_unit_test(the_same_tokens_under_another_parent_are_another_page),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
