/* The input is a key file. Each key that it gives must be a long enough word of it. */
#include "server/key_file.h"

#include <assert.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    buffer text = {0}, words = {0};
    buffer_add(&text, data, size);
    buffer_add(&words, data, size);
    key_ring ring = {0};
    ingle_error error;
    if (key_file_parse(&ring, &text, &error)) {
        assert(ring.count > 0);
        for (char *rest = words.data, *word; (word = strsep(&rest, " \t\r\n"));)
            assert(strlen(word) >= KEY_FILE_MIN_KEY_BYTES || !keys_find(&ring, word));
    } else {
        assert(string_starts_with(error.message, "line ") ||
               string_starts_with(error.message, "it holds "));
    }
    keys_free(&ring);
    buffer_free(&text);
    buffer_free(&words);
    return 0;
}
