/* The input is tokenizer_config.json, special_tokens_map.json and added_tokens.json, with form
 * feeds between them. They lie beside a small tokenizer.json, and the input is also the text to
 * encode. */
#include "tokenizer/tokenizer.h"

#include "base/memory.h"
#include "base/utf8.h"
#include "folder.h"

#include <assert.h>
#include <string.h>

static const char *const names[] = {"tokenizer_config.json", "special_tokens_map.json",
                                    "added_tokens.json"};
static const char small[] =
    "{\"added_tokens\": [{\"content\": \"<s>\", \"special\": true}],"
    " \"normalizer\": {\"type\": \"Lowercase\"},"
    " \"model\": {\"vocab\": {\"a\": 0, \"b\": 1, \"ab\": 2}, \"merges\": [\"a b\"]}}";

int LLVMFuzzerInitialize(int *count, char ***words) {
    (void)count, (void)words;
    make_folder();
    write_file("tokenizer.json", small, strlen(small));
    tokenizer *alone = tokenizer_load(path_of("tokenizer.json"), NULL);
    assert(alone);
    tokenizer_free(alone);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    for (size_t part = 0, at = 0; part < COUNT_OF(names); part++) {
        const uint8_t *end = memchr(data + at, '\f', size - at);
        size_t length = end ? (size_t)(end - data) - at : size - at;
        write_file(names[part], data + at, length);
        at += length + (end != NULL);
    }
    ingle_error error = {0};
    tokenizer *vocabulary = tokenizer_load(path_of("tokenizer.json"), &error);
    assert(vocabulary || (error.status != INGLE_OK && error.message[0]));
    if (!vocabulary)
        return 0;
    assert(tokenizer_find(vocabulary, "ab", 2) == 2 && tokenizer_find(vocabulary, "<s>", 3) == 3);
    const char *text = (const char *)data;
    token_list tokens = {0};
    tokenizer_encode(vocabulary, text, utf8_valid_size(text, size), NULL, true, &tokens, NULL);
    for (size_t i = 0; i < tokens.count; i++)
        assert(tokens.ids[i] >= 0 && tokens.ids[i] < tokenizer_size(vocabulary));
    free(tokens.ids);
    tokenizer_free(vocabulary);
    return 0;
}
