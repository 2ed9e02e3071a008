/* Divides a device's memory between the weights, a step's scratch space and the KV cache. */
#pragma once

#include "api/draft.h"
#include "engine/scheduler.h"
#include "models/senses.h"

/* Chooses the limits, and fills in info's context and its sizes of memory. If the model does not
 * fit, fails with INGLE_ERROR_MEMORY, having filled in all but context and cache_bytes. A draft
 * model gets limits with as many pages as the other's, and counts towards each size. `half` may be
 * NULL. */
bool sizing_choose(backend *device, const program *code, const senses *half, draft_model *draft,
                   const ingle_model_options *options, ingle_model_info *info, step_limits *limits,
                   ingle_error *error);

/* A first guess at the time that rows will take. */
scheduler_pace sizing_pace(const backend *device, const ingle_model_info *info);

/* How much of a device's memory a model may take. */
uint64_t sizing_allowed_bytes(const ingle_model_options *options, uint64_t memory_bytes);
/* The same of an open device, whatever budget the model shares. */
uint64_t sizing_room(const ingle_model_options *options, const backend *device);
