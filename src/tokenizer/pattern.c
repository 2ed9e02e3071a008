#include "tokenizer/pattern.h"

#include "base/memory.h"
#include "tokenizer/unicode.h"

enum {
    LARGE_STACK_BYTES = 256 << 20, /* address space; touched only as it is used */
    /* Backtracking allowed for one match. */
    BASE_STEPS = 1000000,
    STEPS_PER_BYTE = 32,
};

bool pattern_compile(pattern *target, slice expression, regex_dialect syntax, ingle_error *error) {
    target->expression = regex_translate(expression, syntax, error);
    target->has_jit =
        target->expression && pcre2_jit_compile(target->expression, PCRE2_JIT_COMPLETE) == 0;
    return target->expression;
}

bool pattern_read(pattern *target, const json_object *step, ingle_error *error) {
    const json_object *source = json_get(step, "pattern");
    if (json_get(source, "String"))
        return settings_text(source, "String", &target->literal, error);
    static const char *const syntaxes[] = {"oniguruma", "fancy_regex", NULL};
    const char *key = "Regex";
    int syntax = DIALECT_ONIGURUMA;
    if (json_object_is_type(json_get(source, key), json_type_object)) {
        source = json_get(source, key);
        key = "pattern";
        syntax = DIALECT_RUST;
        if (!settings_choice(source, "syntax", syntaxes, &syntax, error))
            return false;
    }
    slice expression = {json_get_string(source, key)};
    if (expression.data)
        expression.size = (size_t)json_object_get_string_len(json_get(source, key));
    if (!expression.data || utf8_valid_size(expression.data, expression.size) < expression.size)
        return error_set(error, INGLE_ERROR_FORMAT, "\"pattern\" must hold a String or a Regex");
    return pattern_compile(target, expression, (regex_dialect)syntax, error);
}

void pattern_free(pattern *target) {
    pcre2_code_free(target->expression);
}

void pattern_scratch_free(pattern_scratch *scratch) {
    pcre2_match_data_free(scratch->match);
    pcre2_match_context_free(scratch->context);
    pcre2_jit_stack_free(scratch->large_stack);
}

/* Replaces the characters that PCRE2 may class differently from Oniguruma. */
static bool put_stand_ins(pattern_search *search) {
    slice text = search->text;
    for (size_t start = 0, end = 0; start < text.size; start = end) {
        uint32_t code = unicode_next(text.data, &end);
        uint32_t stand_in = code < 0x80 ? code : unicode_stand_in(code);
        if (stand_in == code)
            continue;
        if (!search->altered && !(search->altered = mem_copy(text.data, text.size, 1)))
            return false;
        utf8_encode(stand_in, search->altered + start);
    }
    if (search->altered)
        search->text.data = search->altered;
    return true;
}

pattern_search pattern_begin(const pattern *sought, slice text, pattern_scratch *scratch) {
    pattern_search search = {.sought = sought, .text = text, .scratch = scratch};
    if (!sought->expression)
        return search;
    if (!scratch->match)
        scratch->match = pcre2_match_data_create(1, NULL);
    if (!scratch->context)
        scratch->context = pcre2_match_context_create(NULL);
    if (!scratch->match || !scratch->context || !put_stand_ins(&search))
        search.fault = PCRE2_ERROR_NOMEMORY;
    return search;
}

static bool find_expression(pattern_search *search, size_t from, pattern_span *match) {
    pattern_scratch *scratch = search->scratch;
    uint64_t steps = BASE_STEPS + STEPS_PER_BYTE * (uint64_t)search->text.size;
    pcre2_set_match_limit(scratch->context, (uint32_t)MIN(steps, INT32_MAX));
    int status = (search->sought->has_jit ? pcre2_jit_match : pcre2_match)(
        search->sought->expression, (PCRE2_SPTR)search->text.data, search->text.size, from,
        PCRE2_NO_UTF_CHECK, scratch->match, scratch->context);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT && !scratch->large_stack &&
        (scratch->large_stack = pcre2_jit_stack_create(1 << 20, LARGE_STACK_BYTES, NULL))) {
        pcre2_jit_stack_assign(scratch->context, NULL, scratch->large_stack);
        return find_expression(search, from, match);
    }
    if (status < 0) {
        search->fault = status == PCRE2_ERROR_NOMATCH ? 0 : status;
        return false;
    }
    const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(scratch->match);
    *match = (pattern_span){bounds[0], bounds[1], true};
    return true;
}

static bool find(pattern_search *search, size_t from, pattern_span *match) {
    const pattern *sought = search->sought;
    slice text = search->text;
    if (sought->expression)
        return find_expression(search, from, match);
    if (sought->test) {
        for (*match = (pattern_span){from, from, true}; match->end < text.size;) {
            match->start = match->end;
            if (sought->test(unicode_next(text.data, &match->end)))
                return true;
        }
        return false;
    }
    const char *found = text.data + from;
    if (sought->literal.size)
        found = memmem(found, text.size - from, sought->literal.data, sought->literal.size);
    size_t start = found ? (size_t)(found - text.data) : 0;
    *match = (pattern_span){start, start + sought->literal.size, true};
    return found;
}

/* An empty match does not count where the last match ended. */
static bool find_next(pattern_search *search) {
    size_t from = search->match.end;
    bool follows_match = search->match.is_match;
    if (!find(search, from, &search->match))
        return false;
    if (!follows_match || search->match.end > from)
        return true;
    if (from == search->text.size)
        return false;
    unicode_next(search->text.data, &from);
    return find(search, from, &search->match);
}

bool pattern_next(pattern_search *search, pattern_span *span) {
    size_t size = search->text.size;
    if (search->fault || !size || search->done > size)
        return false;
    if (!search->holds_match && !find_next(search)) {
        *span = (pattern_span){search->done, size, false};
        search->done = SIZE_MAX;
        return !search->fault && span->start < size;
    }
    search->holds_match = search->done < search->match.start;
    *span = search->holds_match ? (pattern_span){search->done, search->match.start, false}
                                : search->match;
    search->done = span->end;
    return true;
}

bool pattern_end(pattern_search *search, ingle_error *error) {
    free(search->altered);
    if (search->fault == PCRE2_ERROR_NOMEMORY)
        return error_memory(error);
    return !search->fault ||
           error_set(error, INGLE_ERROR_LIMIT,
                     "the tokenizer's regular expression backtracks past its limit on this text");
}
