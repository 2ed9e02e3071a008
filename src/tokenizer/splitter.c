#include "tokenizer/splitter.h"

#include "base/memory.h"
#include "tokenizer/unicode.h"

static const char *const behaviors[] = {"Isolated",       "Removed",    "MergedWithPrevious",
                                        "MergedWithNext", "Contiguous", NULL};

static splitter_step *add_step(splitter *rules, splitter_step step) {
    rules->steps[rules->count] = step;
    return &rules->steps[rules->count++];
}

static splitter_step *add_cut(splitter *rules, pattern delimiter, split_behavior behavior) {
    return add_step(rules, (splitter_step){SPLITTER_CUT, delimiter, behavior});
}

/* Keeps each match of a built-in expression as a word, and drops the rest. */
static bool add_words(splitter *rules, const char *expression, ingle_error *error) {
    splitter_step *step = add_cut(rules, (pattern){0}, SPLIT_REMOVED);
    step->invert = true;
    return pattern_compile(&step->delimiter, (slice){expression, strlen(expression)},
                           DIALECT_ONIGURUMA, error);
}

static bool read_behavior(splitter_step *step, const json_object *settings, ingle_error *error) {
    int choice = SPLIT_ISOLATED;
    bool ok = settings_choice(settings, "behavior", behaviors, &choice, error);
    step->behavior = (split_behavior)choice;
    return ok;
}

static bool add_bytes(splitter *rules, ingle_error *error) {
    for (int i = 0; i < rules->count; i++)
        if (rules->steps[i].kind == SPLITTER_BYTES)
            return error_set(error, INGLE_ERROR_UNSUPPORTED, "a second ByteLevel is not supported");
    add_step(rules, (splitter_step){SPLITTER_BYTES});
    return true;
}

static void add_prefix(splitter *rules, slice text, prepend_scheme scheme) {
    if (scheme != PREPEND_NEVER)
        add_step(rules, (splitter_step){SPLITTER_PREFIX, .text = text,
                                        .only_first = scheme == PREPEND_FIRST});
}

static bool read_byte_level(splitter *rules, const json_object *settings, ingle_error *error) {
    static const char gpt2_words[] =
        "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";
    bool add_prefix_space = true, use_regex = true;
    if (!settings_flag(settings, "add_prefix_space", &add_prefix_space, error) ||
        !settings_flag(settings, "use_regex", &use_regex, error))
        return false;
    if (add_prefix_space)
        add_prefix(rules, (slice){" ", 1}, PREPEND_ALWAYS);
    return (!use_regex || add_words(rules, gpt2_words, error)) && add_bytes(rules, error);
}

static bool read_metaspace(splitter *rules, const json_object *settings, ingle_error *error) {
    slice space;
    prepend_scheme scheme;
    bool split = true;
    if (!settings_metaspace(settings, &space, &scheme, error) ||
        !settings_flag(settings, "split", &split, error))
        return false;
    add_step(rules, (splitter_step){SPLITTER_SPACES, .text = space});
    add_prefix(rules, space, scheme);
    if (split)
        add_cut(rules, (pattern){.literal = space}, SPLIT_WITH_NEXT);
    return true;
}

static bool read_step(splitter *rules, const json_object *settings, ingle_error *error) {
    if (settings_is(settings, "ByteLevel"))
        return read_byte_level(rules, settings, error);
    if (settings_is(settings, "Metaspace"))
        return read_metaspace(rules, settings, error);
    if (settings_is(settings, "Whitespace"))
        return add_words(rules, "[\\w\\u200C\\u200D]+|[^\\w\\u200C\\u200D\\s]+", error);
    if (settings_is(settings, "WhitespaceSplit"))
        return add_words(rules, "\\S+", error);
    if (settings_is(settings, "BertPreTokenizer")) {
        add_cut(rules, (pattern){unicode_is_space}, SPLIT_REMOVED);
        add_cut(rules, (pattern){unicode_is_punctuation}, SPLIT_ISOLATED);
        return true;
    }
    splitter_step *step = add_cut(rules, (pattern){0}, SPLIT_REMOVED);
    if (settings_is(settings, "CharDelimiterSplit"))
        return settings_character(settings, "delimiter", &step->delimiter.literal, error);
    if (settings_is(settings, "Split"))
        return read_behavior(step, settings, error) &&
               settings_flag(settings, "invert", &step->invert, error) &&
               pattern_read(&step->delimiter, settings, error);
    if (settings_is(settings, "Punctuation")) {
        step->delimiter.test = unicode_is_punctuation;
        return read_behavior(step, settings, error);
    }
    if (settings_is(settings, "Digits")) {
        bool individual = false;
        bool ok = settings_flag(settings, "individual_digits", &individual, error);
        step->delimiter.test = unicode_is_numeral;
        step->behavior = individual ? SPLIT_ISOLATED : SPLIT_CONTIGUOUS;
        return ok;
    }
    return settings_refuse(settings, error);
}

bool splitter_read_piece_normalizer(splitter *rules, const json_object *settings,
                                    ingle_error *error) {
    static const char *const matches[] = {"only_space", "any_unicode", NULL};
    if (!settings)
        return true;
    if (!json_get_string(settings, "type"))
        return error_set(error, INGLE_ERROR_FORMAT, "it lacks its \"type\"");
    slice space = {" ", 1};
    prepend_scheme scheme = PREPEND_ALWAYS;
    if (settings_is(settings, "Metaspace")) {
        int takes_any = 0;
        if (!settings_metaspace(settings, &space, &scheme, error) ||
            !settings_choice(settings, "whitespace_match", matches, &takes_any, error))
            return false;
        add_step(rules,
                 (splitter_step){takes_any ? SPLITTER_GAPS : SPLITTER_SPACES, .text = space});
    } else if (!settings_is(settings, "PrefixSpace")) {
        return settings_refuse(settings, error);
    }
    add_prefix(rules, space, scheme);
    return true;
}

