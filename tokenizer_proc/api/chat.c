#include "tokenizer_proc/api/chat.h"

#include "tokenizer_proc/api/fields.h"
#include "tokenizer_proc/api/prompt_media.h"
#include "tokenizer_proc/api/prompts.h"
#include "tokenizer_proc/limits.h"
#include "tokenizer_proc/parsers/tool_choice.h"

typedef struct {
    const Json *tools; /* NULL if the model is offered none */
    bool is_forced;
    Text only_name;
    bool is_parallel;
    bool has_grammar; /* from any field */
} ToolChoice;

bool chat_check_tools(const Json *tools, Error *error)
{
    if (json_count(tools) > TOOLS_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "tools has %zu entries; the limit is %d.", json_count(tools),
                         TOOLS_MAX);
    return tools_check(tools, error);
}

static bool read_tool_choice(const Json *turn, ToolChoice *choice, Error *error)
{
    const Json *tools = json_get(turn, "tools"), *field = json_get(turn, "tool_choice");
    *choice = (ToolChoice){.tools = json_count(tools) ? tools : NULL, .is_parallel = true};
    if (!chat_check_tools(tools, error) || !json_field_bool(turn, "parallel_tool_calls", &choice->is_parallel, error))
        return false;
    if (!field || text_is(json_text(field), "auto"))
        return true;
    if (text_is(json_text(field), "none")) {
        choice->tools = NULL;
        return true;
    }
    /* Chat nests the name. The Responses API does not. */
    const Json *function = json_get(field, "function");
    choice->only_name = json_text(json_get(function ? function : field, "name"));
    choice->is_forced = true;
    return choice->only_name.length || text_is(json_text(field), "required") ||
           error_set(error, ERROR_BAD_REQUEST,
                     "tool_choice must be \"auto\", \"none\", \"required\" or an object that names a function.");
}

static bool force_tool_call(Call *call, const ToolChoice *choice, Parameters *parameters, Error *error)
{
    TextBuffer schema = {0};
    bool ok = tool_choice_write_schema(choice->tools, choice->only_name, choice->is_parallel, &schema, error) &&
              parameters_set_grammar(call, parameters, "tool_choice", PB__GRAMMAR__KIND__JSON_SCHEMA,
                                     text_buffer_view(&schema), error);
    text_buffer_release(&schema);
    return ok;
}

static bool render(const Call *call, const Json *turn, const Json *body, const ToolChoice *choice, TextBuffer *prompt,
                   Error *error)
{
    const Json *kwargs = json_get(turn, "chat_template_kwargs");
    Conversation conversation = {.messages = json_get(turn, "messages"),
                                 .tools = choice->tools,
                                 .kwargs = kwargs ? kwargs : json_get(body, "chat_template_kwargs"),
                                 .add_generation_prompt = true,
                                 .takes_images = encoder_reads_images(&call->model->config.encoder)};
    bool ok = (!conversation.kwargs ||
               fields_require_kind(conversation.kwargs, "chat_template_kwargs", JSON_OBJECT, error)) &&
              json_field_text(turn, "reasoning_effort", &conversation.reasoning_effort, error) &&
              json_field_bool(turn, "add_generation_prompt", &conversation.add_generation_prompt, error) &&
              json_field_bool(turn, "continue_final_message", &conversation.continue_final_message, error) &&
              chat_template_render(call->model->chat_template, &conversation, prompt, error);
    if (ok && choice->has_grammar)
        reasoning_format_prepare_for_grammar(call->model->reasoning_format, prompt);
    return ok;
}

static bool make_prompt(Call *call, const Json *turn, const Json *body, const ToolChoice *choice, Prompt *prompt,
                        bool *starts_in_reasoning, Error *error)
{
    const ServedModel *model = call->model;
    const Json *ids = json_get(body, "input_ids");
    TokenList *tokens = &prompt->tokens;
    TextBuffer text = {0};
    bool ok = served_model_require_tokenizer(model, "Chat", error);
    if (ok && ids) {
        ok = fields_read_tokens(call, ids, "input_ids", SIZE_MAX, tokens, error);
        if (ok)
            tokenizer_decode(model->tokenizer, tokens->items, tokens->count, false, &text);
    } else if (ok) {
        ok = render(call, turn, body, choice, &text, error) &&
             prompts_tokenize(call, text_buffer_view(&text), false, tokens, error);
    }
    *starts_in_reasoning = ok && reasoning_format_starts_inside(model->reasoning_format, text_buffer_view(&text));
    text_buffer_release(&text);
    return ok && prompt_media_read_messages(call, json_get(turn, "messages"), prompt, error);
}

