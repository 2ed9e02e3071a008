#include "hub/ollama.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "hub/name.h"

#include <errno.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#define REGISTRY "registry.ollama.ai/"
#define LIBRARY REGISTRY "library/"
#define LAYER_TYPE "application/vnd.ollama.image."
#define DIGEST_KIND "sha256:"

enum { NAME_DEPTH = 4, MAX_TEXT_BYTES = 16000000 };

/* ---- One manifest ---------------------------------------------------------------------------- */

typedef struct manifest {
    const char *path;
    int store_size; /* of the start of the path, with its slash */
    hub_path name;  /* as `ollama list` shows it */
    json_object *contents;
    hub_path weights;
    uint64_t bytes;
    bool is_elsewhere;
} manifest;

/* "HOST/OWNER/NAME/TAG" within the path, or NULL. */
static const char *find_name(const char *path) {
    static const char folder[] = "manifests/";
    size_t at = strlen(path);
    for (int slashes = 0; at && slashes < NAME_DEPTH;)
        slashes += path[--at] == '/';
    bool fits =
        at + 1 >= strlen(folder) && string_starts_with(path + at + 1 - strlen(folder), folder);
    return fits ? path + at + 1 : NULL;
}

bool ollama_is_manifest(const char *path) {
    return find_name(path) != NULL;
}

static hub_path with_colon(const char *name) {
    hub_path text = hub_path_format("%s", name);
    char *slash = strrchr(text.text, '/');
    if (slash)
        *slash = ':';
    return text;
}

static bool refuse_damage(const manifest *self, const char *what, ingle_error *error) {
    return error_set(error, INGLE_ERROR_FORMAT,
                     "Ollama's manifest %.500s %s; run `ollama pull %s`, or create the model again",
                     self->path, what, self->name.text);
}

/* A FIFO must not hang us. */
static bool read_text(const char *path, buffer *text, ingle_error *error) {
    int file = file_open_regular(path, error);
    return file >= 0 && close(file) == 0 && file_read_text(path, MAX_TEXT_BYTES, text, error);
}

static bool find_blob(const manifest *self, const json_object *layer, hub_path *blob,
                      ingle_error *error) {
    const char *digest = json_get_string(layer, "digest");
    if (!digest ||
        !(string_starts_with(digest, DIGEST_KIND) || string_starts_with(digest, "sha256-")) ||
        !hub_is_hash(digest + strlen(DIGEST_KIND), HUB_SHA256_DIGITS))
        return refuse_damage(self, "has a digest that is no SHA-256 hash", error);
    *blob = hub_path_format("%.*sblobs/sha256-%s", self->store_size, self->path,
                            digest + strlen(DIGEST_KIND));
    struct stat status;
    bool exists = stat(blob->text, &status) == 0;
    if (exists ? access(blob->text, R_OK) != 0 : errno != ENOENT)
        return error_errno(error, "read", blob->text);
    json_object *size = json_get(layer, "size");
    if (exists && (!size || json_object_get_int64(size) == status.st_size))
        return true;
    return error_set(error, exists ? INGLE_ERROR_FORMAT : INGLE_ERROR_NOT_FOUND,
                     "Ollama's file %.500s %s; run `ollama pull %s`, or create the model again",
                     blob->text, exists ? "has the wrong size" : "is missing", self->name.text);
}

/* *value is a string, or what the text holds as JSON. */
static bool read_layer(const manifest *self, const json_object *layer, bool is_json,
                       json_object **value, ingle_error *error) {
    hub_path blob;
    buffer text = {0};
    *value = NULL;
    bool ok = find_blob(self, layer, &blob, error) && read_text(blob.text, &text, error);
    if (ok && utf8_valid_size(buffer_string(&text), text.size) < text.size)
        ok = refuse_damage(self, "has a layer of text that is not UTF-8", error);
    else if (ok && is_json)
        ok = json_parse(buffer_string(&text), text.size, JSON_STRICT, value, error) ||
             error_prefix(error, "%s", blob.text);
    else if (ok)
        ok = (*value = json_object_new_string_len(buffer_string(&text), (int)text.size)) ||
             error_memory(error);
    buffer_free(&text);
    return ok;
}

