/* The self-test's material: short runs of ops on random weights, which share a program so that a
 * device is opened and compiled for only a few times. */
#pragma once

#include "program/program.h"

enum {
    PROBE_TOKENS = 64,    /* ids that the tables have rows for */
    PROBE_VOCAB = 5003,   /* of the sampler */
    PROBE_SUPPLIED = 144, /* floats of a row */
    PROBE_MERGED = 2,     /* rows */
    MAX_PROBES = 20,
};

typedef struct probe {
    char name[64]; /* reads well after "in" */
    /* Appends the ops, and returns their result, which has a row for each token, or is a MERGE's.
     */
    view (*add)(program *code, const struct probe *self);
    weight_format format;
    int32_t variant;
} probe;

/* Finds the probe of that index, unless it is past the last. */
typedef bool probe_list(size_t index, probe *found);
probe_list matmul_probes, attention_probes;

/* One use of a format. */
probe matmul_probe(weight_format format, int32_t columns);
probe table_probe(weight_format format);
probe experts_probe(weight_format format);

/* Whether it has only the commonest format. A software adapter takes seconds to compile each. */
bool probe_is_light(const probe *self);

/* Appends a head and SAMPLE. The logits are exact in any arithmetic, until they are capped. */
void probes_add_sampler(program *code, float soft_cap);
