/* A checkpoint as a program. */
#pragma once

#include "checkpoint/lora/use.h"
#include "models/reading.h"
#include "program/draft_head.h"
#include "program/program.h"

typedef struct model_options {
    const char *quantize; /* NULL, or the format of scheme.h that float weights are rounded to */
    const char *const *rules;
    size_t rule_count;
    bool only_plans;  /* the checkpoint's entries get those formats, and the program does not */
    bool config_only; /* read no weight file: the sizes are those that config.json implies */
    int32_t layers;   /* 0, or how many of the first layers to keep */
    int32_t threads;  /* 0: one for each core */
    /* Nothing will run, so samples may show whether a tied head that is stored too is a copy. */
    bool only_sizes;
    const ingle_lora *loras; /* with local paths */
    size_t lora_count;
    lora_use lora_use;
    bool runs_media;        /* if there is an encoder, the program takes its features */
    const char *projector;  /* as for senses_open */
    bool runs_speech;       /* otherwise a Whisper can only be sized */
    bool drafts;            /* the program gets a draft head: this one, or else any MTP layer */
    const char *draft_head; /* a local path */
} model_options;

typedef struct model_network {
    program code;
    /* family to trained_context, less device; parameters; weight_bytes; quantize_note; lora_bytes;
     * sees_images */
    ingle_model_info info;
    struct checkpoint *source; /* keeps the weights' files mapped */
    bool lacks_head;           /* the embedding stands in for it, so the logits mean nothing */
    struct senses *senses;     /* or NULL; with config_only, it is text_only */
    ingle_error senses_fault;  /* why there is none, in words for a user who has sent an image */
    struct whisper *speech;    /* or NULL. `code` is then its decoder */
    draft_head_traits head;    /* its bytes are among info.weight_bytes */
    struct checkpoint *head_source; /* or NULL */
    bool head_is_inside;            /* its files are those of `source` */
    text_reading reading;
} model_network;

/* Whether the name is "shape:NAME", which stands for random weights and has no folder. */
bool model_is_shape(const char *name);

/* Whether a folder or a file holds a draft head, which is no model by itself. */
bool model_is_draft_head(const char *path);

/* Opens a folder, a GGUF file or a shape. Weights are mapped and checked, but not read, except to
 * compare a tied head that is stored too with the embedding. */
model_network *model_open(const char *folder, const model_options *options, ingle_error *error);
void model_close(model_network *network);

/* As checkpoint_check_files, for any encoder too. */
bool model_check_files(const model_network *network, ingle_error *error);

/* Fails if the network lacks its head. */
bool model_can_predict(const model_network *network, ingle_error *error);

/* Whether a folder or a file opens, even if it is named like a shape. With `config_only`, any index
 * of the weights stands in for them. */
bool model_check(const char *folder, const model_options *options, ingle_error *error);

/* Takes config.json's model_type. */
bool model_family_is_supported(const char *family);
/* Whether the model of a config.json has two-way attention; and whether it scores texts. */
bool model_is_encoder(const json_object *settings);
bool model_classifies(const json_object *settings);
