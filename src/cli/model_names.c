#include "cli/model_names.h"

#include "base/arena.h"
#include "base/gguf.h"
#include "base/gguf_names.h"
#include "base/memory.h"
#include "base/model_files.h"
#include "base/system.h"
#include "cli/console.h"
#include "cli/progress.h"
#include "cli/spelling.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

enum { MAX_NAME_BYTES = 512, SHORT_PART_BYTES = 3 };
/* How long a word that may be a prompt waits for a hub that does not answer; and a short one. */
static const double HUB_PATIENCE_SECONDS = 30, SHORT_PATIENCE_SECONDS = 3;

/* ---- The listed models ----------------------------------------------------------------------- */

typedef struct survey {
    const char *typed;
    bool is_listed, has_default;
    int owners; /* that have a model of this name: 0, 1, or more */
    char owned[MAX_NAME_BYTES], other[MAX_NAME_BYTES];
    char nearest[MAX_NAME_BYTES];
    size_t distance;
} survey;

/* Without any quantization or revision. */
static int base_size(const char *name) {
    return (int)strcspn(name, ":@");
}

static bool answers_to(const char *listed, const char *typed) {
    size_t size = strlen(typed);
    return strncasecmp(listed, typed, size) == 0 &&
           (!listed[size] || strcasecmp(listed + size, ":latest") == 0);
}

static void copy_lowered(char copy[MAX_NAME_BYTES], const char *name) {
    snprintf(copy, MAX_NAME_BYTES, "%.*s", base_size(name), name);
    for (; *copy; copy++)
        *copy = (char)tolower((unsigned char)*copy);
}

static void consider(survey *self, const char *id, const char *candidate, const char *typed) {
    char lowered[2][MAX_NAME_BYTES];
    copy_lowered(lowered[0], typed);
    copy_lowered(lowered[1], candidate);
    spelling guess = {.typed = lowered[0]};
    spelling_consider(&guess, lowered[1]);
    if (guess.nearest && (!*self->nearest || guess.distance < self->distance)) {
        snprintf(self->nearest, sizeof self->nearest, "%s", id);
        self->distance = guess.distance;
    }
}

static const char *without_owner(const char *name) {
    const char *slash = memchr(name, '/', (size_t)base_size(name));
    return slash ? slash + 1 : name;
}

static void visit(void *user, const ingle_cached_model *model) {
    survey *self = user;
    self->has_default |= model->complete && strcmp(model->id, INGLE_DEFAULT_MODEL) == 0;
    self->is_listed |= answers_to(model->id, self->typed);
    for (size_t i = 0; i < model->alias_count; i++)
        self->is_listed |= answers_to(model->aliases[i], self->typed);
    const char *name = without_owner(model->id);
    int size = base_size(name);
    if (name > model->id && size == base_size(self->typed) &&
        strncasecmp(name, self->typed, (size_t)size) == 0) {
        char whole[MAX_NAME_BYTES];
        snprintf(whole, sizeof whole, "%.*s%s", base_size(model->id), model->id,
                 self->typed + size);
        if (!self->owners || strcmp(whole, self->owned) != 0)
            memcpy(self->owners++ ? self->other : self->owned, whole, sizeof whole);
    }
    consider(self, model->id, name, without_owner(self->typed));
}

static survey look_up(const char *name) {
    survey found = {name};
    ingle_list(visit, &found, NULL);
    return found;
}

const char *model_names_complete(const char *name) {
    static arena names;
    if (!name || strchr(name, '/') || file_exists(name))
        return name;
    survey found = look_up(name);
    const char *id = !found.is_listed && found.owners == 1
                         ? arena_string(&names, found.owned, strlen(found.owned))
                         : NULL;
    return id ? id : name;
}

static void add_suggestion(const survey *found, ingle_error *error) {
    if (found->owners > 1)
        error_write(error, error->status, "%.600s. Did you mean %s or %s?", error->message,
                    found->owned, found->other);
    else if (*found->nearest && !found->is_listed && !strstr(error->message, found->nearest))
        error_write(error, error->status, "%.600s. Did you mean %s?", error->message,
                    found->nearest);
}

void model_names_suggest(const char *name, ingle_error *error) {
    if (error->status != INGLE_ERROR_NOT_FOUND || file_exists(name))
        return;
    survey found = look_up(name);
    add_suggestion(&found, error);
}

/* ---- A model, or a prompt -------------------------------------------------------------------- */

static bool is_model_path(const char *word) {
    const char *home = string_starts_with(word, "~/") ? getenv("HOME") : NULL;
    char *path = string_format("%s%s", home ? home : "", word + (home != NULL));
    char *colon = path && !file_exists(path) ? strrchr(path, ':') : NULL;
    if (colon)
        *colon = '\0';
    file_list models = {0};
    bool found = path && (file_is_folder(path)
                              ? model_files_are_in(path) ||
                                    (strchr(word, '/') && file_exists_in(path, "config.json")) ||
                                    (gguf_names_list(path, 1, &models, NULL) && models.count)
                              : file_exists(path) && gguf_is_file(path));
    file_list_close(&models);
    free(path);
    return found;
}

static bool is_hub_link(const char *word) {
    const char *endpoint = getenv("HF_ENDPOINT"), *scheme_end = strstr(word, "://");
    if (string_starts_with(word, "hf://") ||
        (endpoint && *endpoint && string_starts_with(word, endpoint)))
        return true;
    const char *host = scheme_end ? scheme_end + strlen("://") : word;
    host += strncasecmp(host, "www.", strlen("www.")) ? 0 : strlen("www.");
    return strncasecmp(host, "hf.co/", strlen("hf.co/")) == 0 ||
           strncasecmp(host, "huggingface.co/", strlen("huggingface.co/")) == 0;
}

