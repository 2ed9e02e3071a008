/* The models that Ollama has downloaded, which are only ever read:
 *
 *   manifests/HOST/OWNER/NAME/TAG   a model's layers, each with its type, size and digest
 *   blobs/sha256-HASH               a layer's bytes: the GGUF, a template, settings and so on
 */
#pragma once

#include "base/json.h"
#include "hub/entries.h"

#define OLLAMA "Ollama"

/* Those in OLLAMA_MODELS; without it, the user's own and then the Linux service's. */
void ollama_list(entry_list *list);

/* Whether a file lies where a manifest does, in any store. */
bool ollama_is_manifest(const char *path);

/* Finds the GGUF. Unless `modelfile` is NULL, it gets an object (json_object_put) with those that
 * the model has of "template", "system", "renderer", "params", "messages" and "projector",
 * which is a path. */
bool ollama_open(const char *manifest, hub_path *weights, json_object **modelfile,
                 ingle_error *error);
