/* Whisper, as two programs that have the same KV caches. The encoder leaves in them the keys and
 * values of cross-attention, at the first `positions` of a sequence. The decoder's own follow. */
#pragma once

#include "models/builder.h"

#define WHISPER_PORT_FRAMES "frames"
#define WHISPER_PORT_POSITIONS "positions"
#define WHISPER_PORT_LOGITS "logits"

enum { WHISPER_STRIDE = 2 }; /* frames of features for each of the encoder's positions */

typedef struct whisper {
    program encoder;
    uint64_t encoder_bytes; /* of the weights */
    int32_t bands, hidden, vocab;
    int32_t positions; /* of the encoder */
    int32_t context;   /* of the decoder */
    int32_t frames_width;
    const float *encoder_positions; /* [positions][hidden], for the port */
    const float *decoder_positions; /* [context][hidden], likewise */
} whisper;

/* Builds the decoder as any family does, and sets build->speech. */
void whisper_build(builder *build);

/* Fills rows[positions][frames_width], for the port, from features[2 * positions][bands]. */
void whisper_lay_frames(const whisper *self, const float *features, float *rows);
