/* Tools, calls and results written into messages, for templates that do not write them. */
#pragma once

#include "base/json.h"
#include "chat/prompt.h"

/* Markers in a message would be plain text. So ours go between two seals, which hold a random
 * number that no message can know, and come off after rendering. */
typedef struct tool_writer {
    const call_spelling *spelling;
    char seal[24];
    json_object *asides; /* NULL, or the texts that tools_move_text holds back; release it */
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

/* Holds the content back, so that tools_unseal puts it just before the message's first call. */
bool tools_move_text(tool_writer *writer, json_object *message, ingle_error *error);

/* Adds a seal that leaves nothing behind, but keeps the template from knowing the text around it.
 */
void tools_add_blank(const tool_writer *writer, buffer *text);
/* Adds one to what templates refuse in a turn: markers, and an answer that is empty. */
bool tools_disguise_texts(const tool_writer *writer, json_object *turns, bool *changed,
                          ingle_error *error);

/* `call_start` is the text with which the template begins a call. */
bool tools_unseal(const tool_writer *writer, const char *call_start, chat_prompt *prompt,
                  ingle_error *error);
