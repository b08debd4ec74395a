/* XGrammar knows the text alone. Stop tokens, control tokens and the wait for a starting token differ from request to
 * request, so they are applied here and one compiled grammar serves them all. */
#include "tp_worker/grammar/matcher.h"

#include "common/arithmetic.h"
#include "common/memory.h"

struct Matcher {
    XMatcher *text;
    int32_t vocabulary_size;
    int32_t awaited_token; /* GRAMMAR_STARTS_AT_ONCE once the grammar binds */
    int32_t text_tokens;
    bool finished;

    /* Bit sets, each with room for XGrammar's end token. */
    size_t words;
    uint32_t *stops;
    uint32_t *not_text; /* stop tokens, hidden ones, and the end */
    uint32_t *next_text;
    bool knows_next_text;
};

static bool has_bit(const uint32_t *bits, int32_t token)
{
    return bits[token / 32] >> token % 32 & 1;
}

static void set_bits(uint32_t *bits, const int32_t *tokens, size_t count, int32_t limit)
{
    for (size_t i = 0; i < count; i++)
        if (tokens[i] >= 0 && tokens[i] < limit)
            bits[tokens[i] / 32] |= UINT32_C(1) << tokens[i] % 32;
}

Matcher *matcher_start(const Compiled *compiled, const GrammarSpec *spec, int32_t vocabulary_size)
{
    size_t words = vocabulary_size / 32 + 1;
    Matcher *matcher = NEW(Matcher);
    *matcher = (Matcher){
        .text = xmatcher_create(compiled->grammar),
        .vocabulary_size = vocabulary_size,
        .awaited_token = spec->start_after_token,
        .words = words,
        .stops = NEW_ARRAY(uint32_t, words),
        .not_text = NEW_ARRAY(uint32_t, words),
        .next_text = NEW_ARRAY(uint32_t, words),
    };
    set_bits(matcher->stops, spec->stop_tokens, spec->stop_token_count, vocabulary_size);
    set_bits(matcher->not_text, spec->stop_tokens, spec->stop_token_count, vocabulary_size);
    set_bits(matcher->not_text, compiled->hidden_tokens, compiled->hidden_token_count, vocabulary_size);
    set_bits(matcher->not_text, &vocabulary_size, 1, vocabulary_size + 1);
    return matcher;
}

void matcher_destroy(Matcher *matcher)
{
    if (!matcher)
        return;
    xmatcher_destroy(matcher->text);
    free(matcher->stops);
    free(matcher->not_text);
    free(matcher->next_text);
    free(matcher);
}

bool matcher_accept(Matcher *matcher, int32_t token)
{
    if (matcher->finished)
        return true;
    if (matcher->awaited_token != GRAMMAR_STARTS_AT_ONCE) {
        if (token == matcher->awaited_token)
            matcher->awaited_token = GRAMMAR_STARTS_AT_ONCE;
        return true;
    }
    if (token < 0 || token >= matcher->vocabulary_size)
        return false;
    if (has_bit(matcher->stops, token) && xmatcher_is_complete(matcher->text)) {
        matcher->finished = true;
        return true;
    }
    if (has_bit(matcher->not_text, token) || !xmatcher_accept(matcher->text, token))
        return false;
    matcher->text_tokens++;
    matcher->knows_next_text = false;
    return true;
}

static const uint32_t *next_text(Matcher *matcher)
{
    if (!matcher->knows_next_text) {
        xmatcher_fill_mask(matcher->text, matcher->next_text);
#pragma omp simd
        for (size_t i = 0; i < matcher->words; i++)
            matcher->next_text[i] &= ~matcher->not_text[i];
        matcher->knows_next_text = true;
    }
    return matcher->next_text;
}

bool matcher_is_finished(Matcher *matcher)
{
    if (matcher->finished || matcher->text_tokens == 0 || !xmatcher_is_complete(matcher->text))
        return matcher->finished;
    const uint32_t *allowed = next_text(matcher);
    for (size_t i = 0; i < matcher->words; i++)
        if (allowed[i])
            return false;
    matcher->finished = true;
    return true;
}

void matcher_fill_mask(Matcher *matcher, uint32_t *mask)
{
    size_t words = DIVIDE_UP(matcher->vocabulary_size, 32);
    if (matcher->awaited_token != GRAMMAR_STARTS_AT_ONCE || matcher_is_finished(matcher)) {
        memset(mask, 0xff, words * sizeof *mask);
        return;
    }
    const uint32_t *text = next_text(matcher), may_stop = xmatcher_is_complete(matcher->text) ? UINT32_MAX : 0;
#pragma omp simd
    for (size_t i = 0; i < words; i++)
        mask[i] = text[i] | (matcher->stops[i] & may_stop);
}

static void fill_masks_below(const GuessMasks *tree, int32_t parent, size_t words)
{
    Matcher *matcher = tree->matcher;
    for (int32_t node = parent + 1; node < tree->node_count; node++) {
        /* The mask is quicker to ask than XGrammar, which also logs each token without text that it is offered. */
        int32_t token = tree->nodes[node].token;
        if (tree->nodes[node].parent != parent || token < 0 || token >= matcher->vocabulary_size ||
            !has_bit(tree->masks + parent * words, token))
            continue;
        Matcher before = *matcher;
        if (matcher_accept(matcher, token) && !matcher_is_finished(matcher)) {
            matcher_fill_mask(matcher, tree->masks + node * words);
            fill_masks_below(tree, node, words);
        }
        if (matcher->text_tokens > before.text_tokens)
            xmatcher_take_back(matcher->text);
        *matcher = before;
        matcher->knows_next_text = false;
    }
}

void matcher_fill_guess_masks(const GuessMasks *tree)
{
    size_t words = DIVIDE_UP(tree->matcher->vocabulary_size, 32);
    memset(tree->masks + words, 0, (tree->node_count - 1) * words * sizeof *tree->masks);
    fill_masks_below(tree, 0, words);
}
