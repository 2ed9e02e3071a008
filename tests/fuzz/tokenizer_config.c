/* The input is tokenizer_config.json, special_tokens_map.json and added_tokens.json, with form
 * feeds between them. They lie beside a small tokenizer.json, and the input is also the text to
 * encode. */
#include "tokenizer/tokenizer.h"

#include "base/memory.h"
#include "base/utf8.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { TOKENIZER_PART = 3 };

static const char *const names[] = {"tokenizer_config.json", "special_tokens_map.json",
                                    "added_tokens.json", [TOKENIZER_PART] = "tokenizer.json"};
static const char small[] =
    "{\"added_tokens\": [{\"content\": \"<s>\", \"special\": true}],"
    " \"normalizer\": {\"type\": \"Lowercase\"},"
    " \"model\": {\"vocab\": {\"a\": 0, \"b\": 1, \"ab\": 2}, \"merges\": [\"a b\"]}}";
static char folder[] = "/tmp/ingle-fuzz-XXXXXX";

static const char *path_of(size_t part) {
    static char path[sizeof folder + 32];
    snprintf(path, sizeof path, "%s/%s", folder, names[part]);
    return path;
}

static void remove_folder(void) {
    for (size_t part = 0; part < COUNT_OF(names); part++)
        unlink(path_of(part));
    rmdir(folder);
}

static void write_part(size_t part, const void *text, size_t size) {
    unlink(path_of(part));
    if (!size)
        return;
    FILE *file = fopen(path_of(part), "wb");
    assert(file);
    fwrite(text, 1, size, file);
    fclose(file);
}

int LLVMFuzzerInitialize(int *count, char ***words) {
    (void)count, (void)words;
    if (!mkdtemp(folder))
        abort();
    write_part(TOKENIZER_PART, small, strlen(small));
    tokenizer *alone = tokenizer_load(path_of(TOKENIZER_PART), NULL);
    assert(alone);
    tokenizer_free(alone);
    return atexit(remove_folder);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    for (size_t part = 0, at = 0; part < TOKENIZER_PART; part++) {
        const uint8_t *end = memchr(data + at, '\f', size - at);
        size_t length = end ? (size_t)(end - data) - at : size - at;
        write_part(part, data + at, length);
        at += length + (end != NULL);
    }
    ingle_error error = {0};
    tokenizer *vocabulary = tokenizer_load(path_of(TOKENIZER_PART), &error);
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
