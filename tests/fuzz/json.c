/* Whatever json_parse accepts, it accepts again as json-c writes it; a refusal has a message. */
#include "base/json.h"
#include "base/utf8.h"

#include <assert.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    json_object *value, *again;
    ingle_error error = {0};
    if (!json_parse((const char *)data, size, JSON_STRICT, &value, &error)) {
        size_t length = strlen(error.message);
        assert(!value && length && utf8_valid_size(error.message, length) == length);
        return 0;
    }
    const char *text = json_object_to_json_string(value);
    bool ok = json_parse(text, strlen(text), JSON_STRICT, &again, NULL);
    assert(ok && json_object_equal(value, again));
    json_object_put(value);
    json_object_put(again);
    return 0;
}
