/* Putting a tokenizer together from a GGUF file, which has its tokens but only names its rules. */
#include "base/memory.h"
#include "base/utf8.h"
#include "tokenizer/load_encoders.h"
#include "tokenizer/schemes.h"

#include <ctype.h>
#include <math.h>

#define KEY(name) "tokenizer.ggml." name
#define SPACE "▁" /* as SentencePiece spells it */

enum { UNDEFINED, NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE };

typedef struct loader {
    const gguf_file *file;
    tokenizer *result;
    ingle_error *error;
    gguf_string *spellings; /* [count] */
    int64_t *types;         /* [count] */
    size_t count;
    bool is_scored; /* it has scores in place of merges */
    bool is_gemma, is_bert, is_modern_bert;
    const scheme *rules;
    prepend_scheme prefix; /* of a space, with SCHEME_PIECES */
} loader;

static slice slice_of(gguf_string string) {
    return (slice){string.text, string.size};
}

static bool has_pieces(const loader *load) {
    return load->rules && load->rules->traits & SCHEME_PIECES;
}

/* The header's own errors name the file already. */
#define refuse(load, ...) \
    (error_set((load)->error, __VA_ARGS__) || error_prefix((load)->error, "%s", (load)->file->path))

static bool blame(const loader *load, const char *key) {
    return error_prefix(load->error, "%s: %s", load->file->path, key);
}

static bool check_length(const loader *load, const char *key, size_t length) {
    return length == load->count ||
           refuse(load, INGLE_ERROR_FORMAT, "%s has %zu items, but there are %zu tokens", key,
                  length, load->count);
}

/* ---- The kind of tokenizer ------------------------------------------------------------------- */

/* Leaves the rules NULL if the file does not name them. */
static bool read_kind(loader *load) {
    static const scheme sentencepiece = {.traits = SCHEME_PIECES | SCHEME_ADDS_BOS};
    const char *model = "", *name = "", *architecture = "";
    if (!gguf_get_string(load->file, KEY("model"), &model, load->error) ||
        !gguf_get_string(load->file, KEY("pre"), &name, load->error) ||
        !gguf_get_string(load->file, "general.architecture", &architecture, load->error))
        return false;
    load->is_gemma = string_starts_with(architecture, "gemma");
    load->is_bert = strcmp(architecture, "bert") == 0;
    load->is_modern_bert = strcmp(architecture, "modern-bert") == 0;
    bool is_llama = strcmp(model, "llama") == 0;
    bool is_ollamas_gemma4 = is_llama && gguf_find(load->file, KEY("merges")) &&
                             (strcmp(name, "gemma4") == 0 || strcmp(architecture, "gemma4") == 0);
    if (strcmp(model, "gemma4") == 0 || is_ollamas_gemma4) {
        load->rules = schemes_find("gemma4");
    } else if (is_llama) {
        load->rules = &sentencepiece;
        load->is_scored = true;
    } else if (strcmp(model, "gpt2") != 0) {
        return refuse(
            load, INGLE_ERROR_UNSUPPORTED,
            "the tokenizer \"%.64s\" is not supported; only gpt2, llama, gemma4, bert and t5 are",
            model);
    } else if (*name && strcmp(name, "default") != 0 && !(load->rules = schemes_find(name))) {
        return refuse(load, INGLE_ERROR_UNSUPPORTED,
                      "the pre-tokenizer \"%.64s\" is not supported; name the original model or "
                      "its tokenizer.json with --tokenizer",
                      name);
    }
    return true;
}

/* Gemma has no prefix, and Mistral's vocabulary with control tokens has none after those; not every
 * file says so. */
static bool read_prefix(loader *load) {
    bool adds = load->is_scored && !load->is_gemma;
    bool is_mistral = load->count > 3 && slice_equals(slice_of(load->spellings[3]), "[INST]");
    const char *where = !load->is_scored ? "never" : is_mistral ? "first" : "always";
    if (!gguf_get_bool(load->file, KEY("add_space_prefix"), &adds, load->error) ||
        !gguf_get_string(load->file, KEY("metaspace.prepend_scheme"), &where, load->error))
        return false;
    load->prefix = !has_pieces(load) || (load->is_scored && !adds) ? PREPEND_NEVER
                   : strcmp(where, "first") == 0                   ? PREPEND_FIRST
                   : strcmp(where, "always") == 0                  ? PREPEND_ALWAYS
                                                                   : PREPEND_NEVER;
    return true;
}

/* ---- Tokens ---------------------------------------------------------------------------------- */

