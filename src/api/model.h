/* Inside an ingle_model. Once it is loaded, nothing here changes but rules.arranged and `encoder`.
 */
#pragma once

#include "api/disk_cache.h"
#include "api/draft.h"
#include "api/loras.h"
#include "api/reader.h"
#include "api/sensing.h"
#include "backend/backend.h"
#include "chat/prompt.h"
#include "engine/request.h"
#include "models/model.h"
#include "models/senses.h"

struct ingle_model {
    ingle_model_info info;
    char *folder;
    request_rules rules;
    bool has_sampling_settings; /* reaches `info` once both loading threads are done */
    chat_format *format;        /* or NULL */
    /* Reported on use, since a model can do other things without a tokenizer or a pooling. */
    ingle_error tokenizer_fault;
    ingle_error pooling_fault;
    ingle_error template_fault; /* only with text_only */
    senses *senses;             /* the network's, if there is one; or NULL, for this reason: */
    ingle_error senses_fault;

    /* NULL with text_only. */
    model_network *network;
    pair_format pairs;
    lora_list loras;
    backend *device;
    draft_model draft;
    sensing encoder;
    model_disk disk;
    engine *core;
    struct transcriber *speech; /* in its place, or NULL */
    struct profiler *profile;   /* or NULL */
};

/* Each of these fails with an error that says what is lacking. */
bool api_has_tokenizer(const ingle_model *model, ingle_error *error);
bool api_has_engine(const ingle_model *model, ingle_error *error);
