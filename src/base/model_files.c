#include "base/model_files.h"

#include "base/memory.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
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

    {"added_tokens.json", OURS},
    {"special_tokens_map.json", OURS},
    {"tokenizer_config.json", OURS},
    {"tokenizer.json", OURS},
    {"tokenizer.model", FOR_OTHERS},
    {"tokenizer*", MODEL_COPIED},
    {"vocab.json", FOR_OTHERS},
    {"vocab.*", MODEL_COPIED},
    {"merges.txt", FOR_OTHERS},

    {"model.safetensors.index.json", MODEL_WEIGHTS | MODEL_REPLACED},
    {"*.safetensors", MODEL_WEIGHTS},
    {"model*.safetensors", MODEL_SHARD},
    {"model.safetensors", MODEL_REPLACED},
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
        has_weights |= string_ends_with(files.names[i], ".safetensors");
    file_list_close(&files);
    return has_weights && file_exists_in(folder, "config.json");
}
