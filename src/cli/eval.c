#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"
#include "cli/model_flags.h"
#include "cli/progress.h"

typedef struct settings {
    const char *path;
    bool as_json;
    ingle_evaluate_options options;
} settings;

static const flag eval_flags[] = {
    {"text", "FILE", flag_name, offsetof(settings, path), "A text, or JSON Lines"},
    {"reference", "MODEL", flag_name, offsetof(settings, options.reference),
     "The model to compare with, usually the float checkpoint"},
    {"context", "N", flag_integer, offsetof(settings, options.context),
     "Tokens in each chunk of the text (default: 2048, or the model's context)", 2, 1 << 24},
    {"max-tokens", "N", flag_integer, offsetof(settings, options.max_tokens),
     "Stop after predicting so many", 1, 1 << 30},
    {"json", NULL, flag_switch, offsetof(settings, as_json), "Print JSON"},
    {0},
};

static void print_table(const settings *given, const ingle_evaluation *result) {
    console_print(CONSOLE_OUT, "Tokens         %d, in chunks of %d\n", result->tokens,
                  result->context);
    console_print(CONSOLE_OUT, "Perplexity     %.4f", result->perplexity);
    if (given->options.reference)
        console_print(CONSOLE_OUT,
                      ", against the reference's %.4f\n"
                      "KL divergence  %.5f on average, %.5f at the 99th percentile\n"
                      "Top token      the same at %.2f%% of places",
                      result->reference_perplexity, result->kl, result->kl_p99, 100 * result->top1);
    console_print(CONSOLE_OUT, "\n");
}

static bool print_json(const char *name, const settings *given, const ingle_evaluation *result,
                       ingle_error *error) {
    json_object *report = json_object_new_object();
    bool ok = json_put_string(report, "model", name) &&
              json_put_integer(report, "tokens", result->tokens) &&
              json_put_integer(report, "context", result->context) &&
              json_put_number(report, "perplexity", result->perplexity) &&
              (!given->options.reference ||
               (json_put_string(report, "reference", given->options.reference) &&
                json_put_number(report, "reference_perplexity", result->reference_perplexity) &&
                json_put_number(report, "kl", result->kl) &&
                json_put_number(report, "kl_p99", result->kl_p99) &&
                json_put_number(report, "top1", result->top1)));
    ok = ok ? console_print_json(report, error) : error_memory(error);
    json_object_put(report);
    return ok;
}

int command_eval(int argc, char **argv) {
    model_settings model = {.options = {.progress = progress_show, .on_notice = progress_notice}};
    settings given = {.options.on_progress = progress_show_work};
    command_line line = {
        .usage = "[MODEL] --text FILE [FLAGS]",
        .about = "Measures a model's perplexity on a text, and how far its predictions are from "
                 "those of a reference. --quantize, --rule and --kv-cache-dtype apply to the model "
                 "alone.",
        .groups = (flag_group[]){{"Flags", model_flags, &model},
                                 {NULL, eval_flags, &given},
                                 {"Loading", weight_flags, &model},
                                 {NULL, tokenizer_flags, &model},
                                 {0}},
    };
    if (!model_parse_command(&line, argc, argv, &model))
        return line.exit_code;
    if (!given.path)
        return flags_refuse(&line, "name a text to measure on, with --text FILE");
    if (!given.options.context)
        given.options.context = model.options.max_model_len;
    ingle_error error;
    ingle_evaluation result;
    buffer text = {0};
    bool ok = input_read_corpus(given.path, &text, &given.options.corpus, &error) &&
              ingle_evaluate(model.name, &model.options, &given.options, &result, &error);
    buffer_free(&text);
    if (ok && given.as_json)
        ok = print_json(model_name(&model), &given, &result, &error);
    else if (ok)
        print_table(&given, &result);
    return ok ? EXIT_SUCCESS : progress_fail(&error);
}
