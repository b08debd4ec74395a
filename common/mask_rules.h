/* Which keys a query attends to. Host and device code share these rules.
 *
 * Causal and bidirectional attention are ranges, which the kernels work out themselves. Any other rule is a function
 * here and a line in MASK_RULES; OP_BLOCK_MASK turns it into bits, once a step for all layers. A sliding window narrows
 * any of them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDACC__
#define MASK_FUNCTION static inline __host__ __device__
#else
#define MASK_FUNCTION static inline
#endif

/* What a rule may know of a request. It follows from the tokens alone, and so does all that the prefix cache holds. */
typedef struct {
    const int32_t *pages;
    const int32_t *segments; /* by KV index */
    int32_t page_shift;
} MaskRequest;

MASK_FUNCTION int32_t mask_kv_index(const MaskRequest *request, int32_t position)
{
    int32_t shift = request->page_shift;
    return (request->pages[position >> shift] << shift) + (position & ((1 << shift) - 1));
}

/* How many marker tokens come before a position. So a marker is the last token of its segment. */
MASK_FUNCTION int32_t mask_segment(const MaskRequest *request, int32_t position)
{
    return request->segments[mask_kv_index(request, position)];
}

MASK_FUNCTION bool mask_document(const MaskRequest *request, int32_t query, int32_t key)
{
    return key <= query && mask_segment(request, key) == mask_segment(request, query);
}

MASK_FUNCTION bool mask_prefix_lm(const MaskRequest *request, int32_t query, int32_t key)
{
    return key <= query || mask_segment(request, key) == 0;
}

MASK_FUNCTION bool mask_spans(const MaskRequest *request, int32_t query, int32_t key)
{
    int32_t segment = mask_segment(request, query);
    return key <= query || (segment % 2 == 1 && mask_segment(request, key) == segment);
}

/* Its constant, its name in --attention-mask, its function, and whether it looks ahead. A rule that does is offered the
 * later keys of the prompt, and never those of the output. */
#define MASK_RULES(RULE)                                    \
    RULE(MASK_DOCUMENT, "document", mask_document, false)   \
    RULE(MASK_PREFIX_LM, "prefix-lm", mask_prefix_lm, true) \
    RULE(MASK_SPANS, "spans", mask_spans, true)

#define MASK_CONSTANT(constant, name, function, looks_ahead) constant,
typedef enum {
    MASK_CAUSAL,
    MASK_BIDIRECTIONAL, /* every token that the sequence has in this step */
    MASK_RULES(MASK_CONSTANT)
} MaskRule;

enum {
    MASK_WORD_TOKENS = 64,
};

MASK_FUNCTION bool mask_needs_bits(MaskRule rule)
{
    return rule > MASK_BIDIRECTIONAL;
}

#define MASK_OR_LOOKS_AHEAD(constant, name, function, looks_ahead) || (rule == (constant) && (looks_ahead))
MASK_FUNCTION bool mask_looks_ahead(MaskRule rule)
{
    return rule == MASK_BIDIRECTIONAL MASK_RULES(MASK_OR_LOOKS_AHEAD);
}

#define MASK_OR_SEES(constant, name, function, looks_ahead) || (rule == (constant) && function(request, query, key))
/* For a rule that needs bits. */
MASK_FUNCTION bool mask_sees(MaskRule rule, const MaskRequest *request, int32_t query, int32_t key)
{
    return false MASK_RULES(MASK_OR_SEES);
}
