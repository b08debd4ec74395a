#include "tokenizer_proc/template/chat_template.h"

#include "common/memory.h"
#include "tokenizer_proc/template/jinja/characters.h"
#include "tokenizer_proc/template/messages.h"
#include "tokenizer_proc/template/template_files.h"

/* Marks where the last message ends in the prompt. The space shows whether the template trims that message. */
#define CONTINUATION_MARK "SLUICE_CONTINUES_FROM_HERE"
#define CONTINUATION_ENDING CONTINUATION_MARK " "

typedef struct {
    TextBuffer source;
    Jinja *jinja; /* or NULL, and then `problem` says why */
    Error problem;
    MessageStyle style;
} Variant;

struct ChatTemplate {
    Variant usual;
    Variant for_tools; /* has no source unless the model has a template named "tool_use" */
    Json *special_tokens;
    Json *default_kwargs;
};

static bool compile(Variant *variant)
{
    Text source = text_buffer_view(&variant->source);
    variant->jinja = jinja_compile(source, &variant->problem);
    if (!variant->jinja)
        return error_prefix(&variant->problem, "The chat template is not valid");
    variant->style = message_style_probe(variant->jinja, source);
    return true;
}

static bool load_chosen(Variant *variant, const ChatTemplateSource *source, const TemplateFiles *files, Error *error)
{
    const char *name = source->name ? source->name : "default";
    bool ok = source->file ? template_file_read(source->file, name, &variant->source, &variant->problem)
                           : template_files_read(files, name, &variant->source, &variant->problem);
    if (ok && compile(variant))
        return true;
    *error = variant->problem;
    return error_prefix(error, "%s", source->file ? "--chat-template" : "--hf-chat-template-name");
}

static void load_optional(Variant *variant, const char *name, const TemplateFiles *files)
{
    if (template_files_read(files, name, &variant->source, &variant->problem))
        compile(variant);
    else if (variant->problem.kind == ERROR_NOT_FOUND)
        error_write(&variant->problem, ERROR_NOT_FOUND,
                    "The model has no chat template, in chat_template.jinja or in tokenizer_config.json. Start the "
                    "server with --chat-template FILE, or use /v1/completions.");
}

static bool load(ChatTemplate *chat_template, const ChatTemplateSource *source, const TemplateFiles *files,
                 Error *error)
{
    chat_template->special_tokens = template_files_special_tokens(files);
    if (source->default_kwargs && !json_parse(text_of(source->default_kwargs), &chat_template->default_kwargs, error))
        return error_prefix(error, "--default-chat-template-kwargs");
    if (source->file || source->name)
        return load_chosen(&chat_template->usual, source, files, error);
    load_optional(&chat_template->usual, "default", files);
    load_optional(&chat_template->for_tools, "tool_use", files);
    return true;
}

ChatTemplate *chat_template_load(const ChatTemplateSource *source, Error *error)
{
    ChatTemplate *chat_template = NEW(ChatTemplate);
    TemplateFiles files;
    bool ok = template_files_open(&files, source->folder, error) && load(chat_template, source, &files, error);
    template_files_close(&files);
    if (ok)
        return chat_template;
    chat_template_destroy(chat_template);
    return NULL;
}

static void release_variant(Variant *variant)
{
    text_buffer_release(&variant->source);
    jinja_destroy(variant->jinja);
}

void chat_template_destroy(ChatTemplate *chat_template)
{
    if (!chat_template)
        return;
    release_variant(&chat_template->usual);
    release_variant(&chat_template->for_tools);
    json_release(chat_template->special_tokens);
    json_release(chat_template->default_kwargs);
    free(chat_template);
}

static const Variant *choose_variant(const ChatTemplate *chat_template, bool has_tools)
{
    return has_tools && chat_template->for_tools.source.length ? &chat_template->for_tools : &chat_template->usual;
}

