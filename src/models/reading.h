/* What a model that reads whole texts needs of the host, beside its program. */
#pragma once

#include "models/readout.h"

/* What SUPPLY adds to each token's embedding: that of its position, and that of its type. */
typedef struct text_positions {
    const float *rows; /* [types][count][width], or NULL */
    int32_t types, count, width;
    /* RoBERTa's way: the first token has row `first`; and `padding`, unless it is negative, has the
     * row before that, and is not counted. */
    int32_t first, padding;
} text_positions;

/* Which hidden states a classifier reads. */
typedef enum classifier_input {
    CLASSIFIES_NOTHING,
    CLASSIFIES_FIRST,
    CLASSIFIES_MEAN,
    CLASSIFIES_LAST,
} classifier_input;

typedef struct text_reading {
    text_positions positions;
    readout head; /* a classifier's gives one logit */
    classifier_input classifies;
} text_reading;
