/* The post-processor: the special tokens that go around one text, and around a pair. */
#include "tokenizer/parts.h"

enum { MAX_WRAPPING_IDS = 256 }; /* on each side of a text */

static bool add_id(const tokenizer *result, json_object *id, token_list *list, ingle_error *error) {
    if (!json_object_is_type(id, json_type_int) || json_object_get_int(id) < 0 ||
        json_object_get_int(id) >= tokenizer_size(result))
        return error_set(error, INGLE_ERROR_FORMAT, "it adds an id that the vocabulary lacks");
    if (list->count == MAX_WRAPPING_IDS)
        return error_set(error, INGLE_ERROR_LIMIT, "it adds more than the limit of %d ids",
                         MAX_WRAPPING_IDS);
    return token_list_add(list, json_object_get_int(id), error);
}

/* Version 1 of the format names a piece's tokens, and version 2 gives their ids. */
static json_object *ids_of_piece(const json_object *step, const json_object *piece) {
    const char *name = json_get_string(json_get(piece, "SpecialToken"), "id");
    return json_get(name ? json_get(json_get(step, "special_tokens"), name) : piece, "ids");
}

static bool is_text_piece(const json_object *piece) {
    return json_get(piece, "Sequence") || json_get(piece, "seq");
}

/* Later steps go around earlier ones, so `opening` is built backwards. */
static bool read_template(tokenizer *result, const json_object *step, ingle_error *error) {
    json_object *pieces = json_get(step, "single");
    size_t count = json_length(pieces), middle = 0;
    while (middle < count && !is_text_piece(json_object_array_get_idx(pieces, middle)))
        middle++;
    if (middle == count)
        return error_set(error, INGLE_ERROR_FORMAT, "the template \"single\" lacks the text");
    for (size_t turn = 1; turn < count; turn++) {
        bool opens = turn <= middle;
        json_object *piece = json_object_array_get_idx(pieces, opens ? middle - turn : turn);
        json_object *ids = ids_of_piece(step, piece);
        if (!ids)
            return error_set(
                error, INGLE_ERROR_FORMAT,
                "the template \"single\" must be one text among listed special tokens");
        for (size_t i = 0, size = json_length(ids); i < size; i++)
            if (!add_id(result, json_object_array_get_idx(ids, opens ? size - 1 - i : i),
                        opens ? &result->opening : &result->closing, error))
                return false;
    }
    return true;
}

/* A member such as ["<s>", 0]. */
static bool add_named_id(const tokenizer *result, const json_object *step, const char *key,
                         token_list *list, ingle_error *error) {
    json_object *pair = json_get(step, key);
    return add_id(result, json_length(pair) == 2 ? json_object_array_get_idx(pair, 1) : NULL, list,
                  error);
}

static bool is_second_type(const json_object *piece) {
    const json_object *inner = json_get(piece, "Sequence");
    inner = inner ? inner : json_get(piece, "SpecialToken");
    return json_object_get_int(json_get(inner ? inner : piece, "type_id")) != 0;
}

/* It replaces any earlier step's. */
static bool read_pair_template(tokenizer *result, const json_object *step, ingle_error *error) {
    pair_frame *pair = &result->pair;
    token_list *const places[] = {&pair->before, &pair->between, &pair->after};
    json_object *pieces = json_get(step, "pair");
    pair->before.count = pair->between.count = pair->after.count = pair->typed_between = 0;
    for (size_t at = 0, texts = 0; at < json_length(pieces); at++) {
        json_object *piece = json_object_array_get_idx(pieces, at),
                    *ids = ids_of_piece(step, piece);
        if (is_text_piece(piece) && texts < 2) {
            texts++;
            pair->has_types = is_second_type(piece);
        }
        for (size_t i = 0; i < json_length(ids); i++) {
            if (!add_id(result, json_object_array_get_idx(ids, i), places[texts], error))
                return false;
            pair->typed_between += texts == 1 && is_second_type(piece);
        }
    }
    return true;
}

bool post_processor_frame_pair(tokenizer *result, bool has_types, ingle_error *error) {
    pair_frame *pair = &result->pair;
    pair->has_types = has_types;
    return token_list_add_all(&pair->before, &result->opening, error) &&
           token_list_add_all(&pair->between, &result->closing, error) &&
           (has_types || token_list_add_all(&pair->between, &result->closing, error)) &&
           token_list_add_all(&pair->after, &result->closing, error);
}

bool post_processor_read(tokenizer *result, const json_object *settings, ingle_error *error) {
    settings_steps steps = {0};
    bool ok = settings_flatten(settings, "processors", &steps, error);
    for (int i = 0; ok && i < steps.count; i++) {
        const json_object *step = steps.items[i];
        bool is_bert = settings_is(step, "BertProcessing");
        if (settings_is(step, "TemplateProcessing"))
            ok = read_template(result, step, error) && read_pair_template(result, step, error);
        else if (is_bert || settings_is(step, "RobertaProcessing"))
            ok = add_named_id(result, step, "cls", &result->opening, error) &&
                 add_named_id(result, step, "sep", &result->closing, error) &&
                 post_processor_frame_pair(result, is_bert, error);
        else if (!settings_is(step, "ByteLevel")) /* which changes only offsets */
            ok = settings_refuse(step, error);
    }
    token_list_reverse(&result->opening, 0);
    return ok;
}
