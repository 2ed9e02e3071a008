#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"
#include "cli/model_flags.h"

enum { MAX_TEXT_BYTES = 256000000, IDS_A_WRITE = 4096 };

static bool print_ids(const int32_t *ids, size_t count, ingle_error *error) {
    buffer part = {0};
    buffer_add_byte(&part, '[');
    for (size_t i = 0; i < count && !console_is_broken(); i++) {
        buffer_add_format(&part, "%s%d", i ? ", " : "", ids[i]);
        if ((i + 1) % IDS_A_WRITE == 0) {
            console_relay(CONSOLE_OUT, STYLE_PLAIN, part.data, part.size);
            buffer_truncate(&part, 0);
        }
    }
    bool ok = !part.failed || error_memory(error);
    if (ok)
        console_print(CONSOLE_OUT, "%s]\n", part.data);
    buffer_free(&part);
    return ok;
}

static bool tokenize_input(const ingle_model *model, ingle_error *error) {
    buffer text = {0};
    size_t count = 0;
    int32_t *ids = NULL;
    if (input_read(MAX_TEXT_BYTES, &text, error))
        ids = ingle_tokenize(model, buffer_string(&text), text.size, 0, &count, error);
    bool ok = ids && print_ids(ids, count, error);
    ingle_free(ids);
    buffer_free(&text);
    return ok;
}

int command_tokenize(int argc, char **argv) {
    model_settings settings = {.options.text_only = true};
    command_line line = {
        .usage = "[FLAGS] < TEXT",
        .about = "Prints the token ids of standard input, exactly as it is, as a JSON array. Adds "
                 "no special tokens, and needs no weights. Takes up to 256 MB of UTF-8.",
        .groups = (flag_group[]){{"Flags", model_flags, &settings},
                                 {NULL, tokenizer_flags, &settings},
                                 {0}},
    };
    if (!flags_parse(&line, argc, argv))
        return line.exit_code;
    ingle_error error;
    ingle_model *model = model_load(&settings, &error);
    bool ok = model && tokenize_input(model, &error);
    ingle_model_free(model);
    return ok ? EXIT_SUCCESS : console_fail(&error);
}