static bool has_id_form(const char *word) {
    size_t owner = strspn(word, LETTERS DIGITS "-_");
    const char *name = word + owner + 1;
    return owner > 0 && word[owner] == '/' && base_size(name) > 0 &&
           (int)strspn(name, LETTERS DIGITS "-_.") == base_size(name) && strpbrk(word, LETTERS);
}

/* It has a size, as Qwen3-4B and llama3.2:1b have; or an owner, and a hyphen and a digit or a tag.
 */
static bool is_like_a_model(const char *word) {
    const char *name = without_owner(word);
    for (const char *at = name; (at = strpbrk(at, "-:")); at++) {
        size_t digits = strspn(at + 1, DIGITS ".");
        if (at > name && isalpha((unsigned char)*name) && digits && at[1 + digits] &&
            strchr("bBM", at[1 + digits]) && !isalnum((unsigned char)at[2 + digits]))
            return true;
    }
    return has_id_form(word) &&
           (name[base_size(name)] || (strchr(name, '-') && strpbrk(name, DIGITS)));
}

/* Ollama's names for models: a family and a version, as in llama3.2 and deepseek-r1. */
static bool is_like_a_family(const char *word) {
    static const char *const families[] = {"llama", "qwen",   "gemma",   "phi",       "mistral",
                                           "glm",   "smollm", "granite", "deepseek-", "gpt-oss"};
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        size_t size = strlen(families[i]);
        if (strncasecmp(word, families[i], size) == 0 &&
            (strchr(families[i], '-') || (word[size] && strchr(DIGITS ":", word[size]))))
            return !word[strspn(word, LETTERS DIGITS "-_.:")] && !string_ends_with(word, ":");
    }
    return false;
}

static bool is_known(const survey *found, const char *word) {
    return found->is_listed || found->owners == 1 || is_hub_link(word) ||
           string_ends_with(word, ".gguf");
}

bool model_names_is_plain(const char *word) {
    if (!*word || strlen(word) >= MAX_NAME_BYTES || strpbrk(word, " \t\n"))
        return false;
    survey found = look_up(word);
    return is_model_path(word) || is_known(&found, word) ||
           (has_id_form(word) && is_like_a_model(word) && !file_exists(word));
}

static bool keeps_waiting(void *deadline, const char *file, uint64_t done, uint64_t total) {
    if (done) /* the hub has it */
        *(double *)deadline = 0;
    progress_show(NULL, file, done, total);
    return *(double *)deadline == 0 || system_seconds() < *(double *)deadline;
}

/* One that is gated, or that ingle cannot run, is there too, and its load will say so. */
static bool is_on_hub(const char *word, double patience, ingle_error *error) {
    double deadline = is_like_a_model(word) ? 0 : system_seconds() + patience;
    ingle_model_options options = {
        .progress = keeps_waiting, .on_notice = progress_notice, .user = &deadline};
    console_status("Looking up %s", word);
    bool found = ingle_inspect(word, &options, &(ingle_model_info){0}, error);
    console_clear_status();
    if (!found && error->status == INGLE_ERROR_CANCELLED)
        return error_set(error, INGLE_ERROR_NETWORK, "the hub did not say whether it has %s", word);
    if (!found && error->status == INGLE_ERROR_NETWORK)
        return strstr(error->message, "is gated") != NULL;
    return found || error->status != INGLE_ERROR_NOT_FOUND;
}

word_meaning model_names_judge(const char *word, ingle_error *error) {
    if (!*word || strlen(word) >= MAX_NAME_BYTES || strchr(word, '\n'))
        return WORD_PROMPT;
    if (is_model_path(word))
        return WORD_MODEL;
    if (strpbrk(word, " \t"))
        return WORD_PROMPT;
    survey found = look_up(word);
    if (is_known(&found, word))
        return WORD_MODEL;
    error_write(error, INGLE_ERROR_NOT_FOUND, "%s model that `ingle list` shows is named %s",
                found.owners ? "more than one" : "no", word);
    bool may_be_id = has_id_form(word) && !file_exists(word);
    const char *name = without_owner(word);
    bool is_short = name - word <= SHORT_PART_BYTES + 1 && strlen(name) <= SHORT_PART_BYTES;
    if (may_be_id &&
        is_on_hub(word, is_short ? SHORT_PATIENCE_SECONDS : HUB_PATIENCE_SECONDS, error))
        return WORD_MODEL;
    bool is_near = *found.nearest && !is_short && (may_be_id || name == word);
    bool may_be_meant = may_be_id || (name > word && strchr("/.~", *word) &&
                                      (file_is_folder(word) || !file_exists(word)));
    /* What would download the default model must plainly be words, as "and/or" is. */
    if (found.owners || is_like_a_model(word) || is_like_a_family(word) ||
        (is_near && strpbrk(word, DIGITS "-_")) ||
        (may_be_meant && !is_short && !found.has_default)) {
        add_suggestion(&found, error);
        return WORD_UNCLEAR;
    }
    if (is_near)
        console_note(STYLE_NOTICE, "'%s' is taken as the prompt. Did you mean the model %s?", word,
                     found.nearest);
    else if (may_be_meant)
        console_note(STYLE_NOTICE, "No model '%s' was found, so that is the prompt for %s.", word,
                     INGLE_DEFAULT_MODEL);
    return WORD_PROMPT;
}
