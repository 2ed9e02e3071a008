/* A conversation to template variables, and the template's output to a prompt. */
#include "base/memory.h"
#include "chat/media.h"
#include "chat/typing.h"

#include <string.h>

static bool parse_field(const char *name, const char *text, json_object **json,
                        ingle_error *error) {
    *json = NULL;
    return !text || json_parse(text, strlen(text), JSON_STRICT, json, error) ||
           error_prefix(error, "%s", name);
}

/* ---- Tools and the caller's variables -------------------------------------------------------- */

static bool check_tools(json_object *tools, ingle_error *error) {
    if (tools && !json_object_is_type(tools, json_type_array))
        return error_set(error, INGLE_ERROR_ARGUMENT, "tools must be an array");
    for (size_t i = 0; i < json_length(tools); i++) {
        json_object *parameters = json_get(typing_function_at(tools, i), "parameters");
        if (!json_get_string(typing_function_at(tools, i), "name"))
            return error_set(error, INGLE_ERROR_ARGUMENT,
                             "tools[%zu].function.name must be a string", i);
        if (parameters && !json_object_is_type(parameters, json_type_object))
            return error_set(error, INGLE_ERROR_ARGUMENT,
                             "tools[%zu].function.parameters must be an object", i);
    }
    return true;
}

static bool add_variables(json_object *variables, json_object *extra, ingle_error *error) {
    static const char *const reserved[] = {"messages", "tools", "add_generation_prompt"};
    if (!extra)
        return true;
    if (!json_object_is_type(extra, json_type_object))
        return error_set(error, INGLE_ERROR_ARGUMENT, "template variables must be an object");
    for (size_t i = 0; i < COUNT_OF(reserved); i++)
        if (json_object_object_get_ex(extra, reserved[i], NULL))
            return error_set(error, INGLE_ERROR_ARGUMENT,
                             "template variables cannot set \"%s\", which has its own field",
                             reserved[i]);
    return message_set_all(variables, extra, error);
}

/* ---- Reasoning ------------------------------------------------------------------------------- */

/* Whether the template, or an earlier answer, wrote `tag` just before offset `end`. */
static bool tag_ends_at(const chat_prompt *prompt, size_t end, const char *tag) {
    size_t size = strlen(tag);
    return end >= size && memcmp(prompt->text.data + end - size, tag, size) == 0 &&
           !memchr(prompt->origins.data + end - size, TEXT_USER, size);
}

/* Whether the reasoning is open at the end of the prompt. Only whitespace and the assistant's own
 * words can follow its tag: anything else has ended the turn. */
static bool ends_in_reasoning(const chat_prompt *prompt, const reasoning_syntax *tags) {
    for (size_t end = prompt->text.size; end > 0 && !tag_ends_at(prompt, end, tags->close); end--) {
        if (tag_ends_at(prompt, end, tags->open))
            return true;
        char byte = prompt->text.data[end - 1];
        if (prompt->origins.data[end - 1] != TEXT_ASSISTANT && byte != '\n' && byte != ' ')
            break;
    }
    return false;
}

/* Ends the reasoning as models that open it with a line break end it when they have none. */
static bool close_reasoning(chat_prompt *prompt, const reasoning_syntax *tags, ingle_error *error) {
    bool has_lines = prompt->text.data[prompt->text.size - 1] == '\n';
    buffer_add_format(&prompt->text, has_lines ? "\n%s\n\n" : "%s", tags->close);
    while (!prompt->origins.failed && prompt->origins.size < prompt->text.size)
        buffer_add_byte(&prompt->origins, TEXT_TRUSTED);
    return (!prompt->text.failed && !prompt->origins.failed) || error_memory(error);
}

/* ---- Rendering ------------------------------------------------------------------------------- */

static bool choose_template(const chat_format *format, bool has_tools, const chat_template **chosen,
                            ingle_error *error) {
    const chat_template *for_tools = &format->templates[CHAT_TOOL_USE];
    bool use_tools = has_tools && (for_tools->tree || for_tools->fault.status);
    *chosen = use_tools ? for_tools : &format->templates[CHAT_DEFAULT];
    if ((*chosen)->fault.status)
        return error_set(error, (*chosen)->fault.status, "%s", (*chosen)->fault.message);
    return (*chosen)->tree || error_set(error, INGLE_ERROR_TEMPLATE,
                                        "the model's only chat template is for use with tools; "
                                        "choose another with --chat-template");
}

