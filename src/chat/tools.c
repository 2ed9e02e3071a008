#include "chat/tools.h"

#include "base/memory.h"
#include "base/system.h"
#include "chat/message.h"
#include "chat/typing.h"
#include "template/template.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define RESULT_OPEN "<tool_response>\n"
#define RESULT_CLOSE "\n</tool_response>"

enum { SEAL_OPEN = 'A', SEAL_CLOSE = 'Z' };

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

/* Only text between a pair is trusted, in case the template has cut one of them off. */
void tools_unseal(const tool_writer *writer, chat_prompt *prompt) {
    char *text = prompt->text.data, *origins = prompt->origins.data;
    size_t seal_size = strlen(writer->seal), kept = 0, opened = SIZE_MAX;
    for (size_t at = 0; at < prompt->text.size; at++) {
        if (text[at] != *writer->seal || strncmp(text + at, writer->seal, seal_size) != 0) {
            text[kept] = text[at];
            origins[kept++] = origins[at];
            continue;
        }
        at += seal_size;
        if (text[at] == SEAL_CLOSE && opened != SIZE_MAX)
            memset(origins + opened, TEXT_TRUSTED, kept - opened);
        opened = text[at] == SEAL_OPEN ? kept : SIZE_MAX;
    }
    buffer_truncate(&prompt->text, kept);
    buffer_truncate(&prompt->origins, kept);
}
