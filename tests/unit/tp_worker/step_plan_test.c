#include "tp_worker/step/step_plan.h"

#include "tests/unit/tp_worker/scratch.h"
#include "tp_worker/step/prefix_groups.h"

/* Slot 0 with three tokens, on pages 5 and 6. */
typedef struct {
    Pb__Sampling sampling;
    Pb__Admission admission;
    Pb__Admission *admissions[1];
    int32_t page_writes[6], slots[2], token_counts[2], followers[2], tokens[12];
    Pb__Step step;
} Example;

static void fill_example(Example *example)
{
    *example = (Example){.sampling = PB__SAMPLING__INIT,
                         .admission = PB__ADMISSION__INIT,
                         .admissions = {&example->admission},
                         .page_writes = {0, 0, 5, 0, 1, 6},
                         .token_counts = {3},
                         .followers = {FOLLOWER_DRAW},
                         .step = PB__STEP__INIT};
    example->admission.sampling = &example->sampling;
    example->admission.prompt_tokens = 3;
    Pb__Step *step = &example->step;
    step->admissions = example->admissions;
    step->page_writes = example->page_writes;
    step->slots = example->slots;
    step->token_counts = example->token_counts;
    step->followers = example->followers;
    step->tokens = example->tokens;
    step->n_admissions = step->n_slots = step->n_token_counts = step->n_followers = 1;
    step->n_page_writes = 6;
    step->n_tokens = 3;
}

static bool plan_example(const Example *example, Error *error)
{
    SlotTable table = {{.rows = 8, .slots = 2, .logit_rows = 2, .page_tokens = 2, .pages_per_slot = 3},
                       .page_count = 10,
                       .context_tokens = 6,
                       .sampling.vocabulary_size = 50};
    slot_table_start(&table);
    Arena arena = {0};
    StepPlan plan;
    bool ok = step_plan_make(&plan, &table, &example->step, true, &arena, error);
    arena_release(&arena);
    slot_table_release(&table);
    return ok;
}

#define assert_refused_after(change, cause)     \
    do {                                        \
        Example e;                              \
        Error error;                            \
        fill_example(&e);                       \
        assert_true(plan_example(&e, &error));  \
        change;                                 \
        assert_false(plan_example(&e, &error)); \
        assert_mentions(&error, cause);         \
    } while (0)

static void no_bad_index_reaches_the_device(void **state)
{
    (void)state;
    assert_refused_after(e.admission.slot = 2, "slot 2");
    assert_refused_after(e.admission.computed_tokens = -1, "computed tokens");
    assert_refused_after(e.admission.computed_tokens = 2, "no page at index 2");
    assert_refused_after(e.admission.computed_tokens = 4, "count of rows");
    assert_refused_after(e.page_writes[0] = 1, "Slot 1 holds no request");
    assert_refused_after(e.page_writes[1] = 3, "index 3");
    assert_refused_after(e.page_writes[2] = 0, "page 0");
    assert_refused_after(e.page_writes[2] = 10, "page 10");
    assert_refused_after(e.step.n_page_writes = 5, "triples");
    assert_refused_after(e.slots[0] = -1, "Slot -1");
    assert_refused_after(e.tokens[1] = 50, "token 50");
    assert_refused_after(e.followers[0] = -3, "token -3");
    assert_refused_after(e.step.n_followers = 0, "0 followers");
    assert_refused_after(e.token_counts[0] = -1, "negative");
    assert_refused_after(e.token_counts[0] = 4, "counts 4 tokens");
    assert_refused_after(e.step.n_tokens = e.token_counts[0] = 9, "limit is 8");
    assert_refused_after(e.step.n_tokens = e.token_counts[0] = 0, "drawn no token");
    assert_refused_after(e.step.n_slots = e.step.n_token_counts = e.step.n_followers = 2, "twice");
}

enum {
    PAGE_TOKENS = 64,
    PAGES = 32,
    SEQUENCES_MAX = 256,
};

typedef struct {
    int32_t pages[SEQUENCES_MAX][PAGES];
    Slot slots[SEQUENCES_MAX];
    PlannedSequence sequences[SEQUENCES_MAX];
    PlannedSequence *order[SEQUENCES_MAX];
    int32_t count;
    PrefixGroup groups[PREFIX_GROUPS_MAX];
} Crowd;

static void add_sequence(Crowd *crowd, int32_t family, int32_t shared_pages, int32_t position)
{
    int32_t i = crowd->count++;
    for (int32_t page = 0; page < PAGES; page++)
        crowd->pages[i][page] = 1 + page + PAGES * (page < shared_pages ? family : 1000 + i);
    crowd->slots[i].pages = crowd->pages[i];
    crowd->sequences[i] = (PlannedSequence){&crowd->slots[i], .row_count = 1, .first_position = position};
    crowd->order[i] = &crowd->sequences[i];
}

/* Checks what attention relies on, whatever the groups are. */
static int32_t find_groups(Crowd *crowd)
{
    Arena arena = {0};
    int32_t count = prefix_groups_find(crowd->order, crowd->count, PAGE_TOKENS, crowd->groups, &arena);
    arena_release(&arena);
    int32_t end = 0;
    for (const PrefixGroup *group = crowd->groups; group < crowd->groups + count; group++) {
        assert_true(group->first_sequence >= end);
        end = group->first_sequence + group->sequence_count;
        for (int32_t i = group->first_sequence; i < end; i++) {
            assert_true(crowd->order[i]->first_position >= group->page_count * PAGE_TOKENS);
            assert_memory_equal(crowd->order[i]->slot->pages, crowd->order[group->first_sequence]->slot->pages,
                                group->page_count * sizeof(int32_t));
        }
    }
    bool is_placed[SEQUENCES_MAX] = {0};
    for (int32_t i = 0; i < crowd->count; i++)
        is_placed[crowd->order[i] - crowd->sequences] = true;
    assert_null(memchr(is_placed, false, (size_t)crowd->count));
    return count;
}

static void sequences_with_one_prefix_are_grouped(void **state)
{
    (void)state;
    Crowd *crowd = NEW(Crowd);
    for (int32_t i = 0; i < 10; i++) {
        add_sequence(crowd, 0, 3, 2000);                 /* too little in common */
        add_sequence(crowd, 1, i == 4 ? 6 : 9, 2000);    /* as much as its least alike member */
        add_sequence(crowd, 2, 20, i == 7 ? 767 : 2000); /* only pages that are full */
        add_sequence(crowd, i < 7 ? 3 : 4, 30, 2000);    /* too few */
    }
    assert_int_equal(find_groups(crowd), 2);
    assert_memory_equal(crowd->groups, ((PrefixGroup[]){{0, 10, 11}, {10, 10, 6}}), 2 * sizeof(PrefixGroup));
    free(crowd);
}

static void the_groups_that_save_most_are_kept(void **state)
{
    (void)state;
    Crowd *crowd = NEW(Crowd);
    for (int32_t i = 0; i < 20 * PREFIX_GROUP_SEQUENCES_MIN; i++)
        add_sequence(crowd, i % 20, 4 + i % 20, 2000);
    assert_int_equal(find_groups(crowd), PREFIX_GROUPS_MAX);
    assert_int_equal(crowd->groups[0].page_count, 23);
    assert_int_equal(crowd->groups[PREFIX_GROUPS_MAX - 1].page_count, 8);
    free(crowd);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_bad_index_reaches_the_device),
        cmocka_unit_test(sequences_with_one_prefix_are_grouped),
        cmocka_unit_test(the_groups_that_save_most_are_kept),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
