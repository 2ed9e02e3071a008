#include "cli/commands.h"
#include "cli/console.h"
#include "cli/model_flags.h"
#include "cli/progress.h"

int command_pull(int argc, char **argv) {
    model_settings model = {.options = {.progress = progress_show, .on_notice = progress_notice}};
    command_line line = {
        .usage = "[OWNER/NAME[:QUANTIZATION][@REVISION]]",
        .about =
            "Downloads a model into the Hugging Face cache, or brings it up to date and mends "
            "it, and prints its folder. Of a repository of GGUFs it takes one, such as :Q4_K_M, "
            "and prints its file. A download that is interrupted goes on from where it "
            "stopped.",
        .groups =
            (flag_group[]){{"Flags", model_flags, &model}, {NULL, tokenizer_flags, &model}, {0}},
    };
    if (!model_parse_command(&line, argc, argv, &model))
        return line.exit_code;
    console_status("Looking up %s", model_name(&model));
    ingle_error error;
    char *folder = ingle_pull_with(model_name(&model), &model.options, &error);
    if (!folder)
        return console_fail(&error);
    console_print(CONSOLE_OUT, "%s\n", folder);
    ingle_free(folder);
    return EXIT_SUCCESS;
}