/* It only adds to what the layers say, so it may be absent. */
static json_object *read_config(const manifest *self) {
    json_object *config;
    read_layer(self, json_get(self->contents, "config"), true, &config, NULL);
    return config;
}

/* Returns the last layer of a type, or NULL. */
static json_object *find_layer(const manifest *self, const char *type, int *count) {
    json_object *layers = json_get(self->contents, "layers"), *found = NULL;
    for (size_t i = 0; i < json_length(layers); i++) {
        json_object *layer = json_object_array_get_idx(layers, i);
        const char *own = json_get_string(layer, "mediaType");
        if (!own || !string_starts_with(own, LAYER_TYPE))
            continue;
        own += strlen(LAYER_TYPE);
        if (string_starts_with(own, type) && strchr(";", own[strlen(type)])) {
            found = layer;
            if (count)
                ++*count;
        }
    }
    return found;
}

static bool refuse_kind(const manifest *self, const char *what, ingle_error *error) {
    return error_set(error, INGLE_ERROR_UNSUPPORTED, "Ollama's %s %s", self->name.text, what);
}

static bool explain_no_weights(manifest *self, ingle_error *error) {
    if (find_layer(self, "tensor", NULL))
        return refuse_kind(self,
                           "is stored a tensor to a file, which ingle does not read; choose a GGUF "
                           "tag of it, or its checkpoint on Hugging Face",
                           error);
    json_object *config = read_config(self);
    self->is_elsewhere = json_get(config, "remote_host") != NULL;
    json_object_put(config);
    return self->is_elsewhere
               ? refuse_kind(self, "runs in the cloud, and has no weights on this machine", error)
               : refuse_damage(self, "names no weights", error);
}

/* Returns its size, or 0. The model runs without it. */
static off_t find_projector(const manifest *self, hub_path *blob) {
    json_object *layer = find_layer(self, "projector", NULL);
    struct stat status;
    bool is_there = layer && find_blob(self, layer, blob, NULL) && stat(blob->text, &status) == 0;
    return is_there ? status.st_size : 0;
}

static bool find_weights(manifest *self, ingle_error *error) {
    int count = 0;
    json_object *layer = find_layer(self, "model", &count);
    if (!layer)
        return explain_no_weights(self, error);
    if (!find_blob(self, layer, &self->weights, error))
        return false;
    struct stat status;
    self->bytes = stat(self->weights.text, &status) == 0 ? (uint64_t)status.st_size : 0;
    self->bytes += (uint64_t)find_projector(self, &(hub_path){""});
    if (count > 1)
        return refuse_kind(self, "has several files of weights, which ingle cannot join", error);
    return !find_layer(self, "adapter", NULL) ||
           refuse_kind(self,
                       "has an ADAPTER in GGUF, which ingle does not apply; give its base model, "
                       "and the adapter's safetensors with --lora",
                       error);
}

/* Release `contents`, whether it succeeds or not. */
static bool read_manifest(const char *path, manifest *self, ingle_error *error) {
    const char *name = find_name(path);
    *self = (manifest){path, (int)(name - path) - (int)strlen("manifests/")};
    self->name = with_colon(name + (string_starts_with(name, LIBRARY)    ? strlen(LIBRARY)
                                    : string_starts_with(name, REGISTRY) ? strlen(REGISTRY)
                                                                         : 0));
    buffer text = {0};
    ingle_error fault = {0};
    bool ok = read_text(path, &text, error) &&
              (json_parse(buffer_string(&text), text.size, JSON_STRICT, &self->contents, &fault) ||
               (fault.status == INGLE_ERROR_MEMORY ? error_memory(error)
                                                   : refuse_damage(self, "is damaged", error)));
    buffer_free(&text);
    return ok && find_weights(self, error);
}

