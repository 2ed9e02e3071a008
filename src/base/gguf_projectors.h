/* A GGUF model's encoder of images is a file of its own, its projector, with "mmproj" in its name.
 * It lies in the model's folder; or above that, if the folder is named for a quantization. */
#pragma once

#include "base/gguf.h"

bool gguf_projector_is_name(const char *name);
/* Such as "qwen3vl_merger"; "" if the file has no encoder of images. */
const char *gguf_projector_type(const gguf_file *projector);
/* Whether the architecture is one whose models mostly have a projector. */
bool gguf_projector_is_usual(const gguf_file *model);
/* Refuses a projector of another family or width than the model's. */
bool gguf_projector_check(const gguf_file *model, const gguf_file *projector, ingle_error *error);

/* By names alone, the best in a repository for one of its models; or NULL. */
const char *gguf_projector_guess(const file_list *names, const char *model);
/* By names alone, the path of the best that is plausibly the model's (free); or NULL. */
char *gguf_projector_guess_beside(const char *model);
/* By their headers too (free). Fails with INGLE_ERROR_NOT_FOUND, and the reason, if none is surely
 * the model's. */
char *gguf_projector_find(const gguf_file *model, ingle_error *error);
