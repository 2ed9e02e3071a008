#include "tokenizer/settings.h"

#include "base/utf8.h"

bool settings_flatten(const json_object *part, const char *list_key, settings_steps *steps,
                      ingle_error *error) {
    if (!part)
        return true;
    if (!json_get_string(part, "type"))
        return error_set(error, INGLE_ERROR_FORMAT, "a step lacks its \"type\"");
    if (!settings_is(part, "Sequence")) {
        if (steps->count == SETTINGS_MAX_STEPS)
            return error_set(error, INGLE_ERROR_LIMIT, "more than the limit of %d steps",
                             SETTINGS_MAX_STEPS);
        steps->items[steps->count++] = part;
        return true;
    }
    json_object *list = json_get(part, list_key);
    if (!json_object_is_type(list, json_type_array))
        return error_set(error, INGLE_ERROR_FORMAT, "a Sequence needs the list \"%s\"", list_key);
    for (size_t i = 0; i < json_length(list); i++)
        if (!settings_flatten(json_object_array_get_idx(list, i), list_key, steps, error))
            return false;
    return true;
}

bool settings_is(const json_object *step, const char *type) {
    return strcmp(json_get_string(step, "type"), type) == 0;
}

bool settings_refuse(const json_object *step, ingle_error *error) {
    return error_set(error, INGLE_ERROR_UNSUPPORTED, "the type %s is not supported",
                     json_get_string(step, "type"));
}

bool settings_flag(const json_object *object, const char *key, bool *flag, ingle_error *error) {
    json_object *member = json_get(object, key);
    if (member && !json_object_is_type(member, json_type_boolean))
        return error_set(error, INGLE_ERROR_FORMAT, "\"%s\" must be true or false", key);
    if (member)
        *flag = json_object_get_boolean(member);
    return true;
}

bool settings_count(const json_object *object, const char *key, int32_t *count,
                    ingle_error *error) {
    json_object *member = json_get(object, key);
    if (member && (!json_object_is_type(member, json_type_int) || json_object_get_int(member) < 0))
        return error_set(error, INGLE_ERROR_FORMAT, "\"%s\" must be a whole number", key);
    if (member)
        *count = json_object_get_int(member);
    return true;
}

bool settings_text(const json_object *object, const char *key, slice *text, ingle_error *error) {
    json_object *member = json_get(object, key);
    if (!member)
        return true;
    if (!json_object_is_type(member, json_type_string))
        return error_set(error, INGLE_ERROR_FORMAT, "\"%s\" must be a string", key);
    *text = (slice){json_object_get_string(member), (size_t)json_object_get_string_len(member)};
    if (utf8_valid_size(text->data, text->size) < text->size)
        return error_set(error, INGLE_ERROR_FORMAT, "\"%s\" is not Unicode text", key);
    return text->size <= SETTINGS_MAX_TEXT_BYTES ||
           error_set(error, INGLE_ERROR_LIMIT, "\"%s\" is longer than the limit of %d bytes", key,
                     SETTINGS_MAX_TEXT_BYTES);
}

bool settings_choice(const json_object *object, const char *key, const char *const *names,
                     int *choice, ingle_error *error) {
    slice name = {0};
    if (!settings_text(object, key, &name, error))
        return false;
    if (!name.data)
        return true;
    for (*choice = 0; names[*choice]; ++*choice)
        if (slice_equals(name, names[*choice]))
            return true;
    return error_set(error, INGLE_ERROR_UNSUPPORTED, "the %s \"%s\" is not supported", key,
                     name.data);
}

bool settings_character(const json_object *object, const char *key, slice *text,
                        ingle_error *error) {
    uint32_t code;
    *text = (slice){0};
    return settings_text(object, key, text, error) &&
           ((text->size && utf8_decode(text->data, text->size, &code) == (int)text->size) ||
            error_set(error, INGLE_ERROR_FORMAT, "\"%s\" must be one character", key));
}

bool settings_metaspace(const json_object *step, slice *replacement, prepend_scheme *scheme,
                        ingle_error *error) {
    static const char *const schemes[] = {"always", "first", "never", NULL};
    bool add_prefix_space = true; /* in older files */
    int choice = PREPEND_ALWAYS;
    bool ok = settings_character(step, "replacement", replacement, error) &&
              settings_flag(step, "add_prefix_space", &add_prefix_space, error) &&
              settings_choice(step, "prepend_scheme", schemes, &choice, error) &&
              settings_choice(step, "prepend", schemes, &choice, error);
    *scheme = add_prefix_space ? (prepend_scheme)choice : PREPEND_NEVER;
    return ok;
}