static bool read_arrays(loader *load) {
    size_t type_count;
    if (!gguf_read_strings(load->file, KEY("tokens"), &load->spellings, &load->count,
                           load->error) ||
        !gguf_read_integers(load->file, KEY("token_type"), &load->types, &type_count, load->error))
        return false;
    if (!load->count)
        return refuse(load, INGLE_ERROR_FORMAT, KEY("tokens") " is missing or empty");
    if (load->types)
        return check_length(load, KEY("token_type"), type_count);
    return (load->types = mem_array(load->count, sizeof *load->types)) || error_memory(load->error);
}

/* Converters fill the ids that have no token with [PAD123]. */
static bool is_padding(gguf_string token, int64_t type) {
    return !token.size || (type != NORMAL && string_starts_with(token.text, "[PAD") &&
                           token.size > 5 && token.text[token.size - 1] == ']' &&
                           strspn(token.text + 4, "0123456789") == token.size - 5);
}

/* Control tokens come with other types from early converters, and where llama.cpp wants to print
 * them. Users could then write them. */
static bool looks_like_control(gguf_string token, int64_t type) {
    const char *text = token.text;
    if (token.size < 5 || *text != '<' || text[token.size - 1] != '>')
        return false;
    bool opens = text[1] == '|', closes = text[token.size - 2] == '|';
    if (type == USER_DEFINED ? opens || closes : opens && closes && isalpha((uint8_t)text[2]))
        return true;
    return strcmp(text, "<start_of_turn>") == 0 || strcmp(text, "<end_of_turn>") == 0;
}

/* Converters put real spaces in user-defined tokens, but not in the merges that make them. */
static slice restore_spaces(slice token, buffer *room) {
    buffer_truncate(room, 0);
    for (size_t i = 0; i < token.size; i++)
        if (token.data[i] == ' ')
            buffer_add_string(room, SPACE);
        else
            buffer_add_byte(room, token.data[i]);
    return (slice){buffer_string(room), room->size};
}

static bool read_token(loader *load, int32_t id, buffer *room) {
    gguf_string token = load->spellings[id];
    int64_t *type = &load->types[id];
    if (*type < UNDEFINED || *type > BYTE)
        return error_set(load->error, INGLE_ERROR_FORMAT, "token %d has the unknown type %lld", id,
                         (long long)*type);
    if (utf8_valid_size(token.text, token.size) < token.size)
        return error_set(load->error, INGLE_ERROR_FORMAT, "token %d is not valid UTF-8", id);
    if (is_padding(token, *type))
        return true;
    if (looks_like_control(token, *type))
        *type = CONTROL;
    slice spelling = slice_of(token);
    if (*type == USER_DEFINED && has_pieces(load) && !load->is_scored)
        spelling = restore_spaces(spelling, room);
    load->result->tokens.indexed_count++;
    return (!room->failed || error_memory(load->error)) &&
           vocabulary_set(&load->result->tokens, id, spelling, load->error);
}

static bool read_tokens(loader *load) {
    buffer room = {0};
    bool ok = true;
    for (size_t id = 0; ok && id < load->count; id++)
        ok = read_token(load, (int32_t)id, &room);
    buffer_free(&room);
    if (!ok || !vocabulary_index(&load->result->tokens, load->error))
        return blame(load, KEY("tokens"));
    if (!load->rules)
        load->rules = schemes_recognize(&load->result->tokens);
    return true;
}

/* SentencePiece seeks user-defined tokens, such as Gemma's runs of spaces, once it has replaced the
 * spaces. */
static bool add_token(const loader *load, int32_t id) {
    tokenizer *result = load->result;
    slice spelling = vocabulary_spelling(&result->tokens, id);
    if (spelling.size > SETTINGS_MAX_TEXT_BYTES)
        return error_set(load->error, INGLE_ERROR_LIMIT,
                         "the added token %d is longer than the limit of %d bytes", id,
                         SETTINGS_MAX_TEXT_BYTES);
    const char *text = load->spellings[id].text;
    bool is_special = load->types[id] != USER_DEFINED;
    added_token token = {.normalized = !is_special && has_pieces(load) &&
                                       load->prefix == PREPEND_NEVER &&
                                       (strchr(text, ' ') || strstr(text, SPACE))};
    return added_add(&result->added, spelling, token, is_special, &result->normalizer, load->error);
}

static bool add_tokens(const loader *load) {
    token_table *tokens = &load->result->tokens;
    added_start(&load->result->added, tokens);
    load->result->added.are_plain_text = true;
    for (int32_t id = 0; (size_t)id < tokens->count; id++)
        if (load->types[id] >= UNKNOWN && load->types[id] <= USER_DEFINED &&
            vocabulary_has(tokens, id) && !add_token(load, id))
            return blame(load, KEY("tokens"));
    return true;
}

/* ---- What joins tokens ----------------------------------------------------------------------- */

/* The converter leaves out a list of merges that is empty. */
static bool needs_merges(const loader *load) {
    for (size_t id = 0; id < load->count; id++) {
        gguf_string token = load->spellings[id];
        if (load->types[id] <= NORMAL && token.size &&
            utf8_decode(token.text, token.size, &(uint32_t){0}) < (int)token.size)
            return true;
    }
    return false;
}

