/* The pre-tokenizer: steps that cut text into the words within which tokens merge. */
#pragma once

#include "tokenizer/pattern.h"

/* What becomes of a delimiter. */
typedef enum split_behavior {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_WITH_PREVIOUS,
    SPLIT_WITH_NEXT,
    SPLIT_CONTIGUOUS,
} split_behavior;

/* Each step of the file becomes one to three of these. */
typedef struct splitter_step {
    enum { SPLITTER_CUT, SPLITTER_PREFIX, SPLITTER_SPACES, SPLITTER_GAPS, SPLITTER_BYTES } kind;
    pattern delimiter;       /* CUT */
    split_behavior behavior; /* CUT */
    bool invert;             /* CUT: the gaps are the delimiters */
    /* PREFIX adds it where it is missing; SPACES puts it for each space; GAPS drops whitespace, and
     * adds it where it is missing to each word but the first. */
    slice text;
    bool only_first; /* PREFIX: only at the start of the whole text */
} splitter_step;

enum { SPLITTER_MAX_STEPS = 3 * (SETTINGS_MAX_STEPS + 1) };

typedef struct splitter {
    splitter_step steps[SPLITTER_MAX_STEPS];
    int count;
} splitter;

/* `settings` may be NULL, and must outlive the splitter. Version 2 of the format has what comes
 * before the cuts in a "piece_normalizer", which is read first, and `byte_level` in the model. */
bool splitter_read_piece_normalizer(splitter *rules, const json_object *settings,
                                    ingle_error *error);
bool splitter_read(splitter *rules, const json_object *settings, bool byte_level,
                   ingle_error *error);
/* Adds a step that makes a word of each match, and of each gap. */
bool splitter_isolate(splitter *rules, const char *expression, ingle_error *error);
void splitter_free(splitter *rules);

/* One thread's use of a splitter. Zero the fields from `outputs` on. */
typedef struct splitter_job {
    const splitter *rules;
    bool (*take_word)(void *user, slice word); /* sets the error if it fails */
    void *user;
    ingle_error *error;
    buffer outputs[SPLITTER_MAX_STEPS];
    pattern_scratch patterns;
} splitter_job;

/* Gives each word to take_word; none is empty. The first `first_size` bytes of the text come from
 * the first character of the whole text. */
bool splitter_run(splitter_job *job, slice text, size_t first_size);
void splitter_job_free(splitter_job *job);
