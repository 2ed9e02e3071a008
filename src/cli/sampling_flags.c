#include "cli/sampling_flags.h"

#include "base/memory.h"
#include "base/utf8.h"
#include "cli/console.h"
#include "cli/spelling.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static bool flag_seed(const flag *self, const char *value, void *field, ingle_error *error) {
    (void)self;
    struct sampling_seed *seed = field;
    char *end;
    errno = 0;
    *seed = (struct sampling_seed){true, strtoull(value, &end, 10)};
    bool is_number = isdigit((unsigned char)*value) && !*end && errno == 0;
    seed->given = is_number && seed->value != UINT32_MAX; /* which is llama.cpp's -1 */
    return is_number || strcmp(value, "-1") == 0 ||
           error_set(error, INGLE_ERROR_ARGUMENT,
                     "takes a whole number from 0 to %" PRIu64 ", or -1, not '%s'", UINT64_MAX,
                     value);
}

static bool flag_stop(const flag *self, const char *value, void *field, ingle_error *error) {
    (void)self;
    struct sampling_stops *stops = field;
    size_t size = strlen(value);
    if (size == 0 || size > INGLE_MAX_STOP_BYTES || utf8_valid_size(value, size) < size)
        return error_set(error, INGLE_ERROR_ARGUMENT, "takes 1 to %d bytes of UTF-8 text",
                         INGLE_MAX_STOP_BYTES);
    if (stops->count == INGLE_MAX_STOPS)
        return error_set(error, INGLE_ERROR_ARGUMENT, "may be given %d times at most",
                         INGLE_MAX_STOPS);
    stops->items[stops->count++] = value;
    return true;
}

static bool flag_bias(const flag *self, const char *value, void *field, ingle_error *error) {
    struct sampling_biases *biases = field;
    char *end;
    long long token = strtoll(value, &end, 10);
    double bias;
    if (!isdigit((unsigned char)*value) || token > INT32_MAX || *end != '=' ||
        !flag_number(self, end + 1, &bias, NULL))
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "takes a token id and a bias from %g to %g, such as 42=-5, not '%s'",
                         self->min, self->max, value);
    size_t at = 0;
    while (at < biases->count && biases->items[at].token != token)
        at++;
    if (at == SAMPLING_MAX_BIASES)
        return error_set(error, INGLE_ERROR_ARGUMENT, "may name %d tokens at most",
                         SAMPLING_MAX_BIASES);
    biases->items[at] = (ingle_token_value){(int32_t)token, (float)bias};
    biases->count += at == biases->count;
    return true;
}

#define SETTING(field) offsetof(sampling_settings, field)

const flag sampling_flags[] = {
    {"max-tokens", "N", flag_optional_integer, SETTING(max_tokens),
     "Cut the answer after N tokens, thinking included (default: -1, no limit)", -1, INT32_MAX,
     'n'},
    {"temperature", "X", flag_optional_number, SETTING(temperature),
     "Higher is more varied; 0 takes the likeliest token", 0, 100},
    {"top-k", "N", flag_optional_integer, SETTING(top_k), "Keep the N likeliest tokens; 0 is off",
     0, INT32_MAX},
    {"top-p", "X", flag_optional_number, SETTING(top_p),
     "Keep the likeliest tokens up to a total probability of X; 1 is off", 0, 1},
    {"min-p", "X", flag_optional_number, SETTING(min_p),
     "Keep tokens at least X times as likely as the likeliest; 0 is off", 0, 1},
    {"repetition-penalty", "X", flag_optional_number, SETTING(repetition_penalty),
     "Discourage tokens of the prompt and the answer so far; 1 is off", 0.01, 100},
    {"presence-penalty", "X", flag_optional_number, SETTING(presence_penalty),
     "Subtract X from tokens already in the answer", -2, 2},
    {"frequency-penalty", "X", flag_optional_number, SETTING(frequency_penalty),
     "Subtract X for each time a token is in the answer", -2, 2},
    {"logit-bias", "ID=X", flag_bias, SETTING(biases), "Add X to a token's logit; may be repeated",
     -100, 100},
    {"seed", "N", flag_seed, SETTING(seed), "Make the answer repeatable; -1 is random"},
    {"stop", "TEXT", flag_stop, SETTING(stops), "End the answer before TEXT; may be repeated"},
    {0},
};

static void override(float *setting, optional_number number) {
    if (number.given)
        *setting = (float)number.value;
}

