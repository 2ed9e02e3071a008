#include "chat/tools.h"

#include "base/memory.h"
#include "base/system.h"
#include "chat/message.h"
#include "chat/typing.h"
#include "template/template.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define RESULT_OPEN "<tool_response>\n"
#define RESULT_CLOSE "\n</tool_response>"

enum { SEAL_OPEN = 'A', SEAL_CLOSE = 'Z', SEAL_BLANK = 'B', SEAL_ASIDE = 'T' };
enum { MAX_HEAD_BYTES = 512 }; /* from the start of a call to its name */

tool_writer tools_writer(const call_syntax *calls) {
    tool_writer writer = {calls && calls->spelling.head ? &calls->spelling
                                                        : syntax_plain_spelling()};
    snprintf(writer.seal, sizeof writer.seal, "SEAL%016" PRIX64, system_random());
    return writer;
}

void tools_add_markers(const tool_writer *writer, buffer *source) {
    const call_spelling *own = writer->spelling;
    buffer_add_format(source, "%s%s%s%s%s" RESULT_OPEN RESULT_CLOSE, own->start, own->head,
                      own->middle, own->tail, own->end);
}

static void add_sealed(const tool_writer *writer, buffer *text, const char *ours) {
    if (*ours)
        buffer_add_format(text, "%s%c%s%s%c", writer->seal, SEAL_OPEN, ours, writer->seal,
                          SEAL_CLOSE);
}

bool tools_describe(const tool_writer *writer, const json_object *tools,
                    json_object *system_message, ingle_error *error) {
    const call_spelling *own = writer->spelling;
    buffer text = {0};
    message_add_content(&text, system_message);
    buffer_add_string(&text, text.size ? "\n\n" : "");
    buffer_add_string(&text, "You can call these tools. Each line gives one, with a JSON Schema "
                             "for its arguments.\n\n");
    for (size_t i = 0; i < json_length(tools); i++) {
        message_add_value(&text, typing_function_at(tools, i));
        buffer_add_byte(&text, '\n');
    }
    buffer_add_string(&text, "\nTo call a tool, write exactly this, with its name and its "
                             "arguments as a JSON object:\n\n");
    const char *const example[] = {
        own->start, own->head, "NAME", own->middle, "{\"KEY\": \"VALUE\"}", own->tail, own->end};
    for (size_t i = 0; i < COUNT_OF(example); i++)
        add_sealed(writer, &text, example[i]);
    buffer_add_string(&text, "\n\nThen end your turn, and the result will be sent to you. If you "
                             "need no tool, just answer.");
    return message_set_buffer(system_message, "content", &text, error);
}

bool tools_write_calls(const tool_writer *writer, json_object *message, ingle_error *error) {
    const call_spelling *own = writer->spelling;
    json_object *calls = json_get(message, "tool_calls");
    buffer text = {0};
    message_add_content(&text, message);
    buffer_add_string(&text, text.size ? "\n" : "");
    for (size_t i = 0; i < json_length(calls); i++) {
        json_object *function = json_get(json_object_array_get_idx(calls, i), "function");
        add_sealed(writer, &text, i ? own->gap : own->start);
        add_sealed(writer, &text, own->head);
        message_add_value(&text, json_get(function, "name"));
        add_sealed(writer, &text, own->middle);
        message_add_value(&text, json_get(function, "arguments"));
        add_sealed(writer, &text, own->tail);
    }
    add_sealed(writer, &text, own->end);
    json_object_object_del(message, "tool_calls");
    bool ok = message_set_buffer(message, "content", &text, error);
    template_mark(json_get(message, "content"), TEXT_USER); /* as the calls themselves would be */
    return ok;
}

bool tools_write_result(const tool_writer *writer, json_object *message, ingle_error *error) {
    buffer text = {0};
    add_sealed(writer, &text, RESULT_OPEN);
    message_add_content(&text, message);
    add_sealed(writer, &text, RESULT_CLOSE);
    return message_set_buffer(message, "content", &text, error);
}

bool tools_move_text(tool_writer *writer, json_object *message, ingle_error *error) {
    json_object *call = json_object_array_get_idx(json_get(message, "tool_calls"), 0);
    json_object *function = json_get(call, "function");
    if (!writer->asides)
        writer->asides = json_object_new_array();
    buffer name = {0};
    buffer_add_format(&name, "%s%c%zu%c", writer->seal, SEAL_ASIDE, json_length(writer->asides),
                      SEAL_ASIDE);
    message_add_value(&name, json_get(function, "name"));
    bool ok = message_set_buffer(function, "name", &name, error) &&
              message_flatten(message, "", error) &&
              message_append(writer->asides, json_object_get(json_get(message, "content")), error);
    json_object_object_del(message, "content");
    return ok;
}

void tools_add_blank(const tool_writer *writer, buffer *text) {
    buffer_add_format(text, "%s%c", writer->seal, SEAL_BLANK);
}

