/* One shard's part of a step: the message for its workers, and what must be remembered until all of them report it. */
#pragma once

#include "proto/worker.pb-c.h"
#include "scheduler_proc/request.h"

typedef struct {
    Request *request;
    int32_t start; /* positions; too high by any wrong guesses, until the step is settled */
    int32_t end;
    bool draws;
    int32_t guess_depth;
    int32_t guess_count;
    uint32_t earlier_wrong_guesses; /* the request's, when this was issued */
} StepSequence;

typedef struct {
    uint64_t number;
    int32_t row_count;
    int32_t draw_count; /* with the accepted guesses, once it is settled */
    int32_t guesser_count;
    bool has_long;
    ARRAY(StepSequence) sequences;

    ARRAY(Pb__Admission *) admissions;
    ARRAY(int32_t) page_writes;
    ARRAY(int32_t) window_page_writes;
    ARRAY(int32_t) slots;
    ARRAY(int32_t) token_counts;
    ARRAY(int32_t) followers;
    ARRAY(int32_t) tokens;
    ARRAY(int32_t) guess_depths;
    Arena message_arena;

    int32_t report_count;
    int32_t first_reporter;
    uint64_t checksum;
    Pb__StepResult *result; /* the first rank's */
    Arena result_arena;     /* Outputs borrow from it, so it is kept until the next result replaces it */
} Step;

/* Empties a step, zeroed or used, and keeps its memory. */
void step_begin(Step *step, uint64_t number);
void step_release(Step *step);

/* Tells the workers of a request that has just taken its slot, and of its pages. */
void step_add_admission(Step *step, const Request *request);
void step_add_page_write(Step *step, const Request *request, int32_t ordinal);
/* Tells them of the window pages that it has come to hold. */
void step_add_window_page_writes(Step *step, Request *request, const PagePool *pool);
/* Issues the request's next rows, whose pages it must have. Past its admitted tokens, rows come one at a time. */
void step_add_rows(Step *step, Request *request, int32_t count);
/* Lets the last sequence added, which must be a decoding one, make `count` guesses. */
void step_add_guesses(Step *step, int32_t depth, int32_t count);

/* Borrows from the step and its requests. */
Pb__Step step_message(const Step *step);
