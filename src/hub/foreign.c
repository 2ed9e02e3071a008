#include "hub/foreign.h"

#include "base/buffer.h"
#include "hub/lmstudio.h"
#include "hub/name.h"
#include "hub/ollama.h"

#include <string.h>
#include <strings.h>

bool foreign_list(entry_list *list, ingle_error *error) {
    ollama_list(list);
    lmstudio_list(list);
    return !list->failed || error_memory(error);
}

/* LM Studio's "qwen/qwen3-8b" must not hide the hub's "Qwen/Qwen3-8B". */
const hub_entry *foreign_find(const entry_list *list, const char *name) {
    hub_name read;
    bool is_id = hub_name_read(name, &read) && strchr(read.id, '/');
    bool is_bare_id = is_id && strcmp(name, read.id) == 0 && !strchr(strchr(name, '/') + 1, '/');
    const hub_entry *found = entries_find(list, name, !is_bare_id);
    if (found || !is_id || (*read.revision && strcmp(read.revision, "main") != 0))
        return found;
    hub_path copied =
        hub_path_format(HUB_SHORT_HOST "%s%s%s", read.id, *read.tag ? ":" : "", read.tag);
    for (size_t i = 0; i < list->count; i++) {
        const hub_entry *each = &list->items[i];
        if (entry_answers_to(each, copied.text, true) && (!found || !entry_is_sound(found)))
            found = each;
    }
    return found;
}

bool foreign_add_hint(const entry_list *list, const char *name, ingle_error *error) {
    enum { HINT_BYTES = 300 };
    buffer hint = {0};
    size_t size = strcspn(name, ":@");
    for (size_t i = 0; i < list->count && hint.size < HINT_BYTES; i++) {
        const ingle_cached_model *model = &list->items[i].model;
        if (strncasecmp(model->id, name, size) == 0 && strchr(":@", model->id[size]))
            buffer_add_format(&hint, "%s %s has %s", hint.size ? "," : ".", model->tool, model->id);
    }
    if (!hint.size && list->closed_store)
        buffer_add_format(
            &hint, ". If it is Ollama's, you may not read %.200s; join the group that owns it",
            list->closed_store);
    else if (!hint.size && name[size] == ':' && !strchr(name, '/'))
        buffer_add_format(&hint, ". If it is Ollama's, run `ollama pull %.200s`", name);
    if (error && hint.size && error->status == INGLE_ERROR_NOT_FOUND)
        error_write(error, error->status, "%s%s", error->message, buffer_string(&hint));
    buffer_free(&hint);
    return false;
}
