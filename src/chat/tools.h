/* Tools, calls and results written into messages, for templates that do not write them. */
#pragma once

#include "base/json.h"
#include "chat/prompt.h"

/* Markers in a message would be plain text. So ours go between two seals, which hold a random
 * number that no message can know, and come off after rendering. */
typedef struct tool_writer {
    const call_spelling *spelling;
    char seal[24];
} tool_writer;

/* `calls` may be NULL. */
tool_writer tools_writer(const call_syntax *calls);
/* Adds the markers that a writer may use, for tokenizer_find_markers. */
void tools_add_markers(const tool_writer *writer, buffer *source);

/* Each of these makes the message's content one string. */
bool tools_describe(const tool_writer *writer, const json_object *tools,
                    json_object *system_message, ingle_error *error);
bool tools_write_calls(const tool_writer *writer, json_object *message, ingle_error *error);
bool tools_write_result(const tool_writer *writer, json_object *message, ingle_error *error);

void tools_unseal(const tool_writer *writer, chat_prompt *prompt);
