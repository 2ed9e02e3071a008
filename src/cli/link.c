#include "cli/commands.h"
#include "cli/console.h"
#include "cli/flags.h"

int command_link(int argc, char **argv) {
    command_line line = {
        .usage = "PATH [NAME]",
        .about = "Gives a model's folder or GGUF file a name, by default its own, and prints it. "
                 "`ingle serve` then offers the model, and --model takes the name. Nothing is "
                 "copied.",
        .groups = (flag_group[]){{0}},
        .max_words = 2,
    };
    if (!flags_parse(&line, argc, argv))
        return line.exit_code;
    if (line.word_count == 0)
        return flags_refuse(&line, "give the model's folder or GGUF file");
    ingle_error error;
    char *name = ingle_link(line.words[0], line.word_count > 1 ? line.words[1] : NULL, &error);
    if (!name)
        return console_fail(&error);
    console_print(CONSOLE_OUT, "%s\n", name);
    ingle_free(name);
    return EXIT_SUCCESS;
}
