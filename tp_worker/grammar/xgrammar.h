/* XGrammar behind C declarations. No exception crosses them. Each object keeps alive what it needs of the one that it
 * was made from, so they can be destroyed in any order. */
#pragma once

#include "tp_worker/grammar/grammar.h"

typedef struct XCompiler XCompiler;
typedef struct XGrammar XGrammar;
typedef struct XMatcher XMatcher;

/* An empty token is never allowed. The id `token_count` is added, and stands for the end of the text. */
XCompiler *xcompiler_create(const Text *tokens, int32_t token_count, int32_t thread_count, Error *error);
void xcompiler_destroy(XCompiler *compiler);

/* Several threads may compile at once. It recurses as deep as the source nests, and cannot be interrupted. */
XGrammar *xgrammar_compile(XCompiler *compiler, GrammarKind kind, Text source, bool compact_json, Error *error);
void xgrammar_destroy(XGrammar *grammar);
size_t xgrammar_bytes(const XGrammar *grammar);

/* A matcher that XGrammar fails on allows nothing from then on, which ends its request alone. */
XMatcher *xmatcher_create(const XGrammar *grammar);
void xmatcher_destroy(XMatcher *matcher);
bool xmatcher_accept(XMatcher *matcher, int32_t token);
/* Forgets the last token accepted. */
void xmatcher_take_back(XMatcher *matcher);
bool xmatcher_is_complete(const XMatcher *matcher);
/* The mask has a bit for the end too: token_count / 32 + 1 words. */
void xmatcher_fill_mask(XMatcher *matcher, uint32_t *mask);
