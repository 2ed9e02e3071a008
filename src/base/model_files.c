#include "base/model_files.h"

#include "base/gguf_names.h"
#include "base/gguf_projectors.h"
#include "base/memory.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    OURS = MODEL_TEXT | MODEL_COPIED | MODEL_REPLACED,
    FOR_OTHERS = MODEL_COPIED | MODEL_REPLACED, /* programs */
};

/* A file has the roles of every row that it matches. One that is replaced is deleted, so those
 * patterns must not fit what users keep beside a model. A name without wildcards is asked for even
 * if the hub gives no listing. */
const model_file model_files[] = {
    {"config.json", MODEL_TEXT | MODEL_REPLACED},
    {"generation_config.json", OURS},
    {"hf_quant_config.json", MODEL_TEXT | MODEL_REPLACED},
    {"quantize_config.json", MODEL_TEXT | MODEL_REPLACED},
    {"quant_config.json", MODEL_TEXT | MODEL_REPLACED},

    {"chat_template.jinja", OURS},
    {"chat_template.json", OURS},
    {"chat_template*", MODEL_COPIED},
    {"processor_config.json", OURS},
    {"preprocessor_config.json", OURS},
    {"video_preprocessor_config.json", FOR_OTHERS},
    {"additional_chat_templates/default.jinja", OURS},
    {"additional_chat_templates/tool_use.jinja", OURS},
    {"additional_chat_templates/*.jinja", OURS},
    {"additional_chat_templates", MODEL_REPLACED}, /* if it is a symbolic link */

    {"modules.json", OURS},
    {"config_sentence_transformers.json", OURS},
    {"sentence_bert_config.json", OURS},
    {"1_Pooling/config.json", OURS},
    {"*_Pooling/config.json", OURS},
    {"*_Pooling", MODEL_REPLACED}, /* likewise */
    {"*[Pp]ooling*/config.json", MODEL_TEXT | MODEL_COPIED},
    {"[0-9]*_*/config.json", MODEL_TEXT | MODEL_COPIED},
    {"[0-9]*_Dense/model.safetensors", MODEL_TEXT | MODEL_COPIED},
    {"[0-9]*_LayerNorm/model.safetensors", MODEL_TEXT | MODEL_COPIED},

    {"added_tokens.json", OURS},
    {"special_tokens_map.json", OURS},
    {"tokenizer_config.json", OURS},
    {"tokenizer.json", OURS},
    {"tokenizer.model", FOR_OTHERS},
    {"tokenizer*", MODEL_COPIED},
    {"vocab.json", FOR_OTHERS},
    {"vocab.txt", OURS},
    {"vocab.*", MODEL_COPIED},
    {"merges.txt", FOR_OTHERS},

    {"model.safetensors.index.json", MODEL_WEIGHTS | MODEL_REPLACED},
    {"*.safetensors", MODEL_WEIGHTS | MODEL_TENSORS},
    {"model*.safetensors", MODEL_SHARD},
    {"gptq_model*.safetensors", MODEL_SHARD},
    {"model.safetensors", MODEL_REPLACED},
    {MODEL_MTP_FILE, MODEL_REPLACED},
    {"model-[0-9]*-of-[0-9]*.safetensors", MODEL_REPLACED},
    {"model.safetensors-[0-9]*-of-[0-9]*.safetensors", MODEL_REPLACED},

    {"LICENSE*", MODEL_COPIED},
    {"NOTICE*", MODEL_COPIED},
    {NULL},
};

bool model_file_has(const char *name, unsigned roles) {
    for (const model_file *row = model_files; row->pattern; row++)
        if (row->roles & roles && fnmatch(row->pattern, name, FNM_PATHNAME) == 0)
            return true;
    return false;
}

bool model_file_is_variant(const char *name) {
    return fnmatch("model.[bf][fp][0-9]*.safetensors", name, FNM_PATHNAME) == 0;
}

/* Other folders may be huge, or closed to us. */
static bool may_hold(const char *name, unsigned roles) {
    for (const model_file *row = model_files; row->pattern; row++) {
        const char *slash = strchr(row->pattern, '/');
        if (!slash || !(row->roles & roles))
            continue;
        char pattern[64];
        snprintf(pattern, sizeof pattern, "%.*s", (int)(slash - row->pattern), row->pattern);
        if (fnmatch(pattern, name, 0) == 0)
            return true;
    }
    return false;
}

