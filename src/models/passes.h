/* Passes over a program that a family has built. Errors are sticky, as in builder.h. */
#pragma once

#include "checkpoint/lora/set.h"
#include "models/builder.h"

/* Adds the LORA ops, unless the set is merged, and refuses what is left over. Adapter i of the set
 * is i + 1 to a step, or 0 if it has no name. Returns the bytes that it adds to the weights. It
 * comes before the other passes. */
uint64_t pass_adapt(const builder *build, const adapter_set *set);

/* Puts a PERMUTE before each op whose weights have an input_order. */
void pass_order_inputs(program *code, checkpoint *source);

/* Makes a MATMUL_SWIGLU store its values and then its gates, in a buffer that grows to hold both.
 * Returns the GATE that must follow it. Its output is the end of a buffer. */
op pass_split_gate(program *code, op *matmul);
