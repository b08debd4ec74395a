/* The part of a Matcher's interface that only grammar.c uses. */
#pragma once

#include "tp_worker/grammar/compiler.h"
#include "tp_worker/grammar/guess_masks.h"

/* Copies what it needs of both. The spec's source is not read. */
Matcher *matcher_start(const Compiled *compiled, const GrammarSpec *spec, int32_t vocabulary_size);

/* Different matchers may do this on different threads. */
void matcher_fill_mask(Matcher *matcher, uint32_t *mask);
void matcher_fill_guess_masks(const GuessMasks *tree);
