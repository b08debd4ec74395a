#include "tokenizer_proc/text/added_tokens.h"

#include "common/memory.h"
#include "tokenizer_proc/text/characters.h"

/* A trie. Node 0 is unused, so that 0 can mean no node. */
typedef struct {
    const AddedToken *token;
    uint32_t first_child;
    uint32_t next_sibling;
    char byte;
} Node;

struct AddedTokens {
    uint32_t roots[256]; /* by first byte, which rules out nearly every position of a text at once */
    ARRAY(Node) nodes;
};

AddedTokens *added_tokens_create(void)
{
    AddedTokens *tokens = NEW(AddedTokens);
    array_push(&tokens->nodes, (Node){0});
    return tokens;
}

void added_tokens_destroy(AddedTokens *tokens)
{
    if (!tokens)
        return;
    free(tokens->nodes.items);
    free(tokens);
}

static uint32_t child_of(const AddedTokens *tokens, uint32_t parent, char byte)
{
    uint32_t child = tokens->nodes.items[parent].first_child;
    while (child && tokens->nodes.items[child].byte != byte)
        child = tokens->nodes.items[child].next_sibling;
    return child;
}

static uint32_t add_node(AddedTokens *tokens, char byte, uint32_t next_sibling)
{
    array_push(&tokens->nodes, (Node){.byte = byte, .next_sibling = next_sibling});
    return (uint32_t)tokens->nodes.count - 1;
}

void added_tokens_insert(AddedTokens *tokens, Text text, const AddedToken *token)
{
    if (!text.length)
        return;
    uint32_t *root = &tokens->roots[(uint8_t)text.bytes[0]];
    if (!*root)
        *root = add_node(tokens, text.bytes[0], 0);
    uint32_t node = *root;
    for (size_t i = 1; i < text.length; i++) {
        uint32_t child = child_of(tokens, node, text.bytes[i]);
        if (!child) {
            child = add_node(tokens, text.bytes[i], tokens->nodes.items[node].first_child);
            tokens->nodes.items[node].first_child = child;
        }
        node = child;
    }
    tokens->nodes.items[node].token = token;
}

static const AddedToken *longest_at(const AddedTokens *tokens, Text text, size_t start, size_t *end)
{
    const AddedToken *longest = NULL;
    size_t at = start + 1;
    for (uint32_t node = tokens->roots[(uint8_t)text.bytes[start]]; node; at++) {
        if (tokens->nodes.items[node].token) {
            longest = tokens->nodes.items[node].token;
            *end = at;
        }
        node = at < text.length ? child_of(tokens, node, text.bytes[at]) : 0;
    }
    return longest;
}

int32_t added_tokens_find(const AddedTokens *tokens, Text text, size_t from, Span *span)
{
    bool is_empty = tokens->nodes.count == 1;
    for (size_t start = is_empty ? text.length : from, end; start < text.length; start = end) {
        end = start + 1;
        const AddedToken *token = longest_at(tokens, text, start, &end);
        if (!token || (token->is_whole_word && (is_word_before(text, start) || is_word_at(text, end))))
            continue;
        if (token->strips_left)
            start = from + white_space_start(text_slice(text, from, start), start - from);
        *span = (Span){start, token->strips_right ? white_space_end(text, end) : end};
        return token->id;
    }
    *span = (Span){text.length, text.length};
    return TOKEN_NONE;
}
