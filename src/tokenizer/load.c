/* Reading tokenizer.json, whose members may come in any order. */
#include "base/file.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "tokenizer/additions.h"
#include "tokenizer/load_encoders.h"

#define PREFIX_KEY "continuing_subword_prefix"
#define WORD_LIMIT_KEY "max_input_chars_per_word"

typedef struct loader {
    tokenizer *result;
    scanner scan;
    const char *folder; /* whose other files may add tokens; or NULL */
    buffer spare;
    /* Where members begin that had to wait for others; or NULL. */
    const char *added_at, *merges_at;
} loader;

/* Keeps the value of a member that is among `wanted`, which ends with NULL. */
static bool keep_member(loader *load, slice key, const char *const *wanted, json_object *object) {
    json_object *value;
    if (!scan_value(&load->scan, &value))
        return false;
    while (*wanted && !slice_equals(key, *wanted))
        wanted++;
    if (*wanted && json_object_object_add(object, *wanted, value) == 0)
        return true;
    json_object_put(value);
    return !*wanted || error_memory(load->scan.error);
}

static bool put_off(loader *load, const char **place) {
    *place = load->scan.at;
    return scan_skip(&load->scan);
}

static bool check_model_type(const loader *load) {
    const char *type = json_get_string(load->result->model_settings, "type");
    return !type || strcmp(type, "BPE") == 0 || strcmp(type, "WordPiece") == 0 ||
           strcmp(type, "Unigram") == 0 ||
           error_set(load->scan.error, INGLE_ERROR_UNSUPPORTED,
                     "the type %s is not supported; only BPE, WordPiece and Unigram are", type);
}

static bool read_merges(loader *load) {
    tokenizer *result = load->result;
    slice prefix = {0};
    return settings_text(result->model_settings, PREFIX_KEY, &prefix, load->scan.error) &&
           merges_read(&result->merges, &result->tokens, prefix.size, &load->scan);
}

static bool read_model_member(loader *load, slice key) {
    static const char *const wanted[] = {
        "type",          "dropout",       "unk_token",    "fuse_unk",
        "byte_fallback", "ignore_merges", "byte_level",   "end_of_word_suffix",
        PREFIX_KEY,      "unk_id",        WORD_LIMIT_KEY, NULL};
    tokenizer *result = load->result;
    scanner *scan = &load->scan;
    bool is_vocab = slice_equals(key, "vocab"), is_merges = slice_equals(key, "merges");
    if ((is_vocab && result->tokens.slots) ||
        (is_merges && (result->merges.slots || load->merges_at)))
        return error_set(scan->error, INGLE_ERROR_FORMAT, "\"%.*s\" is given twice", (int)key.size,
                         key.data);
    if (is_vocab && scan_peek(scan) == '[') {
        result->kind = WORDS_BY_UNIGRAM;
        return unigram_read_vocabulary(&result->scored, &result->tokens, scan);
    }
    if (is_vocab)
        return vocabulary_read(&result->tokens, scan);
    if (is_merges) /* which need the vocabulary and the prefix */
        return result->tokens.slots &&
                       json_object_object_get_ex(result->model_settings, PREFIX_KEY, NULL)
                   ? read_merges(load)
                   : put_off(load, &load->merges_at);
    return keep_member(load, key, wanted, result->model_settings) && check_model_type(load);
}

static bool read_object(loader *load, bool (*read_member)(loader *, slice)) {
    bool ok = scan_open(&load->scan, '{');
    for (slice key; ok && scan_key(&load->scan, &load->spare, &key);)
        ok = read_member(load, key);
    return ok && !load->scan.failed;
}

static bool read_top_member(loader *load, slice key) {
    static const char *const wanted[] = {"normalizer",     "piece_normalizer", "pre_tokenizer",
                                         "post_processor", "decoder",          NULL};
    if (slice_equals(key, "model"))
        return read_object(load, read_model_member) || error_prefix(load->scan.error, "model");
    if (slice_equals(key, "added_tokens"))
        return put_off(load, &load->added_at);
    return keep_member(load, key, wanted, load->result->settings);
}

/* Older files name no type. */
static bool finish_model(loader *load) {
    tokenizer *result = load->result;
    const json_object *settings = result->model_settings;
    const char *type = json_get_string(settings, "type");
    if (type && (strcmp(type, "Unigram") == 0) != (result->kind == WORDS_BY_UNIGRAM))
        return error_set(load->scan.error, INGLE_ERROR_FORMAT,
                         "\"vocab\" is not what the type %s needs", type);
    if (result->kind == WORDS_BY_UNIGRAM)
        return unigram_read(&result->scored, settings, &result->tokens, load->scan.error);
    if (result->tokens.slots &&
        (type ? strcmp(type, "WordPiece") == 0 : json_get(settings, WORD_LIMIT_KEY) != NULL)) {
        result->kind = WORDS_BY_WORDPIECE;
        return wordpiece_read(&result->pieces, settings, &result->tokens, load->scan.error);
    }
    if (!result->tokens.slots || !(result->merges.slots || load->merges_at))
        return error_set(load->scan.error, INGLE_ERROR_FORMAT,
                         "\"vocab\" or \"merges\" is missing; this is not a BPE tokenizer.json");
    load->scan.at = load->merges_at;
    return (!load->merges_at || read_merges(load)) &&
           bpe_read(&result->model, result->model_settings, &result->tokens, &result->merges,
                    load->scan.error);
}