static bool read_modelfile(const manifest *self, json_object *modelfile, ingle_error *error) {
    static const struct {
        const char *type;
        json_type kind;
    } parts[] = {{"template", json_type_string},
                 {"system", json_type_string},
                 {"params", json_type_object},
                 {"messages", json_type_array}};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        json_object *layer = find_layer(self, parts[i].type, NULL), *value = NULL;
        if (layer && !read_layer(self, layer, parts[i].kind != json_type_string, &value, error))
            return false;
        if (value && !json_put(modelfile, parts[i].type, value))
            return error_memory(error);
        if (value && !json_object_is_type(value, parts[i].kind))
            return refuse_damage(self, hub_path_format("has damaged %s", parts[i].type).text,
                                 error);
    }
    hub_path projector;
    if (find_projector(self, &projector) &&
        !json_put_string(modelfile, "projector", projector.text))
        return error_memory(error);
    json_object *config = read_config(self);
    const char *renderer = json_get_string(config, "renderer");
    bool ok = !renderer || json_put_string(modelfile, "renderer", renderer) || error_memory(error);
    json_object_put(config);
    return ok;
}

bool ollama_open(const char *path, hub_path *weights, json_object **modelfile, ingle_error *error) {
    manifest self;
    json_object *made = NULL;
    bool ok = read_manifest(path, &self, error) &&
              (!modelfile || (((made = json_object_new_object()) || error_memory(error)) &&
                              read_modelfile(&self, made, error)));
    json_object_put(self.contents);
    if (ok)
        *weights = self.weights;
    if (ok && modelfile)
        *modelfile = made;
    else
        json_object_put(made);
    return ok;
}

/* ---- The stores ------------------------------------------------------------------------------ */

static void add_alias(entry_list *list, hub_entry *entry, const char *name) {
    entry_add_alias(entry, entries_format(list, "%s", name));
    if (string_ends_with(name, ":latest"))
        entry_add_alias(entry,
                        entries_format(list, "%.*s", (int)(strrchr(name, ':') - name), name));
}

static void add_model(entry_list *list, const char *path) {
    manifest self;
    ingle_error fault = {0};
    bool ok = read_manifest(path, &self, &fault);
    json_object_put(self.contents);
    list->failed |= fault.status == INGLE_ERROR_MEMORY;
    hub_entry *entry = entries_add(list, self.name.text, self.bytes ? self.weights.text : path);
    if (!entry)
        return;
    entry->model.tool = OLLAMA;
    entry->model.manifest = entries_format(list, "%s", path);
    entry->model.bytes = self.bytes;
    entry->model.complete = ok || fault.status == INGLE_ERROR_UNSUPPORTED;
    entry->model.fault = ok ? NULL : entries_format(list, "%s", fault.message);
    entry->is_elsewhere = self.is_elsewhere;
    hub_path whole = with_colon(find_name(path));
    add_alias(list, entry, self.name.text);
    add_alias(list, entry, whole.text);
    if (string_starts_with(whole.text, REGISTRY))
        add_alias(list, entry, whole.text + strlen(REGISTRY));
    if (string_starts_with(whole.text, "huggingface.co/"))
        add_alias(list, entry, hub_path_format("hf.co%s", strchr(whole.text, '/')).text);
}

static void add_folder(entry_list *list, const char *folder, int depth) {
    file_list names;
    if (!file_list_open(folder, &names, NULL) && access(folder, R_OK) != 0 && errno == EACCES &&
        !list->closed_store)
        list->closed_store = entries_format(list, "%s", folder);
    for (size_t i = 0; i < names.count; i++) {
        hub_path path = hub_path_format("%s/%s", folder, names.names[i]);
        if (*names.names[i] == '.' || !hub_is_file_name(names.names[i]))
            continue;
        if (depth > 1)
            add_folder(list, path.text, depth - 1);
        else if (!file_is_folder(path.text) && ollama_is_manifest(path.text))
            add_model(list, path.text);
    }
    file_list_close(&names);
}

static void add_store(entry_list *list, const char *store) {
    add_folder(list, hub_path_format("%s/manifests", hub_path_expand(store).text).text, NAME_DEPTH);
}

void ollama_list(entry_list *list) {
    static const char *const stores[] = {"~/.ollama/models", "/usr/share/ollama/.ollama/models",
                                         "/var/lib/ollama/.ollama/models", "/var/lib/ollama/models",
                                         "/var/lib/ollama"};
    const char *chosen = hub_variable("OLLAMA_MODELS");
    if (chosen)
        add_store(list, chosen);
    for (size_t i = 0; !chosen && i < COUNT_OF(stores); i++)
        add_store(list, stores[i]);
}
