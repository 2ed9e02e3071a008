#include "base/memory.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/flags.h"

#include <string.h>

static const flag list_flags[] = {
    {"json", NULL, flag_switch, 0, "Print JSON, with each model's folder or file"},
    {0},
};

static void add_model(void *user, const ingle_cached_model *model) {
    json_object **models = user, *row = json_object_new_object();
    const char *state = strcmp(model->family, "lora") == 0                         ? "adapter"
                        : !model->supported && (model->complete || *model->family) ? "unsupported"
                        : model->complete                                          ? "ready"
                                                                                   : "incomplete";
    bool ok =
        json_put_string(row, "id", model->id) && json_put_string(row, "family", model->family) &&
        json_put_integer(row, "bytes", (int64_t)model->bytes) &&
        json_put_string(row, "purpose",
                        model->supported && !model->fault ? ingle_purpose_name(model->purpose)
                                                          : "") &&
        json_put_string(row, "state", state) && json_put_string(row, "folder", model->folder) &&
        (!model->link || json_put(row, "linked", json_object_new_boolean(true))) &&
        (!model->tool || json_put_string(row, "tool", model->tool)) &&
        (!model->fault || json_put_string(row, "fault", model->fault)) &&
        (!model->alias_count || json_put(row, "aliases", json_object_new_array()));
    for (size_t i = 0; ok && i < model->alias_count; i++)
        ok = json_append(json_get(row, "aliases"), json_object_new_string(model->aliases[i]));
    if (!json_append(*models, row) || !ok) {
        json_object_put(*models);
        *models = NULL;
    }
}

static int column_width(const json_object *models, const char *key) {
    size_t width = strlen("FAMILY");
    for (size_t i = 0; i < json_length(models); i++)
        width = MAX(width, strlen(json_get_string(json_object_array_get_idx(models, i), key)));
    return (int)width;
}

/* LM Studio's keys tell neither the publisher nor the quantization. Its first alias is the path. */
static void print_tool(const json_object *row) {
    const char *tool = json_get_string(row, "tool");
    json_object *aliases = json_get(row, "aliases");
    console_print(CONSOLE_OUT, "  in %s", tool);
    if (strcmp(tool, "LM Studio") == 0 && json_length(aliases))
        console_print(CONSOLE_OUT, ": %s",
                      json_object_get_string(json_object_array_get_idx(aliases, 0)));
}

static void print_table(const json_object *models) {
    if (json_length(models) == 0) {
        console_note(STYLE_PLAIN, "No models yet. `ingle pull` downloads " INGLE_DEFAULT_MODEL ".");
        return;
    }
    int id_width = column_width(models, "id"), family_width = column_width(models, "family");
    int use_width = column_width(models, "purpose");
    console_print(CONSOLE_OUT, "%-*s  %-*s  %-*s  %7s  STATE\n", id_width, "MODEL", family_width,
                  "FAMILY", use_width, "USE", "SIZE");
    for (size_t i = 0; i < json_length(models); i++) {
        const json_object *row = json_object_array_get_idx(models, i);
        console_print(CONSOLE_OUT, "%-*s  %-*s  %-*s  %7s  %s", id_width,
                      json_get_string(row, "id"), family_width, json_get_string(row, "family"),
                      use_width, json_get_string(row, "purpose"),
                      string_bytes((uint64_t)json_object_get_int64(json_get(row, "bytes"))).text,
                      json_get_string(row, "state"));
        if (json_get(row, "linked"))
            console_print(CONSOLE_OUT, "  -> %s", json_get_string(row, "folder"));
        if (json_get(row, "tool"))
            print_tool(row);
        console_print(CONSOLE_OUT, "\n");
    }
}

int command_list(int argc, char **argv) {
    bool as_json = false;
    command_line line = {
        .usage = "[FLAGS]",
        .about = "Lists the models in the Hugging Face cache, whichever program downloaded them, "
                 "with a line for each quantization; those that `ingle link` has named; and "
                 "Ollama's and LM Studio's. `ingle pull` finishes a download that is "
                 "incomplete.",
        .groups = (flag_group[]){{"Flags", list_flags, &as_json}, {0}},
    };
    if (!flags_parse(&line, argc, argv))
        return line.exit_code;
    json_object *models = json_object_new_array();
    ingle_error error;
    bool ok = ingle_list(add_model, &models, &error) && (models || error_memory(&error));
    if (ok && as_json)
        ok = console_print_json(models, &error);
    else if (ok)
        print_table(models);
    json_object_put(models);
    return ok ? EXIT_SUCCESS : console_fail(&error);
}