/* A refusal may be of the tools' schemas or of something in a text, and both have a remedy. */
static bool render(const chat_format *format, const chat_template *template,
                   const tool_writer *writer, json_object *variables, chat_prompt *prompt,
                   ingle_error *error) {
    const template_tree *tree = template->tree;
    ingle_error cause;
    bool ok = template_render(tree, variables, &prompt->text, &prompt->origins, &cause);
    for (int remedy = 0; !ok && cause.status != INGLE_ERROR_MEMORY && remedy < 2; remedy++) {
        bool changed = false;
        if (remedy ? !tools_disguise_texts(writer, json_get(variables, "messages"), &changed, error)
                   : !chat_parameters_mend(format, template, json_get(variables, "tools"), &changed,
                                           error))
            return false;
        /* The first refusal is the one to report: it quotes the texts as they were given. */
        ok = changed && template_render(tree, variables, &prompt->text, &prompt->origins, NULL);
    }
    return ok || error_set(error, cause.status, "chat template, %s", cause.message);
}

/* Ends the prompt where the last message's text does. As in transformers, a template that trims
 * the space after the mark is taken to trim the text's own whitespace too. */
static bool cut_at_mark(chat_prompt *prompt, ingle_error *error) {
    size_t end = prompt->text.size;
    while (end > 0 && !tag_ends_at(prompt, end, CHAT_CUT_MARK))
        end--;
    if (!end)
        return error_set(error, INGLE_ERROR_TEMPLATE,
                         "the chat template leaves out the message that is to be continued");
    bool trims = prompt->text.data[end] != ' ';
    end -= strlen(CHAT_CUT_MARK);
    while (trims && end > 0 && prompt->origins.data[end - 1] == TEXT_ASSISTANT &&
           strchr(" \t\r\n", prompt->text.data[end - 1]))
        end--;
    buffer_truncate(&prompt->text, end);
    buffer_truncate(&prompt->origins, end);
    prompt->continues = end > 0 && prompt->origins.data[end - 1] == TEXT_ASSISTANT;
    return true;
}

/* The generic prompt can teach only a syntax that has a spelling. */
static bool offer_tools(const chat_format *format, const chat_template *template,
                        const tool_writer *writer, json_object *tools, json_object *variables,
                        ingle_error *error) {
    if (!template->caps.hides_tools)
        return chat_parameters_fit(format, template, writer, tools, error) &&
               message_set(variables, "tools", json_object_get(tools), error);
    return format->syntax.calls->spelling.head ||
           error_set(error, INGLE_ERROR_TEMPLATE,
                     "the chat template leaves tools out, and ingle has no prompt for the tool "
                     "parser %s; choose hermes, or another template",
                     format->syntax.calls->name);
}

bool chat_render(const chat_format *format, const ingle_conversation *conversation,
                 chat_senses model, chat_prompt *prompt, ingle_error *error) {
    json_object *variables = chat_variables(format), *tools = NULL, *extra = NULL;
    const chat_template *template = NULL;
    tool_writer writer = tools_writer(format->syntax.calls);
    chat_media media = {&model, conversation};
    bool is_open = conversation->continue_final_message, rests = false;
    bool ok =
        (variables || error_memory(error)) &&
        ((parse_field("tools", conversation->tools_json, &tools, error) &&
          check_tools(tools, error)) ||
         error_blame(error, "tools")) &&
        choose_template(format, json_length(tools) > 0, &template, error) &&
        (!json_length(tools) || offer_tools(format, template, &writer, tools, variables, error)) &&
        parse_field("template variables", conversation->variables_json, &extra, error) &&
        add_variables(variables, extra, error) &&
        thinking_set(&template->thinking, conversation, variables, &rests, error) &&
        message_set(variables, "add_generation_prompt",
                    json_object_new_boolean(!conversation->no_generation_prompt && !is_open),
                    error) &&
        chat_messages_prepare(conversation, &format->preamble, json_length(tools) ? tools : NULL,
                              &template->caps, &writer, &media, variables, error) &&
        chat_media_show(&media, format, template, json_get(variables, "messages"), error) &&
        render(format, template, &writer, variables, prompt, error) &&
        tools_unseal(&writer, template->caps.call_start, prompt, error) &&
        (!is_open || cut_at_mark(prompt, error)) && chat_media_place(&media, prompt, error);
    const reasoning_syntax *tags = format->syntax.reasoning;
    bool in_reasoning = ok && tags && ends_in_reasoning(prompt, tags);
    if (in_reasoning && !prompt->continues && rests)
        ok = close_reasoning(prompt, tags, error);
    else
        prompt->in_reasoning = in_reasoning;
    chat_media_free(&media);
    json_object_put(variables);
    json_object_put(tools);
    json_object_put(extra);
    json_object_put(writer.asides);
    return ok;
}

void chat_prompt_free(chat_prompt *prompt) {
    buffer_free(&prompt->text);
    buffer_free(&prompt->origins);
    for (size_t i = 0; i < prompt->image_count; i++)
        media_release(prompt->images[i].item);
    free(prompt->images);
}