static bool check_variant(const Variant *variant, Error *error)
{
    return variant->jinja || error_set(error, ERROR_BAD_REQUEST, "%s", variant->problem.message);
}

bool chat_template_check(const ChatTemplate *chat_template, Error *error)
{
    return check_variant(&chat_template->usual, error);
}

Text chat_template_text(const ChatTemplate *chat_template)
{
    return text_buffer_view(&choose_variant(chat_template, true)->source);
}

static void write_members(JsonWriter *writer, const Json *object)
{
    for (JsonMember member = {0}; json_next_member(object, &member);)
        json_write_value(writer, member.key, member.value);
}

/* Of two members with one name, the later counts. */
static bool write_variables(JsonWriter *writer, const ChatTemplate *chat_template, const Variant *variant,
                            const Conversation *conversation, Error *error)
{
    if (conversation->kwargs && json_kind(conversation->kwargs) != JSON_OBJECT)
        return error_set(error, ERROR_BAD_REQUEST, "chat_template_kwargs must be an object, not %s.",
                         json_kind_name(conversation->kwargs));
    json_begin_object(writer, NULL);
    json_write_null(writer, "documents");
    write_members(writer, chat_template->special_tokens);
    write_members(writer, chat_template->default_kwargs);
    if (conversation->reasoning_effort.length) {
        bool thinks = !text_is(conversation->reasoning_effort, "none");
        json_write_text(writer, "reasoning_effort", conversation->reasoning_effort);
        json_write_bool(writer, "thinking", thinks);
        json_write_bool(writer, "enable_thinking", thinks);
    }
    write_members(writer, conversation->kwargs);
    json_write_value(writer, "tools", json_count(conversation->tools) ? conversation->tools : NULL);
    bool continues = conversation->continue_final_message;
    json_write_bool(writer, "add_generation_prompt", conversation->add_generation_prompt && !continues);
    MessageStyle style = variant->style;
    style.takes_images = conversation->takes_images;
    bool ok =
        messages_write(writer, conversation->messages, &style, continues ? TEXT(CONTINUATION_ENDING) : TEXT(""), error);
    json_end_object(writer);
    return ok;
}

static bool cut_at_continuation(TextBuffer *prompt, size_t start, Error *error)
{
    Text rendered = text_slice(text_buffer_view(prompt), start, prompt->length);
    size_t last = TEXT_NOT_FOUND;
    for (size_t at = 0; (at = text_find(rendered, TEXT(CONTINUATION_MARK), at)) != TEXT_NOT_FOUND; at++)
        last = at;
    if (last == TEXT_NOT_FOUND) {
        text_buffer_truncate(prompt, start);
        return error_set(error, ERROR_BAD_REQUEST,
                         "continue_final_message is set, but the chat template leaves out the final message's text.");
    }
    Text kept = text_slice(rendered, 0, last);
    if (!text_starts_with(text_slice(rendered, last, rendered.length), TEXT(CONTINUATION_ENDING)))
        kept = characters_strip(kept, NULL, SIDE_RIGHT);
    text_buffer_truncate(prompt, start + kept.length);
    return true;
}

bool chat_template_render(const ChatTemplate *chat_template, const Conversation *conversation, TextBuffer *prompt,
                          Error *error)
{
    const Variant *variant = choose_variant(chat_template, json_count(conversation->tools) > 0);
    size_t start = prompt->length;
    TextBuffer text = {0};
    Json *variables = NULL;
    bool ok = check_variant(variant, error) &&
              write_variables(&(JsonWriter){.out = &text}, chat_template, variant, conversation, error) &&
              json_parse(text_buffer_view(&text), &variables, error);
    text_buffer_release(&text);
    ok = ok && (jinja_render(variant->jinja, variables, prompt, error) ||
                error_prefix(error, "The chat template refused the request"));
    json_release(variables);
    return ok && (!conversation->continue_final_message || cut_at_continuation(prompt, start, error));
}