static bool read_merges(const loader *load) {
    gguf_string *pairs;
    size_t count;
    if (!gguf_read_strings(load->file, KEY("merges"), &pairs, &count, load->error))
        return false;
    tokenizer *result = load->result;
    bool ok = pairs || !needs_merges(load)
                  ? merges_from_list(&result->merges, &result->tokens, pairs, count, load->error) ||
                        blame(load, KEY("merges"))
                  : refuse(load, INGLE_ERROR_FORMAT, KEY("merges") " is missing");
    free(pairs);
    return ok;
}

static bool is_piece(const loader *load, size_t id) {
    return load->types[id] != UNKNOWN && load->types[id] != CONTROL && load->types[id] != BYTE;
}

/* A file that was made from tokenizer.json gives all pieces one score. But SentencePiece lists them
 * from the best down, except for runs of spaces, which it joins last. */
static void mend_scores(const loader *load, double *scores) {
    const token_table *tokens = &load->result->tokens;
    const double *first = NULL;
    for (size_t id = 0; id < tokens->count; id++) {
        if (load->types[id] > NORMAL)
            continue;
        if (first && scores[id] != *first)
            return;
        first = &scores[id];
    }
    for (size_t id = 0; id < tokens->count; id++) {
        const char *rest = load->spellings[id].text;
        while (string_starts_with(rest, SPACE))
            rest += strlen(SPACE);
        scores[id] = *rest ? -(double)id : -INFINITY;
    }
}

static bool read_scores(const loader *load) {
    double *scores;
    size_t count;
    if (!gguf_read_numbers(load->file, KEY("scores"), &scores, &count, load->error))
        return false;
    if (!scores)
        return refuse(load, INGLE_ERROR_FORMAT, KEY("scores") " is missing");
    bool ok = check_length(load, KEY("scores"), count);
    for (size_t id = 0; ok && id < count; id++)
        if (isnan(scores[id]))
            ok = refuse(load, INGLE_ERROR_FORMAT, "the score of token %zu is not a number", id);
    if (ok)
        mend_scores(load, scores);
    for (size_t id = 0; ok && id < count; id++)
        scores[id] = is_piece(load, id) ? scores[id] : NAN;
    ok =
        ok && merges_from_scores(&load->result->merges, &load->result->tokens, scores, load->error);
    free(scores);
    return ok;
}

/* ---- The parts around the model, in the words of tokenizer.json ------------------------------ */

#define STEP(type, members) "{\"type\":\"" type "\"" members "}"
#define REPLACE(from, to) \
    STEP("Replace", ",\"pattern\":{\"String\":\"" from "\"},\"content\":\"" to "\"")

static bool describe_parts(const loader *load, buffer *json) {
    unsigned traits = load->rules->traits;
    bool nfc = traits & SCHEME_NFC || (load->is_modern_bert && !has_pieces(load)) ||
               (traits & SCHEME_OWN_NFC && load->rules == schemes_recognize(&load->result->tokens));
    bool lowercase = false, strips_accents = false;
    if (!gguf_get_bool(load->file, KEY("normalizer.nfc"), &nfc, load->error) ||
        !gguf_get_bool(load->file, KEY("normalizer.lowercase"), &lowercase, load->error) ||
        !gguf_get_bool(load->file, KEY("normalizer.strip_accents"), &strips_accents, load->error))
        return false;
    if (strips_accents)
        return refuse(load, INGLE_ERROR_UNSUPPORTED,
                      KEY("normalizer.strip_accents") " is not supported");
    buffer_add_format(
        json, "{\"normalizer\":" STEP("Sequence", ",\"normalizers\":[%s%s%s%s]"),
        nfc ? STEP("NFC", "") "," : "", lowercase ? STEP("Lowercase", "") "," : "",
        load->prefix == PREPEND_ALWAYS ? STEP("Prepend", ",\"prepend\":\"" SPACE "\"") "," : "",
        has_pieces(load) ? REPLACE(" ", SPACE) : "null");
    if (load->prefix == PREPEND_FIRST)
        buffer_add_string(json, ",\"piece_normalizer\":" STEP("Metaspace",
                                                              ",\"replacement\":\"" SPACE
                                                              "\",\"prepend_scheme\":\"first\""));
    if (has_pieces(load))
        buffer_add_format(json,
                          ",\"model\":{\"byte_fallback\":true,\"fuse_unk\":true},\"decoder\":" STEP(
                              "Sequence", ",\"decoders\":[%s,%s,%s,%s]"),
                          REPLACE(SPACE, " "), STEP("ByteFallback", ""), STEP("Fuse", ""),
                          load->prefix == PREPEND_NEVER
                              ? "null"
                              : STEP("Strip", ",\"content\":\" \",\"start\":1"));
    buffer_add_byte(json, '}');
    return !json->failed || error_memory(load->error);
}

