#include "cli/commands.h"
#include "cli/console.h"
#include "cli/flags.h"

int command_rm(int argc, char **argv) {
    command_line line = {
        .usage = "MODEL...",
        .about = "Deletes downloaded models, with all their revisions, from the Hugging Face "
                 "cache, which other programs share. OWNER/NAME:Q4_K_M deletes that quantization "
                 "alone. Of a linked model it removes only the name, "
                 "and never the files. Ollama's and LM Studio's are left to them.",
        .groups = (flag_group[]){{0}},
        .max_words = argc,
    };
    if (!flags_parse(&line, argc, argv))
        return line.exit_code;
    if (line.word_count == 0)
        return flags_refuse(&line, "name a model that `ingle list` shows");
    int code = EXIT_SUCCESS;
    for (int i = 0; i < line.word_count; i++) {
        ingle_error error;
        bool was_link;
        if (!ingle_remove(line.words[i], &was_link, &error))
            code = console_fail(&error);
        else if (was_link)
            console_note(STYLE_PLAIN, "Unlinked %s. Its files are as they were.", line.words[i]);
        else
            console_note(STYLE_PLAIN, "Deleted %s.", line.words[i]);
    }
    return code;
}