/* `inner` is "", or the name of a folder in the model's. */
static bool add_files(const char *folder, const char *inner, unsigned roles, file_list *found,
                      size_t *capacity, ingle_error *error) {
    file_list names;
    bool ok = file_list_open(folder, &names, error);
    for (size_t i = 0; ok && i < names.count; i++) {
        char *name = string_format("%s%s%s", inner, *inner ? "/" : "", names.names[i]);
        char *path = file_join(folder, names.names[i]);
        if (!name || !path || !MEM_GROW(found->names, *capacity, found->count + 1)) {
            ok = error_memory(error);
        } else if (model_file_has(name, roles) && !file_is_folder(path)) {
            found->names[found->count++] = name;
            name = NULL;
        } else if (!*inner && may_hold(name, roles) && file_is_folder(path) &&
                   access(path, R_OK | X_OK) == 0) {
            ok = add_files(path, name, roles, found, capacity, error);
        }
        free(path);
        free(name);
    }
    file_list_close(&names);
    return ok;
}

bool model_files_list(const char *folder, unsigned roles, file_list *found, ingle_error *error) {
    *found = (file_list){0};
    if (add_files(folder, "", roles, found, &(size_t){0}, error))
        return true;
    file_list_close(found);
    return false;
}

bool model_files_are_in(const char *folder) {
    file_list files;
    bool has_weights = false;
    file_list_open(folder, &files, NULL);
    for (size_t i = 0; i < files.count; i++)
        has_weights |= model_file_holds_tensors(files.names[i]);
    file_list_close(&files);
    return has_weights && file_exists_in(folder, "config.json");
}

bool model_file_holds_tensors(const char *name) {
    const char *slash = strrchr(name, '/');
    return model_file_has(slash ? slash + 1 : name, MODEL_TENSORS);
}

/* ---- A folder or a GGUF ---------------------------------------------------------------------- */

bool model_files_visit(const char *path, unsigned roles,
                       void (*visit)(void *user, const char *path), void *user) {
    file_list files = {0};
    gguf_name name;
    gguf_name_read(path, &name);
    bool is_folder = file_is_folder(path);
    bool ok = !is_folder || model_files_list(path, roles, &files, NULL);
    for (size_t i = 0; ok && i < (is_folder ? files.count : (size_t)name.parts); i++) {
        char *file =
            is_folder ? file_join(path, files.names[i]) : gguf_name_of_part(path, (int)i + 1);
        if ((ok = file != NULL))
            visit(user, file);
        free(file);
    }
    char *projector =
        !is_folder && roles & MODEL_WEIGHTS ? gguf_projector_guess_beside(path) : NULL;
    if (projector)
        visit(user, projector);
    free(projector);
    file_list_close(&files);
    return ok;
}

typedef struct tally {
    uint64_t bytes;
    bool lacks_one;
} tally;

static void count_file(void *user, const char *path) {
    tally *sum = user;
    struct stat status;
    if (stat(path, &status) == 0 && S_ISREG(status.st_mode))
        sum->bytes += (uint64_t)status.st_size;
    else
        sum->lacks_one = true;
}

bool model_files_measure(const char *path, uint64_t *bytes) {
    tally sum = {0};
    bool ok = model_files_visit(path, MODEL_TEXT | MODEL_WEIGHTS, count_file, &sum);
    *bytes = sum.bytes;
    return file_is_folder(path) ? model_files_are_in(path) : ok && !sum.lacks_one;
}

static uint64_t measure_in(void *folder, const char *name) {
    char *path = file_join(folder, name);
    uint64_t bytes = 0;
    if (path)
        model_files_measure(path, &bytes);
    free(path);
    return bytes;
}

/* A split set often has a folder to itself. */
static bool list_ggufs(const char *folder, const char *tag, file_list *models, ingle_error *error) {
    if (!gguf_names_list(folder, *tag ? 1 : 0, models, error))
        return false;
    if (models->count || *tag)
        return true;
    file_list_close(models);
    return gguf_names_list(folder, 1, models, error);
}

char *model_files_find(const char *path, const char *tag, ingle_error *error) {
    bool is_folder = file_is_folder(path);
    file_list models = {0};
    if (is_folder && (*tag || !model_files_are_in(path)) && !list_ggufs(path, tag, &models, error))
        return NULL;
    gguf_choice choice = gguf_names_choose(&models, tag);
    char *found = NULL;
    if (*tag ? models.count && !choice.match : models.count > 1)
        gguf_names_refuse(&models, tag, path, measure_in, (void *)path, error);
    else if (!(found = models.count ? file_join(path, models.names[choice.index])
                       : is_folder  ? mem_string(path)
                                    : gguf_name_of_part(path, 1)))
        (void)error_memory(error);
    file_list_close(&models);
    return found;
}
