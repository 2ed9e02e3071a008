/* Which tensor of a GGUF model holds each of Hugging Face's, and in what way. */
#pragma once

#include "checkpoint/gguf/source.h"

/* Which rows of a fused tensor. The middle ones have as many after them. */
typedef enum row_share { ALL_ROWS, FIRST_ROWS, MIDDLE_ROWS, LAST_ROWS } row_share;

typedef enum stored_way {
    STORED_PLAINLY,
    STORED_BY_HEAD,      /* rows are shuffled as gguf_source.shuffle says */
    STORED_BY_EXPERT,    /* if fused, gguf_source.interleaves_experts applies */
    STORED_VALUES,       /* its last rows are DeltaNet's values, which may be tiled */
    STORED_VALUE_HEADS,  /* it has a row for each of their heads */
    STORED_RATES,        /* likewise, and each is -exp of ours */
    STORED_VALUE_INPUTS, /* its columns are the values */
    STORED_UNLESS_ONES,
} stored_way;

typedef struct gguf_origin {
    gguf_entry *entry; /* NULL if there is none */
    row_share share;
    stored_way way;
    int32_t layer;                    /* or -1 */
    char name[CHECKPOINT_NAME_BYTES]; /* within the layer: the entry's, or the usual one, or ours */
} gguf_origin;

gguf_origin gguf_find_origin(const gguf_source *self, const char *name);
