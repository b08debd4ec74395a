#include "tokenizer_proc/template/jinja/builtins.h"

static const Builtin *find(const Builtin *table, Text name)
{
    for (const Builtin *builtin = table; name.length && builtin->name; builtin++)
        if (builtin->name[0] == name.bytes[0] && text_is(name, builtin->name))
            return builtin;
    return NULL;
}

const Builtin *builtin_find_filter(Text name)
{
    const Builtin *filter = find(jinja_scalar_filters, name);
    filter = filter ? filter : find(jinja_string_filters, name);
    return filter ? filter : find(jinja_sequence_filters, name);
}

const Builtin *builtin_find_test(Text name)
{
    return find(jinja_tests, name);
}

const Builtin *builtin_find_global(Text name)
{
    return find(jinja_globals, name);
}

const Builtin *builtin_find_method(ValueType type, Text name)
{
    switch (type) {
    case VALUE_STRING:
        return find(jinja_string_methods, name);
    case VALUE_LIST:
        return find(jinja_list_methods, name);
    case VALUE_DICT:
        return find(jinja_dict_methods, name);
    case VALUE_LOOP:
        return find(jinja_loop_methods, name);
    default:
        return NULL;
    }
}

const Value *arguments_find(Render *render, const Arguments *arguments, size_t index, Text name)
{
    return index < arguments->positional.count ? &arguments->positional.items[index]
                                               : dict_find(render, &arguments->named, value_string(name));
}

static void bind_arguments(Render *render, const Builtin *builtin, const Arguments *arguments, Call *call)
{
    size_t taken = 0;
    for (size_t i = 0; i < PARAMETERS_MAX && builtin->parameters[i]; i++) {
        const Value *given = arguments_find(render, arguments, i, text_of(builtin->parameters[i]));
        if (given) {
            call->arguments[i] = *given;
            taken++;
        } else if (i < builtin->required_count) {
            render_fail(render, "%s() needs its argument '%s'.", builtin->name, builtin->parameters[i]);
        }
    }
    if (taken < arguments->positional.count + arguments->named.count)
        render_fail(render, "%s() was given an argument that it does not take.", builtin->name);
}

Value builtin_call(Render *render, const Builtin *builtin, Value self, const Arguments *arguments)
{
    Call call = {.self = self, .all = arguments, .variant = builtin->variant};
    if (!builtin->parameters[0] || builtin->parameters[0][0] != '*')
        bind_arguments(render, builtin, arguments, &call);
    else if (arguments->positional.count < builtin->required_count)
        render_fail(render, "%s() needs more arguments.", builtin->name);
    render_descend(render);
    Value result = builtin->run(render, &call);
    render_ascend(render);
    return result;
}

Value value_function(Render *render, const Builtin *builtin, Value self)
{
    Function *function = render_allocate(render, 1, sizeof *function);
    *function = (Function){builtin, self};
    return (Value){.type = VALUE_FUNCTION, .function = function};
}
