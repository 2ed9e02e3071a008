/* The input is a key's settings in JSON, or else a name and a time of expiry. */
#include "server/key_settings.h"

#include "base/memory.h"

#include <assert.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *text = mem_string_sized((const char *)data, size);
    failure problem;
    if (key_settings_check_name(text, &problem))
        assert(*text && strlen(text) <= KEYS_MAX_NAME_BYTES && !strpbrk(text, " /\t\r\n"));
    json_object *given = NULL, *columns = json_object_new_object();
    if (!json_parse(text, size, JSON_STRICT, &given, NULL) ||
        !json_object_is_type(given, json_type_object)) {
        json_object_put(given);
        given = json_object_new_object();
        json_put_string(given, "expires", text);
    }
    if (key_settings_read(given, 1800000000, columns, &problem)) {
        json_object *expiry = json_get(columns, "expires_at");
        const char *models = json_get_string(columns, "models");
        assert(!expiry || strlen(keys_format_time(json_object_get_int64(expiry)).text) == 20);
        assert(!models || (*models && strlen(models) <= KEYS_MAX_MODELS_BYTES));
    } else {
        assert(problem.status == 400);
    }
    json_object_put(given);
    json_object_put(columns);
    free(text);
    return 0;
}
