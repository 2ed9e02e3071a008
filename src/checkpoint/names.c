#include "checkpoint/names.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "checkpoint/gguf/source.h"

#include <inttypes.h>
#include <stdio.h>

/* What comes before the names of the body's tensors, and before the head's. */
typedef struct name_layout {
    const char *body, *head;
} name_layout;

enum { BARE = 1, MLX_WRAPPED = 2, MLX_WRAPPED_BARE = 7 };

static const name_layout layouts[] = {
    {"model.", ""},
    {"", ""},                                     /* a bare body, as embedding models are saved */
    {"language_model.model.", "language_model."}, /* multimodal, in MLX and older transformers */
    {"model.language_model.", ""},                /* multimodal */
    {"thinker.model.", "thinker."},               /* Qwen-Omni */
    {"thinker.language_model.model.", "thinker.language_model."},
    {"model.text_model.", ""},              /* SmolVLM */
    {"language_model.", "language_model."}, /* and that in MLX */
};

static full_name name_in(const name_layout *layout, const char *name, const char *suffix) {
    full_name full;
    snprintf(full.text, sizeof full.text, "%s%s%s",
             strcmp(name, HEAD) == 0 ? layout->head : layout->body, name, suffix);
    return full;
}

void names_choose_layout(checkpoint *source) {
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        source->layout = &layouts[i];
        if (names_find(source, EMBEDDING, ".weight") || names_find(source, "norm", ".weight"))
            return;
    }
    source->layout = layouts;
}

bool names_have_prefix(const checkpoint *source) {
    return *source->layout->body;
}

full_name names_in_full(const checkpoint *source, const char *name) {
    return name_in(source->layout, name, "");
}

const char *names_find_root(checkpoint *source, const char *const *roots, const char *sign) {
    /* Some releases of transformers 5 saved Qwen3.5's encoder inside its language model. */
    static const char *const wrappers[] = {"", "model.", "thinker.", "model.language_model."};
    source->layout = &layouts[BARE];
    source->root_name = source->mlx_root_name = *roots;
    for (; source->has_files && *roots; roots++)
        for (size_t i = 0; i < COUNT_OF(wrappers); i++) {
            full_name full = name_in(&(name_layout){wrappers[i], ""}, *roots, sign);
            if (!checkpoint_has(source, full.text))
                continue;
            char *root = arena_string(&source->memory, full.text, strlen(full.text) - strlen(sign));
            if (!root)
                fault_set(&source->fault, INGLE_ERROR_MEMORY, "out of memory");
            return source->root_name = root ? root : *roots;
        }
    return source->has_files ? NULL : source->root_name;
}

full_name names_in_mlx(const checkpoint *source, const char *name) {
    if (source->root_name)
        return name_in(&(name_layout){source->mlx_root_name, ""}, name + strlen(source->root_name),
                       "");
    size_t wrapped = source->is_bare_in_mlx ? MLX_WRAPPED_BARE : MLX_WRAPPED;
    return name_in(&layouts[source->is_wrapped ? wrapped : 0], name, "");
}

void names_add_entry(checkpoint *source, const char *name, checkpoint_entry entry) {
    if (!source->has_files)
        return;
    full_name full = names_in_mlx(source, name);
    entry.path = arena_string(&source->memory, full.text, strlen(full.text));
    if (entry.path && MEM_GROW(source->entries, source->entry_capacity, source->entry_count + 1))
        source->entries[source->entry_count++] = entry;
    else
        fault_set(&source->fault, INGLE_ERROR_MEMORY, "out of memory");
}

json_object *names_get_member(const json_object *object, const char *name) {
    json_object *member = NULL;
    for (size_t i = 0; !member && i < COUNT_OF(layouts); i++)
        member = json_get(object, name_in(&layouts[i], name, "").text);
    return member;
}

const tensor *names_find(const checkpoint *source, const char *name, const char *suffix) {
    return safetensors_find(&source->tensors, name_in(source->layout, name, suffix).text);
}

bool checkpoint_has(const checkpoint *source, const char *name) {
    return source->gguf ? gguf_source_has(source->gguf, name)
                        : names_find(source, name, "") != NULL;
}

/* ---- Names that ingle does not know ---------------------------------------------------------- */

static bool is_known_layer(const char *name) {
    for (size_t i = 0; i < COUNT_OF(layouts); i++)
        if (string_starts_with(name, name_in(&layouts[i], "layers.", "").text))
            return true;
    return false;
}

/* The embedding shows best how a checkpoint names its tensors. */
static const char *better_example(const char *example, const char *name) {
    return !example || string_ends_with(name, EMBEDDING ".weight") ? name : example;
}

static bool refuse_layout(const char *example, ingle_error *error) {
    return error_set(error, INGLE_ERROR_UNSUPPORTED,
                     "its tensors have names that ingle does not know, such as %.200s; use a "
                     "checkpoint of its language model alone, or one of a supported family",
                     example);
}

