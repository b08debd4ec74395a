#include "tokenizer_proc/template/jinja/jinja.h"

#include "tokenizer_proc/template/jinja/interpreter.h"
#include "tokenizer_proc/template/jinja/parser.h"

struct Jinja {
    Arena arena;
    Node *statements;
};

Jinja *jinja_compile(Text source, Error *error)
{
    Jinja *jinja = NEW(Jinja);
    Lexemes lexemes = {0};
    bool ok = lexemes_read(source, &jinja->arena, &lexemes, error) &&
              parse_template(lexemes.items, &jinja->arena, &jinja->statements, error);
    free(lexemes.items);
    if (ok)
        return jinja;
    jinja_destroy(jinja);
    return NULL;
}

void jinja_destroy(Jinja *jinja)
{
    if (!jinja)
        return;
    arena_release(&jinja->arena);
    free(jinja);
}

static bool run(Render *render, const Jinja *jinja, const Json *variables)
{
    if (setjmp(render->failure))
        return false;
    Scope *scope = scope_create(render, NULL);
    scope->variables = *value_from_json(render, variables).dict;
    statements_run(render, scope, jinja->statements);
    return true;
}

bool jinja_render(const Jinja *jinja, const Json *variables, TextBuffer *out, Error *error)
{
    CHECK(json_kind(variables) == JSON_OBJECT);
    size_t start = out->length;
    Render render = {.out = out, .line = 1, .error = error};
    bool ok = run(&render, jinja, variables);
    arena_release(&render.arena);
    if (!ok)
        text_buffer_truncate(out, start);
    return ok;
}
