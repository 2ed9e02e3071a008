/* The names of a packed module's tensors. Errors are sticky, as in checkpoint.h. */
#pragma once

#include "checkpoint/packed.h"

/* Each list ends with a NULL. */
#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})
#define SCALE_NAMES \
    NAMES("weight_scale", "weight_scale_inv", "scales", "scale", "scale_inv", "qscale_weight")

static inline bool has_type(const tensor *found, const char *type) {
    return strcmp(found->type, type) == 0;
}

static inline bool is_floats(const tensor *found) {
    return has_type(found, "F32") || has_type(found, "F16") || has_type(found, "BF16");
}

/* The first of the module's tensors that it has, or NULL. */
const tensor *packed_find_any(const checkpoint *source, const char *module, bool is_stack,
                              const char *const *names);

/* Refuses any tensor of the module that has `part` in its suffix, is not among `used`, and may
 * change the result. The first of `used` is the codes. */
void packed_refuse_unused(checkpoint *source, const char *module, const tensor *const *used,
                          size_t used_count, const char *part);
