#include "base/gguf_projectors.h"

#include "base/gguf_names.h"
#include "base/memory.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define ARCHITECTURE "general.architecture"

/* How plainly a projector belongs to a model. */
typedef enum kinship {
    UNRELATED,
    NAMELESS,   /* as "mmproj-F16.gguf" is */
    SIMILAR,    /* one file's name is within the other's */
    SAME_TITLE, /* in their headers */
    SAME_NAME,
} kinship;

typedef struct stem {
    char text[256];
} stem;

/* ---- Names ----------------------------------------------------------------------------------- */

static const char *base_of(const char *name) {
    const char *slash = strrchr(name, '/');
    return slash ? slash + 1 : name;
}

bool gguf_projector_is_name(const char *name) {
    return gguf_name_read(name, &(gguf_name){0}) && *base_of(name) != '.' &&
           strcasestr(base_of(name), "mmproj");
}

/* A name's letters and digits, without its quantization or the words that any file may have. */
static stem stem_of(const char *name) {
    static const char *const fillers[] = {"mmproj", "ggml", "gguf", "model"};
    gguf_name read;
    gguf_name_read(name, &read);
    size_t tag, tag_size = gguf_name_find_tag(name, &tag), size = 0;
    stem made = {0};
    for (size_t at = 0; at < read.stem_size && size + 1 < sizeof made.text; at++) {
        uint8_t byte = (uint8_t)name[at];
        if ((isalnum(byte) || byte >= 0x80) && (at < tag || at >= tag + tag_size))
            made.text[size++] = (char)tolower(byte);
        for (size_t i = 0; i < COUNT_OF(fillers); i++)
            if (string_ends_with(made.text, fillers[i]))
                memset(made.text + (size -= strlen(fillers[i])), 0, strlen(fillers[i]));
    }
    return made;
}

static kinship relate_names(const char *model, const char *projector) {
    stem own = stem_of(base_of(model)), other = stem_of(base_of(projector));
    if (!*own.text || !*other.text)
        return NAMELESS;
    if (strcmp(own.text, other.text) == 0)
        return SAME_NAME;
    return strstr(own.text, other.text) || strstr(other.text, own.text) ? SIMILAR : UNRELATED;
}

/* The size of the start of the path that names the highest folder in which to look. */
static size_t reach_of(const char *model) {
    size_t end = (size_t)(base_of(model) - model), start = end ? end - 1 : 0;
    while (start && model[start - 1] != '/')
        start--;
    stem folder;
    snprintf(folder.text, sizeof folder.text, "%.*s", (int)(end - start), model + start);
    size_t tag, size = gguf_name_find_tag(folder.text, &tag);
    return size && tag + size + 1 == end - start && !strcasestr(folder.text, "gguf") ? start : end;
}

static bool is_candidate(const char *model, const char *name) {
    size_t size = (size_t)(base_of(name) - name);
    return gguf_projector_is_name(name) && strncmp(name, model, size) == 0 &&
           (size == reach_of(model) || model + size == base_of(model));
}

/* Of equal kin, the nearer is better, and then the one with 16 bits. */
static int merit(const char *model, const char *projector, kinship kin) {
    static const char *const types[] = {"Q8_0", "FP32", "F32", "BF16", "FP16", "F16"};
    size_t tag, size = gguf_name_find_tag(base_of(projector), &tag);
    int rank = 0;
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (size == strlen(types[i]) && strncasecmp(base_of(projector) + tag, types[i], size) == 0)
            rank = (int)i + 1;
    bool is_near = base_of(projector) - projector == base_of(model) - model;
    return 32 * (int)kin + 16 * is_near + rank;
}

const char *gguf_projector_guess(const file_list *names, const char *model) {
    const char *best = NULL;
    int most = -1;
    for (size_t i = 0; i < names->count; i++) {
        const char *name = names->names[i];
        int own = is_candidate(model, name) ? merit(model, name, relate_names(model, name)) : -1;
        best = own > most ? name : best;
        most = MAX(own, most);
    }
    return best;
}

/* ---- Folders --------------------------------------------------------------------------------- */

