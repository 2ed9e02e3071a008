/* A GGUF model's encoders of images and audio, as a checkpoint. Its config is in Hugging Face's
 * words, with the processor's settings under "image_processor". Its tensors are asked for by their
 * full names, and convolutions as flat matrices in PyTorch's order. */
#pragma once

#include "checkpoint/gguf/source.h"

/* `path` is the mmproj file's, or NULL to find that beside the model. */
checkpoint *projector_open(const char *model, const char *path, gguf_need need, ingle_error *error);
/* Call when an encoder has been built. Refuses its tensors that were not used. */
void projector_check_use(checkpoint *source, bool in_audio);

/* In place of source.h's. */
bool projector_has(const gguf_source *self, const char *name);
void projector_bind_matrix(checkpoint *source, const char *module, weight *matrix);
const weight *projector_vector(checkpoint *source, const char *name, tensor_shape shape);

/* DeepStack's merger after a layer has this tensor. */
#define PROJECTOR_DEEP_SIGN "v.deepstack.%d.fc1.weight"
