#include "tokenizer/load_encoders.h"

#include "base/memory.h"
#include "base/utf8.h"
#include "tokenizer/additions.h"

#include <math.h>

#define KEY(name) "tokenizer.ggml." name
#define SPACE "▁"
#define METASPACE "{\"type\":\"Metaspace\",\"replacement\":\"" SPACE "\"}"

enum { UNKNOWN = 2, CONTROL, USER_DEFINED, UNUSED };
enum { OPENING, CLOSING, UNKNOWN_WORD, PADDING, MASK, ROLES };

/* BERT's, and then RoBERTa's. */
static const char *const usual_roles[ROLES][2] = {{"[CLS]", "<s>"},
                                                  {"[SEP]", "</s>"},
                                                  {"[UNK]", "<unk>"},
                                                  {"[PAD]", "<pad>"},
                                                  {"[MASK]", "<mask>"}};

typedef struct bert_rules {
    bool lowers, strips_accents, parts_chinese;
} bert_rules;

static const char *truth(bool value) {
    return value ? "true" : "false";
}

/* With NULL, they are XLM-RoBERTa's, whose map is yet to be filled. */
static bool read_rules(tokenizer *result, const bert_rules *bert, ingle_error *error) {
    char *json =
        bert ? string_format("{\"normalizer\":{\"type\":\"BertNormalizer\",\"lowercase\":%s,"
                             "\"strip_accents\":%s,\"handle_chinese_chars\":%s},"
                             "\"pre_tokenizer\":{\"type\":\"BertPreTokenizer\"},\"decoder\":{"
                             "\"type\":\"WordPiece\"}}",
                             truth(bert->lowers), truth(bert->strips_accents),
                             truth(bert->parts_chinese))
             : mem_string("{\"normalizer\":{\"type\":\"Precompiled\"},\"decoder\":" METASPACE
                          ",\"pre_tokenizer\":{\"type\":\"Sequence\",\"pretokenizers\":[{\"type\":"
                          "\"WhitespaceSplit\"}," METASPACE "]}}");
    bool ok = json ? json_parse(json, strlen(json), JSON_STRICT, &result->settings, error)
                   : error_memory(error);
    free(json);
    result->kind = bert ? WORDS_BY_WORDPIECE : WORDS_BY_UNIGRAM;
    return ok &&
           normalizer_read(&result->normalizer, json_get(result->settings, "normalizer"), error) &&
           splitter_read(&result->splitter, json_get(result->settings, "pre_tokenizer"), false,
                         error);
}

static bool set_token(tokenizer *result, size_t id, slice spelling, ingle_error *error) {
    if (utf8_valid_size(spelling.data, spelling.size) < spelling.size)
        return error_set(error, INGLE_ERROR_FORMAT, "token %zu is not valid UTF-8", id);
    result->tokens.indexed_count++;
    return vocabulary_set(&result->tokens, (int32_t)MIN(id, INT32_MAX), spelling, error);
}

static bool add_token(tokenizer *result, int32_t id, bool is_special, ingle_error *error) {
    slice spelling = vocabulary_spelling(&result->tokens, id);
    return !spelling.size || spelling.size > SETTINGS_MAX_TEXT_BYTES ||
           added_add(&result->added, spelling, (added_token){0}, is_special, &result->normalizer,
                     error);
}

/* Makes special tokens of those that have a role, and puts two of them around a text. */
static bool give_roles(tokenizer *result, ingle_error *error) {
    int32_t ids[ROLES];
    bool is_bert = result->kind == WORDS_BY_WORDPIECE;
    for (int role = 0; role < ROLES; role++) {
        ids[role] = -1;
        for (int turn = 0; turn < 2 && ids[role] < 0; turn++) {
            const char *name = usual_roles[role][turn == is_bert];
            ids[role] = vocabulary_find(&result->tokens, (slice){name, strlen(name)});
        }
        if (ids[role] < 0 && role <= UNKNOWN_WORD)
            return error_set(error, INGLE_ERROR_UNSUPPORTED,
                             "the vocabulary lacks %s; name its tokenizer.json with --tokenizer",
                             usual_roles[role][!is_bert]);
        if (ids[role] >= 0 && !add_token(result, ids[role], true, error))
            return false;
    }
    result->pieces = (wordpiece){&result->tokens,
                                 {"##", 2},
                                 ids[UNKNOWN_WORD],
                                 WORDPIECE_USUAL_CHARACTERS,
                                 vocabulary_longest(&result->tokens)};
    if (!is_bert && !unigram_read(&result->scored, NULL, &result->tokens, error))
        return false;
    result->scored.unknown = ids[UNKNOWN_WORD];
    bool has_types = *vocabulary_spelling(&result->tokens, ids[OPENING]).data == '[';
    return token_list_add(&result->opening, ids[OPENING], error) &&
           token_list_add(&result->closing, ids[CLOSING], error) &&
           post_processor_frame_pair(result, has_types, error);
}

static bool read_decoder(tokenizer *result, ingle_error *error) {
    return decoder_read(&result->decoder, json_get(result->settings, "decoder"), false,
                        &result->tokens, &result->added, error);
}

/* ---- vocab.txt ------------------------------------------------------------------------------- */

