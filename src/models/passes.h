/* Passes over a program that a family has built. Errors are sticky, as in builder.h. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "program/program.h"

/* Puts a PERMUTE before each op whose weights have an input_order. */
void pass_order_inputs(program *code, checkpoint *source);

/* Makes a MATMUL_SWIGLU store its values and then its gates, in a buffer that grows to hold both.
 * Returns the GATE that must follow it. Its output is the end of a buffer. */
op pass_split_gate(program *code, op *matmul);
