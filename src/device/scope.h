/* Which parts of the self-test to run. A kernel is compiled for each format of weights, and a model
 * has few of them, so each way to use a format is a part of its own. */
#pragma once

#include "device/probes.h"

/* A format's types, its groups, and its uses: a table, experts, and rows of four lengths. */
enum { SCOPE_TYPES = 3, SCOPE_GROUPS = 3, SCOPE_USES = 6 };
enum {
    SCOPE_OPS, /* the part with every op and the sampler */
    SCOPE_PARTS = 1 + FORMAT_COUNT * SCOPE_TYPES * SCOPE_GROUPS * SCOPE_USES,
};

typedef struct test_scope {
    bool has[SCOPE_PARTS];
} test_scope;

/* Adds the ops, and a matmul in each row of the formats' table. */
void scope_add_examples(test_scope *self);
/* Adds the ops, and the program's uses of weights. */
void scope_add_program(test_scope *self, const program *code);

int32_t scope_count(const test_scope *self);
/* Of any part but SCOPE_OPS. */
probe scope_probe(int32_t part);
