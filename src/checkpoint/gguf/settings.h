/* A GGUF model's metadata, as the config.json of its family. */
#pragma once

#include "checkpoint/gguf/metadata.h"

/* Also fills in what it takes to undo the conversion. Release the config with json_object_put. */
bool gguf_read_settings(gguf_source *source, json_object **settings, ingle_error *error);

/* ---- For architectures.c --------------------------------------------------------------------- */

typedef struct gguf_architecture {
    const char *name;   /* general.architecture */
    const char *family; /* as a rule: config.json's model_type */
    void (*read)(metadata *self);
    bool is_encoder;
} gguf_architecture;

/* It ends with a NULL name. */
extern const gguf_architecture gguf_architectures[];

/* encoders.c */
void gguf_read_bert(metadata *self);
void gguf_read_nomic_bert(metadata *self);
void gguf_read_modern_bert(metadata *self);
void gguf_read_dense_modules(metadata *self);
void gguf_read_classifier(metadata *self);

/* What is assumed where the keys are absent. */
typedef struct rope_defaults {
    double theta;     /* 0 means 10000 */
    const char *type; /* of a scaling that has only a factor; NULL means linear */
    double factor;
    int32_t original_context;
    int32_t turned; /* 0 means the whole head */
} rope_defaults;

/* Fills in one of config.json's objects of rope_parameters, for heads of source->head_size. */
void gguf_read_rope(metadata *self, json_object *rope, rope_defaults defaults);
/* Writes layer_types from the sliding_window_pattern, where every so many layers by default one
 * sees everything. */
void gguf_read_window_pattern(metadata *self, const char *sliding_type, int32_t period,
                              int32_t slides[GGUF_MAX_LAYERS]);
