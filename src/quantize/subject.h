/* A model that is being quantized or measured: its text side, and its program, with no engine. */
#pragma once

#include "api/loras.h"
#include "models/model.h"

typedef struct subject {
    char *folder;
    ingle_model *text; /* or NULL */
    model_network *network;
    lora_list loras;
} subject;

/* One that only plans has its adapter merged; to floats, if it has text to be calibrated on. */
enum { SUBJECT_TEXT = 1, SUBJECT_ONLY_PLANS = 2 };

/* Downloads what is lacking. Close it even if this fails. */
bool subject_open(subject *self, const char *name, const ingle_model_options *options,
                  unsigned flags, ingle_error *error);
/* Adds any vision encoder's entries to the checkpoint's, so that they are written with them. */
bool subject_keep_encoder(model_network *network, ingle_error *error);
/* Call it after the work, whether that failed or not: it fails if the weights changed meanwhile. */
bool subject_check_files(const subject *self, ingle_error *error);
void subject_close(subject *self);
