/* The part of a checkpoint that turns a recording into features. Samples become frames on the host.
 * Strided convolutions shorten those, each as a program whose rows are its unfolded windows. The
 * last program, the body, has a row for each token. */
#pragma once

#include "audio/mel.h"
#include "models/senses.h"

#define PORT_FRAMES "frames"

enum { AUDIO_MAX_CONVOLUTIONS = MEDIA_MAX_STAGES - 1, AUDIO_KERNEL_SIDE = 3 };

typedef enum frame_kind {
    FRAMES_OF_SAMPLES, /* `bands` samples each */
    FRAMES_AS_WHISPER,
    FRAMES_AS_USM, /* the logarithms of mel bands, in windows that start half their size early */
} frame_kind;

/* Keys for each distance, which are a matrix's products with sinusoids. */
typedef struct relative_keys {
    const weight *matrix;
    float *terms; /* as in op_nearby */
    int32_t rows;
    int32_t origin; /* the sinusoids' position at distance 0. A negative one has no key */
    float scale;
} relative_keys;

typedef struct audio_tower {
    frame_kind frames;
    int32_t bands;
    mel_settings mel;
    float input_scale, floor; /* FRAMES_AS_USM */

    int32_t convolutions;
    int32_t channels[AUDIO_MAX_CONVOLUTIONS + 1]; /* before each, and after the last */
    /* Kernels are [band][time], and the body's rows [channel][band]. Otherwise the reverse. */
    bool bands_come_first;
    int32_t chunk_frames; /* are convolved on their own, the last padded to the size of the first */
    int32_t step_chunks;  /* see one another, and no others */
    bool has_positions;   /* within a chunk, as sinusoids */

    program stages[MEDIA_MAX_STAGES];
    relative_keys *keys;
    int32_t key_count;
    bool has_keys; /* their terms have been computed */
} audio_tower;

/* After a convolution. */
static inline int32_t audio_halve(int32_t size, int32_t times) {
    return (size + (1 << times) - 1) >> times;
}

/* ---- frames.c -------------------------------------------------------------------------------- */

int32_t audio_count_frames(const audio_tower *self, size_t sample_count);
/* Returns them all (free), as [frame][band]. */
float *audio_make_frames(const audio_tower *self, const media_item *clip, ingle_error *error);
/* The sines of a position, and then the cosines. */
void audio_write_sinusoids(int32_t position, int32_t width, float *row);

/* ---- encoding.c ------------------------------------------------------------------------------ */

int32_t audio_count_rows(const audio_tower *self, size_t sample_count);
step_limits audio_limits(const audio_tower *self, int32_t stage);
/* Reads the weights that constants are made from. Call it before a stage is compiled. */
bool audio_prepare(audio_tower *self, ingle_error *error);
/* Fills the start of each row of features[rows][feature_width]. */
bool audio_encode(const audio_tower *self, const media_item *clip, stage_runners where,
                  float *features, int32_t feature_width, ingle_error *error);

/* ---- blocks.c, and the families -------------------------------------------------------------- */

struct tower;

/* Starts the next program, and returns its input. */
view audio_begin_stage(struct tower *self, int32_t width);
void audio_end_stage(struct tower *self, view result);
/* Starts a stage with a convolution of stride 2, and returns its result. */
view audio_convolve(struct tower *self, const char *module, int32_t channels, bool bias);
/* Starts the body, whose input is the last convolution's result. */
view audio_begin_body(struct tower *self);
/* Refuses the settings of a feature extractor that ingle does not follow. */
void audio_check_settings(struct tower *self);

void gemma4_audio_build(struct tower *self);
void gemma4_unified_audio_build(struct tower *self);
void qwen3_omni_audio_build(struct tower *self);