bool load_encoders_lines(slice text, const char *folder, tokenizer *result, ingle_error *error) {
    json_object *settings;
    bert_rules rules = {true, .parts_chinese = true};
    if (!json_read_object(folder, "tokenizer_config.json", false, &settings, error))
        return false;
    const char *class = json_get_string(settings, "tokenizer_class");
    bool ok = (!class || string_starts_with(class, "BertTokenizer") ||
               string_starts_with(class, "DistilBertTokenizer") ||
               string_starts_with(class, "MPNetTokenizer") ||
               error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "the tokenizer_class %.80s needs a tokenizer.json", class)) &&
              settings_flag(settings, "do_lower_case", &rules.lowers, error) &&
              settings_flag(settings, "tokenize_chinese_chars", &rules.parts_chinese, error);
    rules.strips_accents = rules.lowers;
    ok = ok && settings_flag(settings, "strip_accents", &rules.strips_accents, error);
    json_object_put(settings);
    for (size_t at = utf8_bom_size(text.data, text.size), id = 0; ok && at < text.size; id++) {
        const char *end = memchr(text.data + at, '\n', text.size - at);
        slice line = {text.data + at, end ? (size_t)(end - text.data) - at : text.size - at};
        at += line.size + 1;
        line.size -= line.size && line.data[line.size - 1] == '\r';
        ok = !line.size || set_token(result, id, line, error);
    }
    if (!ok || !vocabulary_index(&result->tokens, error) || !read_rules(result, &rules, error))
        return false;
    added_start(&result->added, &result->tokens);
    return give_roles(result, error) &&
           additions_read(&result->added, &result->normalizer, folder, error) &&
           read_decoder(result, error);
}

/* ---- GGUF ------------------------------------------------------------------------------------ */

static bool has_model(const gguf_file *file, const char *name) {
    const gguf_value *model = gguf_find(file, KEY("model"));
    return model && strcmp(model->string.text, name) == 0;
}

bool load_encoders_takes(const gguf_file *file) {
    return has_model(file, "bert") || has_model(file, "t5");
}

/* Converters mark the tokens that begin a word, and not those that go on with one. */
static slice restore_prefix(slice token, int64_t type, buffer *room) {
    size_t mark = strlen(SPACE);
    if (token.size > mark && slice_starts_with(token, (slice){SPACE, mark}))
        return (slice){token.data + mark, token.size - mark};
    if (type == CONTROL || type == UNKNOWN ||
        (token.size > 2 && *token.data == '[' && token.data[token.size - 1] == ']'))
        return token;
    buffer_truncate(room, 0);
    buffer_add_string(room, "##");
    buffer_add(room, token.data, token.size);
    return (slice){buffer_string(room), room->size};
}

static bool read_tokens(const gguf_file *file, tokenizer *result, ingle_error *error) {
    gguf_string *spellings = NULL;
    int64_t *types = NULL;
    size_t count = 0, type_count = 0;
    buffer room = {0};
    bool ok = gguf_read_strings(file, KEY("tokens"), &spellings, &count, error) &&
              gguf_read_integers(file, KEY("token_type"), &types, &type_count, error);
    for (size_t id = 0; ok && id < count; id++) {
        slice token = {spellings[id].text, spellings[id].size};
        int64_t type = id < type_count ? types[id] : 0;
        if (result->kind == WORDS_BY_WORDPIECE)
            token = restore_prefix(token, type, &room);
        ok = room.failed ? error_memory(error)
                         : type == UNUSED || !token.size || set_token(result, id, token, error);
    }
    ok = ok && vocabulary_index(&result->tokens, error);
    added_start(&result->added, &result->tokens);
    for (int32_t id = 0; ok && (size_t)id < MIN(type_count, result->tokens.count); id++)
        if (types[id] >= UNKNOWN && types[id] <= USER_DEFINED &&
            vocabulary_has(&result->tokens, id))
            ok = add_token(result, id, types[id] != USER_DEFINED, error);
    buffer_free(&room);
    free(spellings);
    free(types);
    return ok;
}

static bool read_scores(const gguf_file *file, tokenizer *result, ingle_error *error) {
    unigram *model = &result->scored;
    if (!gguf_read_numbers(file, KEY("scores"), &model->scores, &model->count, error))
        return false;
    bool ok = model->count >= result->tokens.count;
    for (size_t id = 0; ok && id < model->count; id++)
        ok = isfinite(model->scores[id]);
    return ok ||
           error_set(error, INGLE_ERROR_FORMAT, KEY("scores") " must have a number for each token");
}

static bool read_charsmap(const gguf_file *file, charsmap *map, ingle_error *error) {
    int64_t *bytes;
    size_t count;
    if (!gguf_read_integers(file, KEY("precompiled_charsmap"), &bytes, &count, error))
        return false;
    for (size_t i = 0; i < count; i++)
        buffer_add_byte(&map->bytes, (char)bytes[i]);
    free(bytes);
    return charsmap_check(map, error);
}

/* Older files do not say whether case counts. */
static bool has_capitals(const token_table *tokens) {
    return vocabulary_find(tokens, (slice){"A", 1}) >= 0 &&
           vocabulary_find(tokens, (slice){"##A", 3}) >= 0;
}

bool load_encoders_gguf(const gguf_file *file, tokenizer *result, ingle_error *error) {
    bool is_bert = has_model(file, "bert");
    result->kind = is_bert ? WORDS_BY_WORDPIECE : WORDS_BY_UNIGRAM;
    if (!read_tokens(file, result, error))
        return error_prefix(error, "%s", file->path);
    bert_rules rules = {!has_capitals(&result->tokens), .parts_chinese = true};
    bool ok = gguf_get_bool(file, KEY("normalizer.lowercase"), &rules.lowers, error);
    rules.strips_accents = rules.lowers;
    return (ok &&
            gguf_get_bool(file, KEY("normalizer.strip_accents"), &rules.strips_accents, error) &&
            read_rules(result, is_bert ? &rules : NULL, error) &&
            (is_bert || (read_scores(file, result, error) &&
                         read_charsmap(file, &result->normalizer.steps->map, error))) &&
            give_roles(result, error) && read_decoder(result, error)) ||
           error_prefix(error, "%s", file->path);
}
