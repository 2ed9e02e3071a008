/* The input is a header of a 429 from the hub, as NAME:VALUE. Its readers are private. */
#include "hub/http.c" // NOLINT(bugprone-suspicious-include)

#include <assert.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *line = string_format("%.*s", (int)size, (const char *)data);
    char *colon = line ? strchr(line, ':') : NULL;
    if (colon) {
        exchange call = {.reply = &(http_reply){.status = 429}};
        *colon = '\0';
        read_header(&call, line, colon + 1);
        assert(call.pause_seconds >= 0 && strlen(call.reply->etag) < HTTP_VALUE_BYTES);
    }
    free(line);
    return 0;
}
