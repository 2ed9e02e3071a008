/* What the files that read a projector share. */
#pragma once

#include "checkpoint/gguf/metadata.h"
#include "checkpoint/gguf/ollama_encoder.h"

typedef enum conversion {
    AS_IT_WAS,
    BY_HEAD,   /* rows are shuffled as gguf_source.shuffle says */
    IN_THREE,  /* queries, keys and values are apart */
    IN_FRAMES, /* a kernel's second frame is a tensor of its own */
    PLANAR,    /* [pixel][channel] became [channel][pixel] */
    BY_AXIS,   /* [place][axis] became [axis][place] */
} conversion;

typedef struct projector_name {
    const char *ours, *stored; /* such an ending as ".bias" may follow both */
    conversion way;
} projector_name;

/* Outside the layers, with their roots; and within one, without "self_attn". */
extern const projector_name projector_audio_names[], projector_audio_layer_names[];

/* Innermost first. At least 1, as a missing tensor is refused when it is asked for. */
int64_t projector_size(const metadata *self, const char *name, int axis);

/* Writes audio_config if the file has an encoder that ingle knows, and returns its placeholder. */
const char *projector_read_audio(metadata *self);