/* Adds the GGUF files in the folder that the start of a path names. */
static bool add_folder(const char *path, size_t size, file_list *found, size_t *capacity) {
    char *folder = size ? mem_string_sized(path, size) : mem_string(".");
    file_list names = {0};
    ingle_error fault;
    bool ok =
        folder && (file_list_open(folder, &names, &fault) || fault.status != INGLE_ERROR_MEMORY);
    for (size_t i = 0; ok && i < names.count; i++)
        ok = !gguf_name_read(names.names[i], &(gguf_name){0}) ||
             (MEM_GROW(found->names, *capacity, found->count + 1) &&
              (found->names[found->count++] =
                   string_format("%.*s%s", (int)size, path, names.names[i])));
    file_list_close(&names);
    free(folder);
    return ok;
}

/* Close the list, whether this succeeds or not. */
static bool list_neighbours(const char *model, file_list *found) {
    size_t capacity = 0, own = (size_t)(base_of(model) - model);
    *found = (file_list){0};
    return add_folder(model, own, found, &capacity) &&
           (reach_of(model) == own || add_folder(model, reach_of(model), found, &capacity));
}

char *gguf_projector_guess_beside(const char *model) {
    file_list names;
    const char *best = list_neighbours(model, &names) ? gguf_projector_guess(&names, model) : NULL;
    char *path = best && relate_names(model, best) && file_exists(best) ? mem_string(best) : NULL;
    file_list_close(&names);
    return path;
}

/* ---- Headers --------------------------------------------------------------------------------- */

static const struct {
    const char *type, *architecture;
} pairs[] = {
    {"gemma3", "gemma3"},
    {"gemma4uv", "gemma4"},
    {"gemma4v", "gemma4"},
    {"glm4v", "glm4"},
    {"glm4v", "glm4moe"},
    {"idefics3", "llama"},
    {"llama4", "llama4"},
    {"pixtral", "llama"},
    {"pixtral", "mistral3"},
    {"qwen2.5vl_merger", "qwen25vl"},
    {"qwen2.5vl_merger", "qwen2vl"},
    {"qwen2vl_merger", "qwen2vl"},
    {"qwen3vl_merger", "qwen35"},
    {"qwen3vl_merger", "qwen35moe"},
    {"qwen3vl_merger", "qwen3vl"},
    {"qwen3vl_merger", "qwen3vlmoe"},
};

static const char *text_of(const gguf_file *file, const char *key) {
    const gguf_value *value = gguf_find(file, key);
    return value ? value->string.text : "";
}

const char *gguf_projector_type(const gguf_file *projector) {
    bool sees = true;
    gguf_get_bool(projector, "clip.has_vision_encoder", &sees, NULL);
    const char *type = text_of(projector, "clip.vision.projector_type");
    return !sees ? "" : *type ? type : text_of(projector, "clip.projector_type");
}

/* NULL stands for any. */
static bool is_paired(const char *type, const char *architecture) {
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        if ((!type || strcmp(pairs[i].type, type) == 0) &&
            (!architecture || strcmp(pairs[i].architecture, architecture) == 0))
            return true;
    return false;
}

bool gguf_projector_is_usual(const gguf_file *model) {
    const char *architecture = text_of(model, ARCHITECTURE);
    return is_paired(NULL, architecture) && strcmp(architecture, "llama") != 0;
}

bool gguf_projector_check(const gguf_file *model, const gguf_file *projector, ingle_error *error) {
    const char *type = gguf_projector_type(projector), *name = base_of(projector->path);
    const char *architecture = text_of(model, ARCHITECTURE);
    if (!*type)
        return error_set(error, INGLE_ERROR_NOT_FOUND, "%.200s has no encoder of images", name);
    if (!is_paired(type, NULL))
        return error_set(error, INGLE_ERROR_NOT_FOUND,
                         "%.200s has an encoder of the type \"%.64s\", which ingle does not run",
                         name, type);
    char key[96];
    snprintf(key, sizeof key, "%.64s.embedding_length", architecture);
    int64_t width = 0, projected = 0;
    gguf_get_integer(model, key, &width, NULL);
    gguf_get_integer(projector, "clip.vision.projection_dim", &projected, NULL);
    return (is_paired(type, architecture) && (!projected || projected == width)) ||
           error_set(error, INGLE_ERROR_NOT_FOUND,
                     "%.200s is another model's: it is %s, for a width of %" PRId64
                     ", and this is %.64s of %" PRId64,
                     name, type, projected, architecture, width);
}

