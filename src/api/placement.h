/* Choosing a device for a model, opening it, fitting the model to its memory, and compiling. */
#pragma once

#include "api/draft.h"
#include "models/senses.h"

typedef struct placement {
    const ingle_model_options *options;
    const program *code;
    ingle_model_info *info; /* the network's; gains the sizes of memory, and device_note */
    draft_model *draft;     /* NULL, or one that gets a second back end on the same device */
    const senses *senses;   /* NULL, or an encoder for which memory is set aside */
    bool has_files;         /* that experts could be left in */
    bool only_sizes;        /* nothing is compiled */
    bool keeps_limits;      /* the caller has set `limits`, which are only checked against memory */
    bool stays_whole;       /* on one device, which is the first of a list */
    uint64_t optional_bytes;        /* of weights that the caller can do without */
    const struct placement *beside; /* with keeps_limits: NULL, or a model that is already loaded */

    /* Results. The caller closes the devices, even after a failure. */
    backend *device;
    char device_name[64]; /* that opened it; or of a split, the one for an encoder */
    step_limits limits;
    backend_needs needs; /* unless only_sizes */
    bool is_overweight; /* it failed, as the device holds the model whole only without those weights
                         */
} placement;

/* "auto" takes the first GPU that can run the model, and otherwise the CPU. What a GPU has no room
 * for goes to further ones and to main memory. If the model does not fit, `info` is left as
 * sizing_choose leaves it. */
bool placement_choose(placement *self, ingle_error *error);