static bool disguise(const tool_writer *writer, json_object *json, bool fills, bool *changed) {
    static const char *const keys[] = {"content", "text", "thinking", "reasoning_content"};
    bool ok = true;
    for (size_t i = 0; ok && i < json_length(json); i++)
        ok = disguise(writer, json_object_array_get_idx(json, i), fills, changed);
    fills |= message_is_answer(json);
    for (size_t i = 0; ok && json_object_is_type(json, json_type_object) && i < COUNT_OF(keys); i++)
        ok = disguise(writer, json_get(json, keys[i]), fills && i == 0, changed);
    if (!json_object_is_type(json, json_type_string))
        return ok;
    const char *old = json_object_get_string(json);
    size_t size = (size_t)json_object_get_string_len(json), start = strspn(old, " \t\r\n");
    buffer text = {0};
    if (fills && !size)
        tools_add_blank(writer, &text);
    for (size_t at = 0; at < size && text.size <= TEMPLATE_MAX_TEXT_BYTES; at++) {
        buffer_add_byte(&text, old[at]);
        if (old[at] == '<' && (old[at + 1] == '|' || at == start))
            tools_add_blank(writer, &text);
    }
    *changed |= text.size > size;
    ok = !text.failed &&
         (text.size <= size || json_object_set_string_len(json, text.data, (int)text.size));
    buffer_free(&text);
    return ok;
}

bool tools_disguise_texts(const tool_writer *writer, json_object *turns, bool *changed,
                          ingle_error *error) {
    return disguise(writer, turns, false, changed) || error_memory(error);
}

static void insert(buffer *text, size_t at, const char *bytes, int filler, size_t size) {
    size_t rest = text->size - at;
    if (!size || !buffer_extend(text, size))
        return;
    memmove(text->data + at + size, text->data + at, rest);
    if (bytes)
        memcpy(text->data + at, bytes, size);
    else
        memset(text->data + at, filler, size);
}

static void insert_own(chat_prompt *prompt, size_t at, const char *text) {
    insert(&prompt->text, at, text, 0, strlen(text));
    insert(&prompt->origins, at, NULL, TEXT_TRUSTED, strlen(text));
}

/* The prompt so far ends at a call's name. A template may print that again, with the result. */
static void place_aside(const tool_writer *writer, size_t number, const char *call_start,
                        chat_prompt *prompt) {
    json_object *aside = number < json_length(writer->asides)
                             ? json_object_array_get_idx(writer->asides, number)
                             : NULL;
    size_t size = (size_t)json_object_get_string_len(aside), end = prompt->text.size;
    for (size_t back = 1; size && back <= MIN(end, MAX_HEAD_BYTES); back++) {
        size_t at = end - back;
        if (!string_starts_with(prompt->text.data + at, call_start))
            continue;
        bool is_harmony = string_starts_with(call_start, " to=");
        bool abuts =
            *call_start == '[' || string_starts_with(call_start, "<|"); /* a control token */
        insert_own(prompt, at, is_harmony ? "<|end|><|start|>assistant" : abuts ? "" : "\n");
        insert(&prompt->text, at, json_object_get_string(aside), 0, size);
        insert(&prompt->origins, at, NULL, TEXT_ASSISTANT, size);
        insert_own(prompt, at, is_harmony ? "<|channel|>commentary<|message|>" : "");
        json_object_array_put_idx(writer->asides, number, NULL);
        return;
    }
}

/* Only text between a pair is trusted, in case the template has cut one of them off. */
bool tools_unseal(const tool_writer *writer, const char *call_start, chat_prompt *prompt,
                  ingle_error *error) {
    chat_prompt clean = {0};
    const char *text = buffer_string(&prompt->text);
    size_t seal_size = strlen(writer->seal), size = prompt->text.size, from = 0, opened = SIZE_MAX;
    for (size_t at = 0; at < size && !clean.text.failed && !clean.origins.failed; at++) {
        if (text[at] != *writer->seal || strncmp(text + at, writer->seal, seal_size) != 0)
            continue;
        buffer_add(&clean.text, text + from, at - from);
        buffer_add(&clean.origins, prompt->origins.data + from, at - from);
        if (clean.text.failed || clean.origins.failed)
            break;
        at += seal_size;
        if (text[at] == SEAL_CLOSE && opened < clean.origins.size)
            memset(clean.origins.data + opened, TEXT_TRUSTED, clean.origins.size - opened);
        opened = text[at] == SEAL_OPEN    ? clean.origins.size
                 : text[at] == SEAL_BLANK ? opened
                                          : SIZE_MAX;
        if (text[at] == SEAL_ASIDE) {
            place_aside(writer, strtoul(text + at + 1, NULL, 10), call_start, &clean);
            at += 1 + strspn(text + at + 1, "0123456789");
        }
        from = at < size && (uint8_t)text[at] < 0x80 ? at + 1 : at;
    }
    if (from) {
        buffer_add(&clean.text, text + from, size - from);
        buffer_add(&clean.origins, prompt->origins.data + from, size - from);
        chat_prompt sealed = *prompt;
        *prompt = clean;
        clean = sealed;
    }
    bool ok = !clean.text.failed && !clean.origins.failed && !prompt->text.failed &&
              !prompt->origins.failed;
    chat_prompt_free(&clean);
    return ok || error_memory(error);
}