static bool share_title(const gguf_file *one, const gguf_file *other) {
    stem own = stem_of(text_of(one, "general.name"));
    return *own.text && strcmp(own.text, stem_of(text_of(other, "general.name")).text) == 0;
}

static kinship relate(const gguf_file *model, const gguf_file *projector) {
    kinship kin = relate_names(model->path, projector->path);
    return kin < SAME_TITLE && share_title(model, projector) ? SAME_TITLE : kin;
}

/* Whether another model has as good a claim. Quantizations of one model do not compete. */
static bool is_contested(const gguf_file *model, const gguf_file *projector, kinship kin,
                         const file_list *neighbours) {
    stem own = stem_of(base_of(model->path));
    bool is_found = false;
    for (size_t i = 0; kin < SAME_NAME && !is_found && i < neighbours->count; i++) {
        const char *path = neighbours->names[i];
        gguf_file other;
        if (gguf_projector_is_name(path) || strcmp(own.text, stem_of(base_of(path)).text) == 0 ||
            strncmp(base_of(path), "mtp-", strlen("mtp-")) == 0 || !gguf_open(path, &other, NULL))
            continue;
        is_found = gguf_projector_check(&other, projector, NULL) && !share_title(model, &other) &&
                   relate(&other, projector) >= kin;
        gguf_close(&other);
    }
    return is_found;
}

static bool refuse_unsure(const gguf_file *model, const char *path, ingle_error *error) {
    return error_set(error, INGLE_ERROR_NOT_FOUND,
                     "%.200s may be another model's; if it is this one's, name it mmproj-%.200s",
                     base_of(path), base_of(model->path));
}

/* UNRELATED, with the reason, unless it may be used. */
static kinship judge(const gguf_file *model, const char *path, const file_list *neighbours,
                     ingle_error *reason) {
    gguf_file projector;
    if (!gguf_open(path, &projector, reason))
        return UNRELATED;
    kinship kin = relate(model, &projector);
    bool ok = gguf_projector_check(model, &projector, reason) &&
              ((kin && !is_contested(model, &projector, kin, neighbours)) ||
               refuse_unsure(model, path, reason));
    gguf_close(&projector);
    return ok ? kin : UNRELATED;
}

static const char *choose(const gguf_file *model, const file_list *names, ingle_error *fault) {
    const char *best = NULL, *likeliest = gguf_projector_guess(names, model->path);
    kinship best_kin = UNRELATED;
    bool is_tied = false;
    for (size_t i = 0; i < names->count; i++) {
        const char *path = names->names[i];
        if (!is_candidate(model->path, path))
            continue;
        ingle_error reason = {0};
        kinship kin = judge(model, path, names, &reason);
        if (reason.status == INGLE_ERROR_MEMORY || (!kin && path == likeliest))
            *fault = reason;
        if (reason.status == INGLE_ERROR_MEMORY)
            return NULL;
        if (!kin || kin < best_kin)
            continue;
        is_tied = kin == best_kin &&
                  (is_tied || (kin < SAME_TITLE && strcmp(stem_of(base_of(path)).text,
                                                          stem_of(base_of(best)).text) != 0));
        if (!best || merit(model->path, path, kin) > merit(model->path, best, best_kin))
            best = path;
        best_kin = kin;
    }
    return !is_tied || refuse_unsure(model, best, fault) ? best : NULL;
}

char *gguf_projector_find(const gguf_file *model, ingle_error *error) {
    file_list names;
    ingle_error fault;
    error_write(&fault, INGLE_ERROR_NOT_FOUND, "it has no vision encoder%s",
                is_paired(NULL, text_of(model, ARCHITECTURE))
                    ? "; if it was published with an mmproj file, put that beside it"
                    : "");
    const char *best = list_neighbours(model->path, &names) || error_memory(&fault)
                           ? choose(model, &names, &fault)
                           : NULL;
    char *path = best ? mem_string(best) : NULL;
    if (!path)
        (void)(best ? error_memory(error) : error_pass(&fault, error));
    file_list_close(&names);
    return path;
}
