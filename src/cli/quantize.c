#include "base/buffer.h"
#include "base/system.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"
#include "cli/model_flags.h"
#include "cli/progress.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

typedef struct settings {
    const char *folder, *format, *method, *calibration;
    int32_t bits, group;
    ingle_quantize_options options;
} settings;

#define FIELD(name) offsetof(settings, name)

static const flag output_flags[] = {
    {"output", "DIR", flag_name, FIELD(folder), "The folder to write", .letter = 'o'},
    {"force", NULL, flag_switch, FIELD(options.overwrite),
     "Replace the files of a checkpoint that is there"},
    {"format", "NAME", flag_name, FIELD(format),
     "affine (the default), fp8, mxfp4 or fp4, mxfp8, nvfp4; or none, to quantize only by rules"},
    {"bits", "N", flag_integer, FIELD(bits), "2, 3, 4 (the default), 5, 6 or 8", 2, 8},
    {"group-size", "N", flag_integer, FIELD(group),
     "Weights that share a scale: 32, 64 (the default) or 128", 16, 128},
    {0},
};

static const flag calibration_flags[] = {
    {"calibration", "FILE", flag_name, FIELD(calibration),
     "Round with error feedback, on a text or JSON Lines; with self, on the model's own writing"},
    {"calibration-tokens", "N", flag_integer, FIELD(options.calibration_tokens),
     "The most that are used (default: 32768)", 2, INGLE_MAX_CALIBRATION_TOKENS},
    {"target-bits", "X", flag_number, FIELD(options.target_bits),
     "Give sensitive matrices more bits and others fewer, for this average, scales and biases "
     "included. Implies --calibration self",
     2, 16},
    {"method", "NAME", flag_name, FIELD(method),
     "rtn for MLX's own codes, which is the default without calibration; or gptq"},
    {"rotate", NULL, flag_switch, FIELD(options.rotates),
     "First fold a Hadamard rotation into the weights, which lowers calibration's loss but changes "
     "embeddings. The head must not be tied"},
    {0},
};

/* Returns what is wrong, or NULL. */
static const char *name_format(const settings *given, char *format, size_t size) {
    const char *name = given->format ? given->format : "affine";
    bool is_small = !strcmp(name, "nvfp4"), is_blocks = !strcmp(name, "fp8");
    bool is_wide = is_blocks || !strcmp(name, "mxfp8");
    if (strcmp(name, "affine") == 0) {
        snprintf(format, size, given->group ? "%d:%d" : "%d", given->bits ? given->bits : 4,
                 given->group);
        return given->bits && given->options.target_bits != 0
                   ? "give --bits or --target-bits, not both"
                   : NULL;
    }
    snprintf(format, size, "%s", name);
    bool is_float = is_small || is_wide || !strcmp(name, "mxfp4") || !strcmp(name, "fp4");
    bool agrees =
        (!given->bits || (is_float && given->bits == (is_wide ? 8 : 4))) &&
        (!given->group || (is_float && !is_blocks && given->group == (is_small ? 16 : 32)));
    return agrees ? NULL : "only --format affine has a choice of --bits and --group-size";
}

static const char *choose_method(settings *given) {
    ingle_quantize_options *options = &given->options;
    bool is_gptq = given->method && strcmp(given->method, "gptq") == 0;
    options->plain_rounding = given->method && strcmp(given->method, "rtn") == 0;
    options->calibrates_on_self =
        given->calibration ? strcmp(given->calibration, "self") == 0 : is_gptq;
    return given->method && !is_gptq && !options->plain_rounding ? "--method must be rtn or gptq"
                                                                 : NULL;
}

static void print_report(const char *folder, const ingle_quantize_report *report, double seconds) {
    if (report->note[0])
        console_note(STYLE_NOTICE, "Note: %s", report->note);
    console_print(CONSOLE_OUT, "Wrote %s: %s, %.3f bits a weight", folder,
                  string_bytes(report->bytes).text, report->bits_per_weight);
    if (report->calibration_tokens)
        console_print(CONSOLE_OUT, ", calibrated on %d tokens", report->calibration_tokens);
    console_print(CONSOLE_OUT, ", in %.0f s\n", seconds);
}

/* So that these too cancel the work, which then removes its unfinished folder. */
static void on_termination(int signal_number) {
    (void)signal_number;
    raise(SIGINT);
}

static int run(const model_settings *model, settings *given) {
    ingle_error error;
    ingle_quantize_report report;
    buffer text = {0};
    double start = system_seconds();
    bool ok = !given->calibration || given->options.calibrates_on_self ||
              input_read_corpus(given->calibration, &text, &given->options.calibration, &error);
    given->options.on_progress = progress_show_work;
    signal(SIGTERM, on_termination);
    if (signal(SIGHUP, on_termination) == SIG_IGN) /* as under nohup */
        signal(SIGHUP, SIG_IGN);
    ok = ok && ingle_quantize(model->name, given->folder, &model->options, &given->options, &report,
                              &error);
    buffer_free(&text);
    if (!ok)
        return progress_fail(&error);
    print_report(given->folder, &report, system_seconds() - start);
    return EXIT_SUCCESS;
}

int command_quantize(int argc, char **argv) {
    model_settings model = {.options = {.progress = progress_show, .on_notice = progress_notice}};
    settings given = {0};
    command_line line = {
        .usage = "MODEL -o DIR [FLAGS]",
        .about = "Writes a quantized copy of a float checkpoint, in MLX's format or, for fp8, in "
                 "transformers'. Calibration takes "
                 "minutes, and loses much less; `ingle eval` measures it.",
        .groups = (flag_group[]){{"Flags", model_flags, &model},
                                 {NULL, output_flags, &given},
                                 {NULL, quantizer_flags, &model},
                                 {"Calibration", calibration_flags, &given},
                                 {0}},
    };
    if (!model_parse_command(&line, argc, argv, &model))
        return line.exit_code;
    char format[80];
    const char *mistake = !model.name     ? "name the model to quantize"
                          : !given.folder ? "name the folder to write, with -o DIR"
                                          : name_format(&given, format, sizeof format);
    if (mistake || (mistake = choose_method(&given)))
        return flags_refuse(&line, mistake);
    model.options.quantize = format;
    return run(&model, &given);
}
