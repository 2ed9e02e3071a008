/* The flags that choose a model and set up its engine. */
#pragma once

#include "cli/flags.h"

/* Zeroed, it means the default model with default options. */
typedef struct model_settings {
    ingle_model_options options;
    const char *name;
    const char *rules[256];
    ingle_lora loras[INGLE_MAX_LORAS];
    bool picks_loras; /* the command can, so they keep their names */
} model_settings;

/* Tables for a model_settings. */
extern const flag model_flags[];     /* --model */
extern const flag weight_flags[];    /* adapters, the device, the context window and precisions */
extern const flag quantizer_flags[]; /* of those, --lora, --rule and --threads */
extern const flag tokenizer_flags[]; /* --tokenizer */
extern const flag template_flags[];  /* --chat-template */
extern const flag engine_flags[];    /* batch and cache sizes */

/* As flags_parse, for a command that takes the model as its one word too. */
bool model_parse_command(command_line *line, int argc, char **argv, model_settings *settings);

const char *model_name(const model_settings *settings);

/* As ingle_model_load and ingle_inspect, showing the progress of any download. */
ingle_model *model_load(const model_settings *settings, ingle_error *error);
bool model_inspect(const model_settings *settings, ingle_model_info *info, ingle_error *error);