bool chat_tokenize(Call *call, const Json *turn, const Json *body, TokenList *tokens, Error *error)
{
    ToolChoice choice;
    bool starts_in_reasoning;
    Prompt prompt = prompt_default();
    bool ok = read_tool_choice(turn, &choice, error) &&
              make_prompt(call, turn, body, &choice, &prompt, &starts_in_reasoning, error);
    *tokens = prompt.tokens;
    return ok;
}

/* Lets the model finish its reasoning before the grammar binds. Where no single token ends the reasoning, the grammar
 * binds at once and there is none; the result says whether there can be. */
static bool defer_grammar(const ServedModel *model, Pb__Grammar *grammar)
{
    int32_t token = tokenizer_token_id(model->tokenizer, reasoning_format_answer_mark(model->reasoning_format));
    grammar->has_start_after_token = token != TOKEN_NONE && token < model->config.vocabulary_size;
    grammar->start_after_token = token;
    return grammar->has_start_after_token;
}

static void start_replies(Call *call, Chat *chat, ReplyParserSetup setup, size_t count)
{
    call->request.reasoning_format = setup.reasoning_format;
    call->request.tool_format = setup.tool_format;
    chat->replies = ARENA_ARRAY(&call->arena, ChatReply, count);
    chat->reply_count = count;
    for (size_t i = 0; i < count; i++)
        chat_reply_start(&chat->replies[i], setup, &call->arena);
}

bool chat_read(Call *call, Chat *chat, const Json *turn, const Json *body, const ParameterStyle *style, Error *error)
{
    const ServedModel *model = call->model;
    if (!prompts_add(call, 1, "messages", error))
        return false;
    Prompt *prompt = &call->request.prompts[0];
    Parameters *parameters = &prompt->parameters;
    ToolChoice choice;
    bool separates_reasoning = true, starts_in_reasoning;
    if (!parameters_read(call, body, style, parameters, error) || !fields_read_routing(call, body, error) ||
        !json_field_bool(body, "separate_reasoning", &separates_reasoning, error) ||
        !parameters_read_response_format(call, json_get(turn, "response_format"), parameters, error) ||
        !read_tool_choice(turn, &choice, error) ||
        (choice.is_forced && !force_tool_call(call, &choice, parameters, error)))
        return false;
    choice.has_grammar = parameters->sampling.grammar != NULL;
    if (!make_prompt(call, turn, body, &choice, prompt, &starts_in_reasoning, error))
        return false;

    if (starts_in_reasoning && parameters->sampling.grammar)
        starts_in_reasoning = defer_grammar(model, parameters->sampling.grammar);
    /* A forced call can be read only once the reasoning before it has been taken off. */
    separates_reasoning |= choice.is_forced;
    start_replies(call, chat,
                  (ReplyParserSetup){.reasoning_format = separates_reasoning ? model->reasoning_format : NULL,
                                     .starts_in_reasoning = separates_reasoning && starts_in_reasoning,
                                     .tool_format = choice.tools ? model->tool_format : NULL,
                                     .tools = choice.tools,
                                     .tools_forced = choice.is_forced},
                  parameters->choice_count);
    return true;
}

bool chat_read_single(Call *call, Chat *chat, const Json *turn, const Json *body, const ParameterStyle *style,
                      Error *error)
{
    return chat_read(call, chat, turn, body, style, error) &&
           (chat->reply_count == 1 || error_set(error, ERROR_BAD_REQUEST, "n must be 1 on this route."));
}

void chat_release(Chat *chat)
{
    for (size_t i = 0; i < chat->reply_count; i++)
        chat_reply_release(&chat->replies[i]);
}

ChatReply *chat_reply_of(Chat *chat, const Choice *choice)
{
    ChatReply *reply = &chat->replies[choice->index];
    chat_reply_update(reply, choice);
    return reply;
}

Usage chat_usage(const Call *call, const Chat *chat)
{
    Usage usage = usage_of_call(call);
    for (size_t i = 0; i < chat->reply_count; i++)
        usage.reasoning_tokens += chat->replies[i].reasoning_tokens;
    return usage;
}
