/* The input is a template. The messages to render follow a NUL, as JSON, and tools another; else a
 * few are supplied. */
#include "base/utf8.h"
#include "chat/format.h"

#include <assert.h>
#include <string.h>

static const char usual_messages[] =
    "[{\"role\": \"system\", \"content\": \" Grüß\\n\"}, {\"role\": \"user\", \"content\": "
    "[{\"type\": \"text\", \"text\": \"<🦩>\"}]}, {\"role\": \"assistant\", \"tool_calls\": "
    "[{\"function\": {\"name\": \"f\", \"arguments\": {\"a\": [1, 2.5, null, true]}}}]}, "
    "{\"role\": \"tool\", \"content\": \"\"}, {\"role\": \"assistant\", \"content\": \"So\"}]";

static const char usual_tools[] =
    "[{\"function\": {\"name\": \"f\", \"parameters\": {\"properties\": {\"a\": {\"anyOf\": "
    "[{\"$ref\": \"#\"}, {\"const\": 1}]}}}}}, {\"function\": {\"name\": \"g\"}}]";

static void render(const chat_format *format, const char *messages, const char *tools,
                   size_t choices) {
    ingle_conversation conversation = {.messages_json = messages,
                                       .tools_json = tools || !(choices & 1) ? tools : usual_tools,
                                       .thinking = choices & 2 ? INGLE_THINKING_OFF
                                                               : INGLE_THINKING_DEFAULT,
                                       .continue_final_message = choices & 4};
    chat_prompt prompt = {0};
    if (chat_render(format, &conversation, (chat_senses){0}, &prompt, NULL)) {
        assert(utf8_valid_size(prompt.text.data, prompt.text.size) == prompt.text.size);
        assert(prompt.origins.size == prompt.text.size);
        for (size_t at = 0; at < prompt.origins.size; at++)
            assert((uint8_t)prompt.origins.data[at] <= TEXT_USER);
    }
    chat_prompt_free(&prompt);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    buffer input = {0};
    buffer_add(&input, data, size);
    const char *source = buffer_string(&input);
    size_t source_size = strlen(source);
    const char *messages = source_size < size ? source + source_size + 1 : usual_messages;
    size_t used = source_size + 1 + strlen(messages);
    const char *tools = source_size < size && used < size ? source + used + 1 : NULL;
    chat_format format = {0};
    syntax_choose(NULL, NULL, source, &format.syntax, NULL);
    chat_template *template = &format.templates[CHAT_DEFAULT];
    template->tree = template_parse(source, source_size, NULL);
    if (template->tree && template_caps_learn(&format, template, source, NULL))
        render(&format, messages, tools, size);
    template_free(template->tree);
    buffer_free(&format.source);
    buffer_free(&input);
    return 0;
}
