/* The normalizer: steps that rewrite text before it is split. */
#pragma once

#include "tokenizer/charsmap.h"
#include "tokenizer/pattern.h"

/* Valid UTF-8, with the marks of each byte (MARK_USER and so on). */
typedef struct marked_text {
    const char *data;
    const uint8_t *marks;
    size_t size;
} marked_text;

typedef struct marked_buffer {
    buffer text, marks;
} marked_buffer;

/* Memory that one thread uses from text to text. Starts zeroed. */
typedef struct normalizer_scratch {
    marked_buffer outputs[2]; /* steps write to each in turn */
    struct normal_part *parts;
    size_t part_count, part_capacity;
    pattern_scratch patterns;
} normalizer_scratch;

typedef struct normalizer_step {
    enum {
        NORMALIZE_FORM,
        NORMALIZE_CASE,
        NORMALIZE_STRIP,
        NORMALIZE_PREPEND,
        NORMALIZE_REPLACE,
        NORMALIZE_DROP,
        NORMALIZE_BERT,
        NORMALIZE_MAP,
    } kind;
    bool compose, compatible;     /* FORM */
    bool left, right;             /* STRIP */
    slice content;                /* PREPEND, REPLACE */
    pattern sought;               /* REPLACE */
    bool (*drops)(uint32_t code); /* DROP */
    bool cleans, parts_chinese;   /* BERT */
    charsmap map;                 /* MAP */
} normalizer_step;

typedef struct normalizer {
    /* BertNormalizer becomes up to four, and normalizer_lower_first adds one. */
    normalizer_step steps[4 * SETTINGS_MAX_STEPS + 1];
    int count;
} normalizer;

/* `settings` may be NULL, and must outlive the normalizer. */
bool normalizer_read(normalizer *rules, const json_object *settings, ingle_error *error);
/* Puts a step that lowers the case before the others. Once only. */
void normalizer_lower_first(normalizer *rules);
void normalizer_free(normalizer *rules);

/* Replaces `text` with its normal form, which lasts until the scratch is next used. */
bool normalizer_apply(const normalizer *rules, marked_text *text, normalizer_scratch *scratch,
                      ingle_error *error);
void normalizer_scratch_free(normalizer_scratch *scratch);

/* The marks of a range of bytes, together. */
uint8_t marked_text_marks(marked_text text, size_t start, size_t end);

static inline marked_text marked_text_part(marked_text text, size_t start, size_t end) {
    return (marked_text){text.data + start, text.marks + start, end - start};
}
