#include "speech/rules.h"

#include "base/memory.h"
#include "checkpoint/config.h"

#include <stdio.h>
#include <string.h>

#define FILE_NAME "generation_config.json"

enum { MULTILINGUAL_VOCAB = 51865 };

typedef struct reading {
    speech_rules *rules;
    const tokenizer *vocabulary;
    config file;
} reading;

/* -1 if there is none. */
static int32_t find_token(const reading *self, config section, const char *key,
                          const char *spelling) {
    int32_t usual = tokenizer_find(self->vocabulary, spelling, strlen(spelling));
    int32_t last = self->rules->vocab - 1;
    return config_int(section, key, usual <= last ? usual : -1, 0, last);
}

static int32_t need_token(const reading *self, config section, const char *key,
                          const char *spelling) {
    int32_t token = find_token(self, section, key, spelling);
    if (token < 0)
        fault_set(section.fault, INGLE_ERROR_FORMAT,
                  "the tokenizer has no %s, and " FILE_NAME " no \"%s\"; use the files that came "
                  "with these weights",
                  spelling, key);
    return token;
}

static void read_list(const reading *self, const char *key, token_list *tokens) {
    json_object *list = json_get(self->file.object, key);
    if (list && !json_object_is_type(list, json_type_array))
        config_refuse(self->file, key, "it must be a list of token ids");
    if (!(tokens->ids = mem_array(json_length(list), sizeof *tokens->ids)))
        fault_set(self->file.fault, INGLE_ERROR_MEMORY, "out of memory");
    for (size_t i = 0; tokens->ids && i < json_length(list); i++) {
        int64_t id = json_object_get_int64(json_object_array_get_idx(list, i));
        if (id >= 0 && id < self->rules->vocab)
            tokens->ids[tokens->count++] = (int32_t)id;
    }
}

static json_object *item_of(const json_object *list, size_t index) {
    return index < json_length(list) ? json_object_array_get_idx(list, index) : NULL;
}

/* Older fine-tunes have their language as the token that is forced at position 1. */
static void read_languages(const reading *self) {
    speech_rules *rules = self->rules;
    config table = config_section(self->file, "lang_to_id");
    config tasks = config_section(self->file, "task_to_id");
    json_object *forced = item_of(item_of(json_get(self->file.object, "forced_decoder_ids"), 0), 1);
    rules->transcribe = need_token(self, tasks, "transcribe", "<|transcribe|>");
    rules->translate = need_token(self, tasks, "translate", "<|translate|>");
    rules->language = language_find(config_string(self->file, "language", ""));
    bool has_any = false;
    for (int32_t i = 0; i < LANGUAGE_COUNT; i++) {
        char spelling[16];
        snprintf(spelling, sizeof spelling, "<|%s|>", languages[i].code);
        int32_t token = rules->language_tokens[i] =
            table.object && !config_has(table, spelling)
                ? -1
                : find_token(self, table, spelling, spelling);
        if (rules->language == LANGUAGE_UNKNOWN && forced && json_object_get_int(forced) == token)
            rules->language = i;
        has_any |= token >= 0;
    }
    if (!has_any || (rules->language >= 0 && rules->language_tokens[rules->language] < 0))
        fault_set(self->file.fault, INGLE_ERROR_FORMAT,
                  FILE_NAME ": \"lang_to_id\" lacks the model's language");
}

static void read_rules(const reading *self) {
    speech_rules *rules = self->rules;
    config file = self->file;
    rules->start = need_token(self, file, "decoder_start_token_id", "<|startoftranscript|>");
    rules->previous = need_token(self, file, "prev_sot_token_id", "<|startofprev|>");
    rules->no_timestamps = need_token(self, file, "no_timestamps_token_id", "<|notimestamps|>");
    bool is_list = json_length(json_get(file.object, "eos_token_id"));
    rules->end = need_token(self, is_list ? (config){NULL, file.fault} : file, "eos_token_id",
                            "<|endoftext|>");
    if (rules->end < 1 || rules->end >= rules->no_timestamps ||
        speech_first_timestamp(rules) >= rules->vocab)
        fault_set(file.fault, INGLE_ERROR_FORMAT,
                  FILE_NAME ": the vocabulary must have text, then the end token, and timestamps "
                            "last; use the files that came with these weights");
    rules->latest_start = config_int(file, "max_initial_timestamp_index", rules->vocab, 0, 1 << 24);
    rules->is_multilingual =
        config_bool(file, "is_multilingual", rules->vocab >= MULTILINGUAL_VOCAB);
    rules->language = LANGUAGE_ENGLISH;
    if (rules->is_multilingual)
        read_languages(self);
    read_list(self, "suppress_tokens", &rules->suppressed);
    read_list(self, "begin_suppress_tokens", &rules->suppressed_first);
}

bool speech_rules_read(speech_rules *self, const char *folder, const tokenizer *vocabulary,
                       int32_t vocab, int32_t context, ingle_error *error) {
    *self = (speech_rules){vocab, context};
    json_object *settings = NULL;
    if (!json_read_object(folder, FILE_NAME, false, &settings, error))
        return false;
    const char *name = settings ? FILE_NAME : "config.json";
    if (!settings && !json_read_object(folder, name, false, &settings, error))
        return false;
    ingle_error fault = {0};
    read_rules(&(reading){self, vocabulary, {settings, &fault, name}});
    json_object_put(settings);
    return error_pass(&fault, error);
}

void speech_rules_free(speech_rules *self) {
    free(self->suppressed.ids);
    free(self->suppressed_first.ids);
}
