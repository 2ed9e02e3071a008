/* The input is a GGUF file, whose vocabulary, template and settings are loaded and used. What
 * follows its last NUL also serves as a text, and as a template of Ollama's. */
#include "api/checks.h"
#include "api/metadata.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "chat/prompt.h"
#include "folder.h"
#include "round_trip.h"

#include <string.h>

int LLVMFuzzerInitialize(int *count, char ***words) {
    (void)count, (void)words;
    make_folder();
    return 0;
}

static void converse(const gguf_file *file, const json_object *modelfile,
                     const tokenizer *vocabulary, const char *text) {
    ingle_message message = {"user", text};
    ingle_conversation conversation = {.messages = &message, .message_count = 1};
    chat_format *format;
    chat_prompt prompt = {0};
    if (chat_format_load_gguf(file, modelfile, true, &(ingle_model_options){0}, &format, NULL) &&
        format && chat_format_set_preamble(format, modelfile, NULL) &&
        chat_render(format, &conversation, (chat_senses){0}, &prompt, NULL))
        round_trip(vocabulary, buffer_string(&prompt.text), prompt.text.size, prompt.origins.data,
                   true, false);
    chat_prompt_free(&prompt);
    chat_format_free(format);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    write_file("model.gguf", data, size);
    gguf_file file;
    if (!gguf_open(path_of("model.gguf"), &file, NULL))
        return 0;
    size_t start = size;
    while (start && data[start - 1])
        start--;
    char *text = mem_string_sized((const char *)data + start, size - start);
    json_object *modelfile = json_object_new_object();
    json_put_string(modelfile, "template", text);
    json_put_string(modelfile, "system", text);

    request_rules rules = {0};
    ingle_error error = {0};
    if (metadata_read_generation(&file, modelfile, &rules, &(bool){false}, NULL))
        assert(check_request_options(&rules.defaults, 1, NULL));
    metadata_read_pooling(&file, &rules, NULL);
    metadata_read_end_ids(&file, &rules.end_tokens, NULL);
    if ((rules.vocabulary = tokenizer_from_gguf(&file, &error))) {
        metadata_complete_ends(&rules, NULL);
        round_trip(rules.vocabulary, text, strlen(text), NULL, true, false);
        converse(&file, modelfile, rules.vocabulary, text);
    }
    assert(rules.vocabulary || error.message[0]);
    request_rules_free(&rules);
    json_object_put(modelfile);
    free(text);
    gguf_close(&file);
    return 0;
}