bool names_check_index(const json_object *weight_map, ingle_error *error) {
    if (!json_object_is_type(weight_map, json_type_object))
        return true;
    const char *example = NULL;
    json_object_iter member;
    json_object_object_foreachC(weight_map, member) {
        if (is_known_layer(member.key) || string_ends_with(member.key, WHISPER_SIGN) ||
            strstr(member.key, "embeddings.word_embeddings.") ||
            strstr(member.key, "embeddings.tok_embeddings."))
            return true;
        example = better_example(example, member.key);
    }
    return !example || refuse_layout(example, error);
}

/* A shard that is absent takes a tensor from some layers; another naming takes it from all. */
static void refuse_missing(checkpoint *source, const char *name, const char *suffix) {
    full_name full = name_in(source->layout, name, suffix);
    const char *layer = strstr(full.text, "layers."), *example = NULL;
    const char *in_layer = layer ? strchr(layer + strlen("layers."), '.') : NULL;
    bool has_layers = false, has_namesake = false;
    for (size_t i = 0; i < source->tensors.count; i++) {
        const char *other = source->tensors.tensors[i].name;
        example = better_example(example, other);
        if (is_known_layer(other)) {
            has_layers = true;
            has_namesake |= in_layer && string_ends_with(other, in_layer);
        }
    }
    bool has_ends =
        names_find(source, EMBEDDING, ".weight") || names_find(source, "norm", ".weight");
    if (example && !has_layers && !has_ends && !source->root_name)
        refuse_layout(example, &source->fault);
    else if (in_layer && has_layers && !has_namesake)
        error_write(&source->fault, INGLE_ERROR_FORMAT,
                    "tensor %s is missing, as it is from every layer, so the weights are not laid "
                    "out as config.json says; use a checkpoint that transformers or mlx-lm wrote",
                    full.text);
    else
        error_write(&source->fault, INGLE_ERROR_FORMAT,
                    "tensor %s is missing, so a shard is absent or config.json is another model's",
                    full.text);
}

/* ---- Shapes and types ------------------------------------------------------------------------ */

int32_t shape_rank(tensor_shape shape) {
    int32_t rank = 0;
    while ((size_t)rank < COUNT_OF(shape.sizes) && shape.sizes[rank])
        rank++;
    return rank;
}

size_t shape_count(tensor_shape shape) {
    size_t count = 1;
    for (int32_t i = 0; i < shape_rank(shape); i++)
        count *= (size_t)shape.sizes[i];
    return count;
}

static bool has_shape(const tensor *found, tensor_shape shape) {
    bool same = found && found->rank == shape_rank(shape);
    for (int32_t i = 0; same && i < found->rank; i++)
        same = found->shape[i] == (uint64_t)shape.sizes[i];
    return same;
}

bool checkpoint_has_shape(const checkpoint *source, const char *name, tensor_shape shape) {
    return has_shape(names_find(source, name, ""), shape);
}

static void refuse_shape(checkpoint *source, const tensor *found, tensor_shape shape) {
    buffer text = {0};
    for (int32_t i = 0; i < found->rank; i++)
        buffer_add_format(&text, "%s%" PRIu64, i ? ", " : "", found->shape[i]);
    buffer_add_string(&text, "], but config.json implies [");
    for (int32_t i = 0; i < shape_rank(shape); i++)
        buffer_add_format(&text, "%s%d", i ? ", " : "", shape.sizes[i]);
    fault_set(&source->fault, INGLE_ERROR_FORMAT,
              "tensor %s has the shape [%s]; use the config.json that came with these weights",
              found->name, buffer_string(&text));
    buffer_free(&text);
}

const uint8_t *names_require(checkpoint *source, const char *name, const char *suffix,
                             tensor_shape shape, const char *type) {
    const tensor *found = names_find(source, name, suffix);
    if (!found) {
        if (checkpoint_ok(source))
            refuse_missing(source, name, suffix);
        return NULL;
    }
    if (strcmp(found->type, type) != 0)
        fault_set(&source->fault, INGLE_ERROR_FORMAT,
                  "tensor %s has the type %.20s, but config.json implies %s; use the config.json "
                  "that came with these weights",
                  found->name, found->type, type);
    if (!has_shape(found, shape))
        refuse_shape(source, found, shape);
    return checkpoint_ok(source) ? found->data : NULL;
}

const char *names_float_type(float_type type) {
    static const char *const types[] = {
        [FLOAT_F32] = "F32", [FLOAT_F16] = "F16", [FLOAT_BF16] = "BF16"};
    return types[type];
}

bool names_read_float_type(const tensor *found, float_type *type) {
    *type = FLOAT_F32;
    while (*type < FLOAT_BF16 && strcmp(found->type, names_float_type(*type)) != 0)
        (*type)++;
    return strcmp(found->type, names_float_type(*type)) == 0;
}

const uint8_t *names_require_floats(checkpoint *source, const char *name, const char *suffix,
                                    tensor_shape shape, float_type *type) {
    const tensor *found = names_find(source, name, suffix);
    *type = FLOAT_F32;
    if (found && !names_read_float_type(found, type))
        fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                  "tensor %s has the type %.20s; use a checkpoint in F32, F16 or BF16, or one "
                  "converted by mlx-lm",
                  found->name, found->type);
    return names_require(source, name, suffix, shape, names_float_type(*type));
}
