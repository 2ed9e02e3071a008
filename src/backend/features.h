/* What a back end says that it has. Whatever a program uses beyond that is refused by name, so a
 * new op, option or weight format runs only where someone has listed it. */
#pragma once

#include "program/program.h"

/* Lists are of names with spaces or commas between. */
typedef struct backend_features {
    /* NULL for an op that it lacks, or else that op's options: the fields that may be set, and the
     * values that its enums may have, spelled as in program.h. */
    const char *ops[OP_KIND_COUNT];
    const char *formats;   /* of weights, as format_name has them */
    bool has_every_format; /* in place of that list, as it only ever calls the table's decoders */
} backend_features;

#define EVERY_MASK "MASK_CAUSAL_AND_SPAN MASK_SPAN MASK_SEQUENCE radius distance_bias"
#define EVERY_ACTIVATION                                                               \
    ("ACTIVATION_SILU ACTIVATION_QUICK_GELU ACTIVATION_GELU_TANH ACTIVATION_GELU_ERF " \
     "ACTIVATION_CLAMP ACTIVATION_AFFINE")

/* Fails with INGLE_ERROR_UNSUPPORTED. `name` is the back end's. */
bool features_check(const backend_features *listed, const char *name, const program *code,
                    ingle_error *error);
