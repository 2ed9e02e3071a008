/* Digests of what answers a batch, by which a run knows whether it may add to an output. They do
 * not change with a file's place or date, the device, or the size of the engine. */
#pragma once

#include "cli/batch_request.h"
#include "cli/model_flags.h"
#include "cli/sampling_flags.h"

uint32_t batch_identify_model(const ingle_model *model, const model_settings *loading);
uint32_t batch_identify_settings(const batch_rules *rules, const sampling_settings *sampling,
                                 const ingle_model *model);