static bool read_added(loader *load) {
    tokenizer *result = load->result;
    load->scan.at = load->added_at;
    added_start(&result->added, &result->tokens);
    return !load->added_at || added_read(&result->added, &result->normalizer, &load->scan);
}

static bool read_file(loader *load) {
    tokenizer *result = load->result;
    ingle_error *error = load->scan.error;
    const json_object *settings = result->settings;
    if (!read_object(load, read_top_member) || !scan_finish(&load->scan))
        return false;
    if (!finish_model(load))
        return error_prefix(error, "model");
    if (!normalizer_read(&result->normalizer, json_get(settings, "normalizer"), error))
        return error_prefix(error, "normalizer");
    if (!splitter_read_piece_normalizer(&result->splitter, json_get(settings, "piece_normalizer"),
                                        error))
        return error_prefix(error, "piece_normalizer");
    bool byte_level = false;
    if (!settings_flag(result->model_settings, "byte_level", &byte_level, error))
        return error_prefix(error, "model");
    if (!splitter_read(&result->splitter, json_get(settings, "pre_tokenizer"), byte_level, error))
        return error_prefix(error, "pre_tokenizer");
    if (!read_added(load))
        return error_prefix(error, "added_tokens");
    if (load->folder && !additions_read(&result->added, &result->normalizer, load->folder, error))
        return false;
    if (!post_processor_read(result, json_get(settings, "post_processor"), error))
        return error_prefix(error, "post_processor");
    return decoder_read(&result->decoder, json_get(settings, "decoder"), byte_level,
                        &result->tokens, &result->added, error) ||
           error_prefix(error, "decoder");
}

static tokenizer *parse(const char *json, size_t size, const char *folder, ingle_error *error) {
    if (size > TOKENIZER_MAX_FILE_BYTES) {
        error_write(error, INGLE_ERROR_LIMIT, "the file is larger than the limit of %s",
                    string_bytes(TOKENIZER_MAX_FILE_BYTES).text);
        return NULL;
    }
    tokenizer *result = mem_array(1, sizeof *result);
    loader load = {result, {json, json + utf8_bom_size(json, size), json + size, error}, folder};
    bool ok = result && (result->settings = json_object_new_object()) &&
                      (result->model_settings = json_object_new_object())
                  ? read_file(&load)
                  : error_memory(error);
    buffer_free(&load.spare);
    if (ok)
        return result;
    tokenizer_free(result);
    return NULL;
}

tokenizer *tokenizer_parse(const char *json, size_t size, ingle_error *error) {
    return parse(json, size, NULL, error);
}

static tokenizer *parse_lines(file_map map, const char *folder, ingle_error *error) {
    tokenizer *result = mem_array(1, sizeof *result);
    if (result ? load_encoders_lines((slice){map.data, map.size}, folder, result, error)
               : error_memory(error))
        return result;
    tokenizer_free(result);
    return NULL;
}

static tokenizer *load_gguf(const char *path, ingle_error *error) {
    gguf_file file;
    if (!gguf_open(path, &file, error))
        return NULL;
    tokenizer *result = tokenizer_from_gguf(&file, error);
    gguf_close(&file);
    return result;
}

/* A file of another name does not belong with those beside it. */
tokenizer *tokenizer_load(const char *path, ingle_error *error) {
    if (gguf_is_file(path) || string_ends_with(path, ".gguf"))
        return load_gguf(path, error);
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    bool is_usual = strcmp(name, "tokenizer.json") == 0;
    char *folder = slash ? mem_string_sized(path, (size_t)(slash - path)) : mem_string(".");
    tokenizer *result = NULL;
    file_map map;
    if (folder ? file_map_open(path, &map, error) : error_memory(error)) {
        result = strcmp(name, "vocab.txt") == 0
                     ? parse_lines(map, folder, error)
                     : parse(map.data, map.size, is_usual ? folder : NULL, error);
        if (!result)
            error_write_prefix(error, "%s", path);
        file_map_close(&map);
    }
    free(folder);
    return result;
}

void tokenizer_free(tokenizer *vocabulary) {
    if (!vocabulary)
        return;
    decoder_free(&vocabulary->decoder);
    free(vocabulary->opening.ids);
    free(vocabulary->closing.ids);
    free(vocabulary->pair.before.ids);
    free(vocabulary->pair.between.ids);
    free(vocabulary->pair.after.ids);
    free(vocabulary->scored.scores);
    merges_free(&vocabulary->merges);
    splitter_free(&vocabulary->splitter);
    normalizer_free(&vocabulary->normalizer);
    added_free(&vocabulary->added);
    vocabulary_free(&vocabulary->tokens);
    json_object_put(vocabulary->model_settings);
    json_object_put(vocabulary->settings);
    free(vocabulary);
}
