/* Some of a program's ops as a program of their own. */
#pragma once

#include "program/step.h"

/* Makes ops `first` to `end` - 1 a program, which borrows their weights and constants, and has only
 * the KV caches and states that they use. Buffers keep their numbers. Those that earlier ops wrote
 * become inputs, and those that later ops need become outputs, under names that all slices agree
 * on. So slices that run in turn on one step do the work of the whole.
 *
 * A KV_WRITE goes to every slice that attends to what it stores, and to no other. Free the slice
 * even after a failure. */
bool program_slice(const program *code, size_t first, size_t end, program *slice,
                   ingle_error *error);

/* Leaves out the pools that a program has no use for. */
step_limits program_limits(const program *code, step_limits limits);

/* Of any KV cache; or 0. */
int32_t program_longest_window(const program *code);

enum { OP_VIEWS = 4 };

/* What one of a program's ops needs in a slice: its output, its inputs, and what an ATTEND's
 * KV_WRITE stores. */
typedef struct op_views {
    view items[OP_VIEWS];
} op_views;

op_views program_views(const program *code, const op *source);

/* Whether the ops from `first` on need a buffer. */
bool program_needs(const program *code, size_t first, int32_t buffer);
