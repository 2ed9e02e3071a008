/* The input is taken as each thing that the terminal's commands parse: a message with paths, a
 * saved chat, and a batch's input and output. */
#include "base/memory.h"
#include "base/utf8.h"
#include "cli/batch_output.h"
#include "cli/batch_request.h"
#include "cli/saved_chat.h"
#include "cli/typed_path.h"

#include <assert.h>
#include <string.h>

static void find_paths(const char *text) {
    typed_path path;
    size_t size = strlen(text);
    for (size_t at = 0; at < size; at++)
        assert(at + typed_path_find(text, at, typed_path_has_media_name, &path) <= size);
    assert(typed_path_read(text, &path) <= size);
    typed_path_read_all(text, &path);
}

static void read_chat(const char *text, size_t size) {
    transcript past = {0};
    buffer model = {0};
    if (saved_chat_parse(text, size, &past, &model, NULL))
        assert(transcript_count(&past) % 2 == 0);
    for (size_t i = 0; i < transcript_count(&past); i++)
        assert(transcript_text(json_object_array_get_idx(past.messages, i)));
    transcript_free(&past);
    buffer_free(&model);
}

static void read_request(const batch_line *line) {
    uint64_t dice = line->digest;
    batch_rules rules = {dice % 8 == 0,
                         dice & 8,
                         dice & 16,
                         dice & 32 ? "a" : NULL,
                         dice & 64 ? INGLE_THINKING_OFF : INGLE_THINKING_DEFAULT,
                         dice & 128 ? "{}" : NULL};
    batch_request request = {0};
    failure problem = {0};
    if (batch_request_read(&request, line, &rules, &problem))
        assert(request.protocol && json_object_is_type(request.body, json_type_object));
    else
        assert(problem.status >= 400 && problem.status < 500 && problem.error.message[0]);
    const buffer *id = &request.custom_id;
    assert(id->size && !strchr(id->data, '\n') && utf8_valid_size(id->data, id->size) == id->size);
    batch_request_free(&request);
}

static void read_batch(char *text, size_t size) {
    batch_input input = {"input", fmemopen(text, size, "rb")};
    if (!input.file)
        return;
    batch_line line = {0};
    batch_input_rewind(&input);
    while (batch_input_next(&input, &line)) {
        read_request(&line);
        batch_output_parse(line.text.data, line.text.size, &(batch_entry){0});
    }
    buffer_free(&line.text);
    batch_input_close(&input);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *text = mem_string_sized((const char *)data, size);
    find_paths(text);
    read_chat(text, size);
    read_batch(text, size);
    free(text);
    return 0;
}
