/* What a Whisper has in place of an engine. */
#pragma once

#include "audio/mel.h"
#include "speech/batcher.h"

typedef struct transcriber {
    backend *encoder; /* the model's own device runs the decoder */
    batcher *windows;
    mel_bank *bank;
    speech_rules rules;
} transcriber;

/* As placement_choose, for both programs. Sets the model's device, `speech` and sizes. */
bool transcriber_place(ingle_model *model, const ingle_model_options *options, bool only_sizes,
                       ingle_error *error);
/* Once the model's tokenizer has been loaded too. */
bool transcriber_start(ingle_model *model, const char *folder, ingle_error *error);
void transcriber_free(transcriber *self);
