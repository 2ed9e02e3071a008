#include "tokenizer/wordpiece.h"

#include "base/memory.h"

bool wordpiece_read(wordpiece *model, const json_object *settings, const token_table *tokens,
                    ingle_error *error) {
    slice unknown = {"[UNK]", 5};
    *model = (wordpiece){tokens,
                         {"##", 2},
                         .most_characters = WORDPIECE_USUAL_CHARACTERS,
                         .longest = vocabulary_longest(tokens)};
    if (!settings_text(settings, "continuing_subword_prefix", &model->prefix, error) ||
        !settings_text(settings, "unk_token", &unknown, error) ||
        !settings_count(settings, "max_input_chars_per_word", &model->most_characters, error))
        return false;
    model->unknown = vocabulary_find(tokens, unknown);
    return model->unknown >= 0 ||
           error_set(error, INGLE_ERROR_FORMAT, "the vocabulary lacks its unknown token, %.*s",
                     (int)unknown.size, unknown.data);
}

static bool is_inside_character(slice text, size_t at) {
    return at < text.size && ((uint8_t)text.data[at] & 0xC0) == 0x80;
}

/* The token that takes most of the word from *at, which it moves on; or -1. */
static int32_t take_longest(const wordpiece *model, slice word, size_t *at, uint8_t marks) {
    char spelling[SETTINGS_MAX_TEXT_BYTES + VOCABULARY_MAX_SPELLING_BYTES];
    size_t lead = *at ? model->prefix.size : 0, size = MIN(word.size - *at, model->longest);
    memcpy(spelling, model->prefix.data, lead);
    memcpy(spelling + lead, word.data + *at, size);
    for (; size > 0; size--) {
        if (is_inside_character(word, *at + size))
            continue;
        int32_t id = vocabulary_find(model->tokens, (slice){spelling, lead + size});
        if (id >= 0 && vocabulary_allows(model->tokens, id, marks)) {
            *at += size;
            return id;
        }
    }
    return -1;
}

bool wordpiece_encode(const wordpiece *model, slice word, uint8_t marks, token_list *ids,
                      ingle_error *error) {
    size_t start = ids->count, characters = 0;
    for (size_t at = 0; at < word.size; at++)
        characters += !is_inside_character(word, at);
    for (size_t at = 0; at < word.size;) {
        int32_t id = characters > (size_t)model->most_characters
                         ? -1
                         : take_longest(model, word, &at, marks);
        if (id < 0) {
            ids->count = start;
            return token_list_add(ids, model->unknown, error);
        }
        if (!token_list_add(ids, id, error))
            return false;
    }
    return true;
}