ingle_request_options sampling_options(const sampling_settings *settings,
                                       const ingle_model *model) {
    ingle_request_options options;
    ingle_request_defaults(model, &options);
    ingle_sampling *sampling = &options.sampling;
    int32_t limit = (int32_t)settings->max_tokens.value;
    if (settings->max_tokens.given) /* so that a route's own default cannot pass for "no limit" */
        options.max_tokens = limit < 0 ? INT32_MAX : limit;
    if (settings->top_k.given)
        sampling->top_k = (int32_t)settings->top_k.value;
    override(&sampling->temperature, settings->temperature);
    override(&sampling->top_p, settings->top_p);
    override(&sampling->min_p, settings->min_p);
    override(&sampling->repetition_penalty, settings->repetition_penalty);
    override(&sampling->presence_penalty, settings->presence_penalty);
    override(&sampling->frequency_penalty, settings->frequency_penalty);
    sampling->has_seed = settings->seed.given;
    sampling->seed = settings->seed.value;
    sampling->logit_bias = settings->biases.items;
    sampling->logit_bias_count = settings->biases.count;
    if (settings->stops.count) {
        options.stop = settings->stops.items;
        options.stop_count = settings->stops.count;
    }
    return options;
}

/* ---- Changing them in a chat ----------------------------------------------------------------- */

const flag *sampling_find(const char *name, ingle_error *error) {
    spelling guess = {.typed = strcmp(name, "num-predict") == 0      ? "max-tokens"
                               : strcmp(name, "repeat-penalty") == 0 ? "repetition-penalty"
                                                                     : name};
    for (const flag *setting = sampling_flags; setting->name; setting++) {
        if (strcmp(setting->name, guess.typed) == 0)
            return setting;
        spelling_consider(&guess, setting->name);
    }
    if (guess.nearest)
        error_write(error, INGLE_ERROR_ARGUMENT, "unknown setting %s; did you mean %s?", name,
                    guess.nearest);
    else
        error_write(error, INGLE_ERROR_ARGUMENT, "unknown setting %s; /set lists them", name);
    return NULL;
}

bool sampling_set(sampling_settings *settings, const flag *setting, const char *value,
                  ingle_error *error) {
    sampling_settings changed = *settings;
    void *field = (char *)&changed + setting->offset;
    if (value && !setting->parse(setting, value, field, error))
        return error_set(error, INGLE_ERROR_ARGUMENT, "%s %s", setting->name, error->message);
    if (!value)
        memset(field, 0,
               setting->parse == flag_seed   ? sizeof changed.seed
               : setting->parse == flag_stop ? sizeof changed.stops
               : setting->parse == flag_bias ? sizeof changed.biases
                                             : sizeof(optional_number));
    *settings = changed;
    return true;
}

void sampling_show(const sampling_settings *settings, const flag *setting,
                   const ingle_model *model) {
    ingle_request_options options = sampling_options(settings, model);
    const ingle_sampling *now = &options.sampling;
    const struct {
        size_t offset;
        double value;
    } numbers[] = {{SETTING(temperature), now->temperature},
                   {SETTING(top_k), now->top_k},
                   {SETTING(top_p), now->top_p},
                   {SETTING(min_p), now->min_p},
                   {SETTING(repetition_penalty), now->repetition_penalty},
                   {SETTING(presence_penalty), now->presence_penalty},
                   {SETTING(frequency_penalty), now->frequency_penalty}};
    buffer shown = {0};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        if (numbers[i].offset == setting->offset)
            buffer_add_format(&shown, " %g", numbers[i].value);
    if (setting->offset == SETTING(max_tokens) && options.max_tokens >= 0 &&
        options.max_tokens < INT32_MAX)
        buffer_add_format(&shown, " %d", options.max_tokens);
    if (setting->parse == flag_seed && now->has_seed)
        buffer_add_format(&shown, " %" PRIu64, now->seed);
    for (size_t i = 0; setting->parse == flag_stop && i < options.stop_count; i++)
        buffer_add_format(&shown, " \"%s\"", options.stop[i]);
    for (size_t i = 0; setting->parse == flag_bias && i < now->logit_bias_count; i++)
        buffer_add_format(&shown, " %d=%g", now->logit_bias[i].token, now->logit_bias[i].value);
    console_note(STYLE_DIM, "%-19s%s", setting->name, shown.size ? shown.data : " none");
    buffer_free(&shown);
}
