/* Checks on the values in a packed module's small tensors. Errors are sticky, and name the tensor.
 * What is read is given back. */
#pragma once

#include "checkpoint/packed.h"

/* That they are finite, and not 0 if they are divisors. Not read if only sizes are wanted. */
bool packed_check_scales(checkpoint *source, const tensor *scales, packed_traits traits,
                         bool are_divisors);
/* That a weight_shape says so. Likewise. */
void packed_check_shape(checkpoint *source, const tensor *shape, int32_t rows, int32_t columns);

bool packed_is_filled_with(const tensor *found, uint8_t byte);

/* From a g_idx of I32, which gives each column's group: the columns, group by group. NULL if they
 * are in that order already. */
const int32_t *packed_read_order(checkpoint *source, const tensor *groups, int32_t columns,
                                 int32_t group);
