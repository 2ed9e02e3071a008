/* Weights as floats, for uses that their own formats cannot serve. Errors are sticky, as in
 * checkpoint.h. */
#pragma once

#include "checkpoint/checkpoint.h"

/* The values of `from`, which are exact in f32. If it is a module with an input_order, that is
 * undone. */
const weight *view_widen(checkpoint *source, const weight *from, float_type type);

/* Readies modules for view_stack. If repacking has left them in different formats, or their inputs
 * would need reordering, all become f32. */
void view_make_alike(checkpoint *source, const weight **modules, int32_t count);

/* Experts whose columns are out of order need not become floats if all gates and ups have one
 * order, since each down's can be given to their rows. Then this changes the modules so, and sets
 * *order to that of the gates and ups. Otherwise it returns false. */
bool view_align_experts(checkpoint *source, const weight **gates, const weight **ups,
                        const weight **downs, int32_t count, const int32_t **order);
