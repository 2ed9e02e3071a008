/* Cutting text into the matches of a pattern and the gaps between them. */
#pragma once

#include "tokenizer/regex_translate.h"

/* One of three kinds. A zeroed pattern is the empty literal. */
typedef struct pattern {
    bool (*test)(uint32_t code); /* each character that passes is a match */
    pcre2_code *expression;
    slice literal;
    bool has_jit;
} pattern;

/* Reads the member "pattern" of a step: {"String": ...} or {"Regex": ...}, which in version 2 of
 * the format holds {"pattern": ..., "syntax": ...}. */
bool pattern_read(pattern *target, const json_object *step, ingle_error *error);
bool pattern_compile(pattern *target, slice expression, regex_dialect syntax, ingle_error *error);
void pattern_free(pattern *target);

/* Memory that one thread's searches share. Starts zeroed. */
typedef struct pattern_scratch {
    pcre2_match_data *match;
    pcre2_match_context *context;
    pcre2_jit_stack *large_stack;
} pattern_scratch;

void pattern_scratch_free(pattern_scratch *scratch);

typedef struct pattern_span {
    size_t start, end;
    bool is_match; /* a match may be empty, and a gap may not */
} pattern_span;

typedef struct pattern_search {
    const pattern *sought;
    slice text;
    char *altered; /* a copy of the text with stand-ins, if it needs any */
    pattern_scratch *scratch;
    size_t done;        /* the spans so far end here */
    pattern_span match; /* the last one found */
    bool holds_match;   /* which has not been returned yet */
    int fault;          /* PCRE2's error code, or 0 */
} pattern_search;

/* The text must be valid UTF-8. */
pattern_search pattern_begin(const pattern *sought, slice text, pattern_scratch *scratch);
bool pattern_next(pattern_search *search, pattern_span *span);
/* Must follow every pattern_begin. Returns whether the search ran without a fault. */
bool pattern_end(pattern_search *search, ingle_error *error);