static bool read_parts(const loader *load) {
    tokenizer *result = load->result;
    ingle_error *error = load->error;
    buffer json = {0};
    bool ok = describe_parts(load, &json) &&
              json_parse(json.data, json.size, JSON_STRICT, &result->settings, error);
    buffer_free(&json);
    const json_object *parts = result->settings;
    ok = ok && normalizer_read(&result->normalizer, json_get(parts, "normalizer"), error) &&
         splitter_read_piece_normalizer(&result->splitter, json_get(parts, "piece_normalizer"),
                                        error);
    for (size_t i = 0; ok && i < SCHEME_MAX_CUTS && load->rules->cuts[i]; i++)
        ok = splitter_isolate(&result->splitter, load->rules->cuts[i], error);
    bool byte_level = !has_pieces(load);
    return ok && splitter_read(&result->splitter, NULL, byte_level, error) &&
           bpe_read(&result->model, json_get(parts, "model"), &result->tokens, &result->merges,
                    error) &&
           add_tokens(load) &&
           decoder_read(&result->decoder, json_get(parts, "decoder"), byte_level, &result->tokens,
                        &result->added, error);
}

/* ---- Tokens with a role ---------------------------------------------------------------------- */

static bool read_role(const loader *load, const char *key, const char *usual, int32_t *id) {
    const token_table *tokens = &load->result->tokens;
    int32_t found = vocabulary_find(tokens, (slice){usual, strlen(usual)});
    int64_t given = load->is_scored && tokenizer_is_special(load->result, found) ? found : -1;
    if (!gguf_get_integer(load->file, key, &given, load->error))
        return false;
    /* Some files say that there is none with -1, of either type. */
    *id = given >= 0 && given < INT32_MAX && vocabulary_has(tokens, (int32_t)given) ? (int32_t)given
                                                                                    : -1;
    return given < (int64_t)load->count || given == UINT32_MAX ||
           refuse(load, INGLE_ERROR_FORMAT, "%s is %lld, but there are %zu tokens", key,
                  (long long)given, load->count);
}

static bool read_roles(const loader *load) {
    tokenizer *result = load->result;
    bool adds_bos = load->rules->traits & SCHEME_ADDS_BOS, adds_eos = false;
    int32_t bos, eos, unknown;
    if (!gguf_get_bool(load->file, KEY("add_bos_token"), &adds_bos, load->error) ||
        !gguf_get_bool(load->file, KEY("add_eos_token"), &adds_eos, load->error) ||
        !read_role(load, KEY("bos_token_id"), "<s>", &bos) ||
        !read_role(load, KEY("eos_token_id"), "</s>", &eos) ||
        !read_role(load, KEY("unknown_token_id"), "<unk>", &unknown))
        return false;
    adds_bos |= load->rules == schemes_find("gemma4"); /* which early files deny */
    adds_bos |= load->is_bert;
    adds_eos |= load->is_bert;
    result->opens_chats = true;
    result->model.ignore_merges = load->rules->traits & SCHEME_IGNORES_MERGES;
    result->model.unknown = has_pieces(load) ? unknown : -1;
    return (!adds_bos || bos < 0 || token_list_add(&result->opening, bos, load->error)) &&
           (!adds_eos || eos < 0 || token_list_add(&result->closing, eos, load->error)) &&
           post_processor_frame_pair(result, bos != tokenizer_find(result, "<s>", 3), load->error);
}

bool tokenizer_is_in_gguf(const gguf_file *file) {
    const gguf_value *model = gguf_find(file, KEY("model"));
    return model && strcmp(model->string.text, "none") != 0 &&
           strcmp(model->string.text, "no_vocab") != 0;
}

tokenizer *tokenizer_from_gguf(const gguf_file *file, ingle_error *error) {
    loader load = {file, mem_array(1, sizeof *load.result), error};
    bool ok =
        (load.result || error_memory(error)) &&
        (tokenizer_is_in_gguf(file) ||
         refuse(&load, INGLE_ERROR_NOT_FOUND,
                "it has no vocabulary; name a tokenizer.json, or a model that has one, with "
                "--tokenizer")) &&
        (load_encoders_takes(file)
             ? load_encoders_gguf(file, load.result, error)
             : read_kind(&load) && read_arrays(&load) && read_prefix(&load) && read_tokens(&load) &&
                   (load.is_scored ? read_scores(&load) : read_merges(&load)) &&
                   read_parts(&load) && read_roles(&load));
    free(load.spellings);
    free(load.types);
    if (ok)
        return load.result;
    tokenizer_free(load.result);
    return NULL;
}