bool splitter_read(splitter *rules, const json_object *settings, bool byte_level,
                   ingle_error *error) {
    settings_steps steps = {0};
    bool ok = settings_flatten(settings, "pretokenizers", &steps, error);
    for (int i = 0; ok && i < steps.count; i++)
        ok = read_step(rules, steps.items[i], error);
    return ok && (!byte_level || add_bytes(rules, error));
}

bool splitter_isolate(splitter *rules, const char *expression, ingle_error *error) {
    return pattern_compile(&add_cut(rules, (pattern){0}, SPLIT_ISOLATED)->delimiter,
                           (slice){expression, strlen(expression)}, DIALECT_ONIGURUMA, error);
}

void splitter_free(splitter *rules) {
    for (int i = 0; i < rules->count; i++)
        pattern_free(&rules->steps[i].delimiter);
}

/* Each step hands its pieces straight to the next, so no list of pieces is ever built. */
static bool run_from(splitter_job *job, int index, slice text, size_t first_size);

static bool pass_on(splitter_job *job, int index, slice text, size_t first_size,
                    pattern_span part) {
    return run_from(job, index + 1, (slice){text.data + part.start, part.end - part.start},
                    first_size - MIN(first_size, part.start));
}

static bool joins(split_behavior behavior, bool after_delimiter, bool is_delimiter) {
    switch (behavior) {
    case SPLIT_WITH_PREVIOUS:
        return is_delimiter && !after_delimiter;
    case SPLIT_WITH_NEXT:
        return after_delimiter && !is_delimiter;
    case SPLIT_CONTIGUOUS:
        return after_delimiter == is_delimiter;
    default:
        return false;
    }
}

static bool cut(splitter_job *job, int index, slice text, size_t first_size) {
    const splitter_step *step = &job->rules->steps[index];
    pattern_search search = pattern_begin(&step->delimiter, text, &job->patterns);
    pattern_span piece = {0}, span;
    bool ok = true, after_delimiter = false;
    while (ok && pattern_next(&search, &span)) {
        bool is_delimiter = span.is_match != step->invert;
        if (is_delimiter && step->behavior == SPLIT_REMOVED)
            continue;
        if (!joins(step->behavior, after_delimiter, is_delimiter)) {
            ok = pass_on(job, index, text, first_size, piece);
            piece.start = span.start;
        }
        piece.end = span.end;
        after_delimiter = is_delimiter;
    }
    return pattern_end(&search, job->error) && ok && pass_on(job, index, text, first_size, piece);
}

/* Appends the text as a SPACES or BYTES step spells it. */
static void respell(const splitter_step *step, const char *text, size_t size, buffer *out) {
    char *room = buffer_extend(out, size * (step->kind == SPLITTER_BYTES ? 2 : step->text.size));
    if (!room)
        return;
    for (size_t i = 0; i < size; i++) {
        if (step->kind == SPLITTER_BYTES && (text[i] <= ' ' || text[i] > '~')) {
            room += utf8_encode(unicode_from_byte((uint8_t)text[i]), room);
        } else if (text[i] == ' ') {
            memcpy(room, step->text.data, step->text.size);
            room += step->text.size;
        } else {
            *room++ = text[i];
        }
    }
    buffer_truncate(out, (size_t)(room - out->data));
}

static void close_gaps(slice gap, slice text, buffer *out) {
    for (size_t at = 0; at < text.size;) {
        size_t start = unicode_skip_spaces(text.data, at, text.size);
        if (start == text.size)
            break;
        if (at && start > at &&
            !slice_starts_with((slice){text.data + start, text.size - start}, gap))
            buffer_add(out, gap.data, gap.size);
        at = start;
        unicode_next(text.data, &at);
        buffer_add(out, text.data + start, at - start);
    }
}

static bool run_from(splitter_job *job, int index, slice text, size_t first_size) {
    if (!text.size)
        return true;
    if (index == job->rules->count)
        return job->take_word(job->user, text);
    const splitter_step *step = &job->rules->steps[index];
    if (step->kind == SPLITTER_CUT)
        return cut(job, index, text, first_size);
    buffer *out = &job->outputs[index];
    buffer_truncate(out, 0);
    if (step->kind == SPLITTER_PREFIX) {
        if (slice_starts_with(text, step->text) || (step->only_first && !first_size))
            return run_from(job, index + 1, text, first_size);
        buffer_add(out, step->text.data, step->text.size);
        buffer_add(out, text.data, text.size);
        first_size += first_size ? step->text.size : 0;
    } else if (step->kind == SPLITTER_GAPS) {
        close_gaps(step->text, text, out);
        first_size = MIN(first_size, 1);
    } else {
        size_t head = MIN(first_size, text.size);
        if (head)
            respell(step, text.data, head, out);
        first_size = out->size;
        respell(step, text.data + head, text.size - head, out);
    }
    return out->failed ? error_memory(job->error)
                       : run_from(job, index + 1, (slice){out->data, out->size}, first_size);
}

bool splitter_run(splitter_job *job, slice text, size_t first_size) {
    return run_from(job, 0, text, first_size);
}

void splitter_job_free(splitter_job *job) {
    for (int i = 0; i < job->rules->count; i++)
        buffer_free(&job->outputs[i]);
    pattern_scratch_free(&job->patterns);
}
