/* The input's first line is a model's name, and the others are the files of its repository. */
#include "base/gguf_names.h"
#include "base/memory.h"
#include "hub/name.h"

#include <assert.h>
#include <string.h>
#include <strings.h>

static uint64_t measure(void *user, const char *name) {
    (void)user;
    return strlen(name);
}

/* Only letter case may keep a model's own tag from choosing it. */
static void check_tag(const file_list *models, size_t index) {
    gguf_choice choice = gguf_names_choose(models, gguf_names_tag(models, index).text);
    gguf_name own;
    assert(gguf_name_read(models->names[index], &own) && own.part == 1);
    assert(choice.match
               ? !strncasecmp(models->names[index], models->names[choice.index], own.stem_size)
               : choice.is_ambiguous);
    char *last = gguf_name_of_part(models->names[index], own.parts);
    assert(gguf_name_read(last, &own) && own.part == own.parts && hub_is_file_name(last));
    free(last);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *text = mem_string_sized((const char *)data, size), *rest = text;
    hub_name name;
    if (!hub_name_read(strsep(&rest, "\n"), &name))
        name = (hub_name){0};
    assert(!*name.tag || hub_is_file_name(name.tag));
    assert(!*name.revision || hub_is_file_name(name.revision));
    file_list models = {mem_array(size, sizeof(char *))};
    for (const char *line; (line = strsep(&rest, "\n"));)
        if (hub_is_file_name(line))
            models.names[models.count++] = mem_string(line);
    gguf_names_keep_models(&models);
    for (size_t i = 0; i < models.count; i++)
        check_tag(&models, i);
    if (!gguf_names_choose(&models, name.tag).match)
        gguf_names_refuse(&models, name.tag, "it", measure, NULL, &(ingle_error){0});
    file_list_close(&models);
    free(text);
    return 0;
}
