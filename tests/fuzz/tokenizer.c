/* The input is a tokenizer.json. The text to encode and decode follows a NUL, or is the file
 * itself. */
#include "tokenizer/tokenizer.h"

#include "base/memory.h"
#include "base/utf8.h"
#include "round_trip.h"

#include <assert.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *json = (const char *)data;
    size_t json_size = strnlen(json, size);
    tokenizer *vocabulary = tokenizer_parse(json, json_size, NULL);
    if (!vocabulary)
        return 0;
    const char *text = json_size < size ? json + json_size + 1 : json;
    size = utf8_valid_size(text, size - (size_t)(text - json));
    round_trip(vocabulary, text, size, NULL, true, false);

    uint8_t *origins = mem_array(size, 1);
    for (size_t i = 0; origins && i < size; i++)
        origins[i] = i / 5 % 3;
    tokenizer_find_markers(vocabulary, text, size / 2);
    round_trip(vocabulary, text, size, origins, !origins, origins);
    free(origins);
    tokenizer_free(vocabulary);
    return 0;
}
