#include "base/hash.h"
#include "base/system.h"
#include "cli/batch_identity.h"
#include "cli/batch_run.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"
#include "cli/model_names.h"
#include "cli/progress.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

typedef struct batch_settings {
    model_settings model;
    sampling_settings sampling;
    const char *output, *schema;
    batch_rules rules;
    buffer model_of_lines; /* the first that they name */
    buffer name, system, schema_text;
} batch_settings;

#define SETTING(field) offsetof(batch_settings, field)

static const flag batch_flags[] = {
    {"output", "FILE", flag_name, SETTING(output),
     "Where the results go, or - for standard output. A run that was stopped goes on from there",
     .letter = 'o'},
    {"model", "MODEL", flag_name, SETTING(model.name),
     "Answers every line (default: the one that the lines name, or " INGLE_DEFAULT_MODEL ")",
     .letter = 'm'},
    {"raw", NULL, flag_switch, SETTING(rules.is_raw),
     "Continue plain prompts, without the chat template"},
    {0},
};

static const flag request_flags[] = {
    {"system", "TEXT", flag_text, SETTING(rules.system), "The system prompt", .letter = 's'},
    {"json-schema", "FILE", flag_name, SETTING(schema),
     "Answer with JSON that this schema accepts: a file, or the schema itself"},
    {"think", NULL, flag_thinking, SETTING(rules.thinking),
     "Have the model think first, if it can"},
    {"no-think", NULL, flag_thinking, SETTING(rules.thinking), "Have it answer without thinking"},
    {0},
};

/* ---- Before the model is loaded -------------------------------------------------------------- */

static char first_byte(const batch_line *line) {
    return line->text.data[strspn(line->text.data, " \t")];
}

/* A list that goes on over several lines, or that holds the requests themselves. */
static bool is_whole_list(const batch_line *line) {
    const char *text = line->text.data + strspn(line->text.data, " \t");
    const char *rest = text + 1 + strspn(text + 1, " \t");
    if (*text != '[' || !*rest)
        return *text == '[';
    json_object *list = NULL;
    json_parse(line->text.data, line->text.size, JSON_STRICT, &list, NULL);
    json_object *item = json_length(list) ? json_object_array_get_idx(list, 0) : NULL;
    bool has_requests = json_get(item, "body") || json_get(item, "prompt") ||
                        json_get(item, "messages") || json_object_is_type(item, json_type_string);
    json_object_put(list);
    return has_requests;
}

/* From this line on: whether any is an object or messages, or half are strings. Prose too may begin
 * with a quotation mark or a bracket. */
static bool has_json_lines(batch_input *input, batch_line *line) {
    uint64_t strings = 0;
    do {
        const char *text = line->text.data + strspn(line->text.data, " \t");
        if (*text == '{' || (*text == '[' && text[1 + strspn(text + 1, " \t")] == '{'))
            return true;
        const char *end = *text == '"' ? strrchr(text + 1, '"') : NULL;
        strings += end && !end[1 + strspn(end + 1, " \t")];
    } while (batch_input_next(input, line));
    return 2 * strings >= input->number;
}

static bool find_format(batch *work, batch_line *line, ingle_error *error) {
    batch_input *input = &work->input;
    const char *dot = strrchr(input->name, '.');
    if (!batch_input_next(input, line))
        return error_pass(&input->fault, error);
    if (memchr(line->text.data, '\0', line->text.size))
        return error_set(error, INGLE_ERROR_FORMAT,
                         "%s is not text; if it is compressed, unpack it, and save it as UTF-8",
                         input->name);
    if ((work->rules.is_text = dot && strcasecmp(dot, ".txt") == 0 && first_byte(line) != '{'))
        return true;
    if (dot && (strcasecmp(dot, ".csv") == 0 || strcasecmp(dot, ".tsv") == 0))
        return error_set(error, INGLE_ERROR_FORMAT,
                         "%s is a table; convert it to JSON lines, or name it .txt if each whole "
                         "line is a prompt",
                         input->name);
    if (is_whole_list(line) || strcmp(line->text.data, "{") == 0)
        return error_set(error, INGLE_ERROR_FORMAT,
                         "%s is JSON, but not one request to a line; convert it with jq -c '%s'",
                         input->name, first_byte(line) == '[' ? ".[]" : ".");
    work->rules.is_text = !has_json_lines(input, line);
    return error_pass(&input->fault, error);
}

/* A failure is run again once its line has changed. A result must stay true. */
static bool check_entry(batch *work, const batch_line *line, ingle_error *error) {
    batch_entry entry;
    if (!batch_ledger_find(work->output.ledger, line->number, &entry) ||
        entry.digest == line->digest)
        return true;
    if (entry.failed)
        batch_output_drop(&work->output, &entry);
    return entry.failed ||
           error_set(error, INGLE_ERROR_FORMAT,
                     "line %" PRIu64 " of %s is not the request that %s has answered, so the input "
                     "has changed; put it back, or name another output",
                     line->place, work->input.name, work->output.path);
}

static bool check_model_name(batch_settings *settings, const batch_request *request, uint64_t place,
                             ingle_error *error) {
    const char *name = json_get_string(request->body, "model");
    buffer *first = &settings->model_of_lines;
    if (settings->model.name || !name || !*name)
        return true;
    if (!first->size)
        buffer_add_string(first, name);
    return strcasecmp(name, buffer_string(first)) == 0 ||
           error_set(error, INGLE_ERROR_ARGUMENT,
                     "line %" PRIu64
                     " names the model %.200s, and an earlier one %.200s; split the "
                     "file, or choose one for all with --model",
                     place, name, buffer_string(first));
}

/* Counts the requests, and holds them against the output. */
static bool survey(batch *work, batch_settings *settings, batch_line *line, ingle_error *error) {
    uint64_t repeats = 0, first_repeat = 0;
    bool ok = true;
    console_status("Reading %s", work->input.name);
    batch_input_rewind(&work->input);
    while (ok && batch_input_next(&work->input, line)) {
        batch_request request = {0};
        batch_request_read(&request, line, &(batch_rules){work->rules.is_text, true},
                           &(failure){0});
        const buffer *id = &request.custom_id;
        if (!batch_ledger_add_id(work->output.ledger, batch_digest(id->data, id->size)) &&
            !repeats++)
            first_repeat = line->place;
        ok = check_entry(work, line, error) &&
             check_model_name(settings, &request, line->place, error);
        batch_request_free(&request);
    }
    work->total = work->input.number;
    ok = ok && error_pass(&work->input.fault, error) &&
         batch_ledger_check(work->output.ledger, error);
    if (ok && repeats)
        console_note(STYLE_NOTICE,
                     "A custom_id is repeated %" PRIu64 " time%s, first on line %" PRIu64
                     ". Each line is answered, and the results end in the input's order.",
                     repeats, repeats == 1 ? "" : "s", first_repeat);
    return ok;
}

/* ---- With the model -------------------------------------------------------------------------- */

static ingle_request_options request_defaults(const void *sampling, const ingle_model *model) {
    return sampling_options(sampling, model);
}

static bool load(batch *work, batch_settings *settings, ingle_error *error) {
    model_settings *model = &settings->model;
    const char *named = settings->model_of_lines.data;
    model->name = model_names_complete(named ? named : model->name);
    model->options.small_cache = true; /* prefixes that no line shares would fill a larger one */
    if (!(work->served.model = model_load(model, error)))
        return named && error_set(error, error->status,
                                  "the lines name the model %.100s; to use another, give --model. "
                                  "%.800s",
                                  named, error->message);
    input_add_text(&settings->name, model_name(model), strlen(model_name(model)));
    work->served.name = buffer_string(&settings->name);
    work->served.store = store_new(0); /* no later request could name a response */
    work->defaults = (job_defaults){request_defaults, &settings->sampling};
    const ingle_model_info *info = ingle_model_describe(work->served.model);
    work->rules.embeds = info->purpose == INGLE_PURPOSE_EMBED;
    work->rules.is_raw |= !info->has_chat_template;
    work->model = batch_identify_model(work->served.model, model);
    work->settings = batch_identify_settings(&work->rules, &settings->sampling, work->served.model);
    work->failure_settings = (uint32_t)hash_add(work->settings, (uint64_t)info->context);
    return work->served.store || error_memory(error);
}

static bool check_earlier_runs(batch *work, ingle_error *error) {
    batch_output *output = &work->output;
    for (batch_entry entry = {0}; batch_ledger_next(output->ledger, entry.number + 1, &entry);) {
        const char *fault =
            entry.number > work->total   ? "has results beyond the input's end, so that has changed"
            : entry.model != work->model ? "was written by another model"
            : entry.settings != (entry.failed ? work->failure_settings : work->settings)
                ? "was written with other settings for sampling or prompts"
                : NULL;
        if (fault && !entry.failed)
            return error_set(error, INGLE_ERROR_FORMAT,
                             "%s %s; run it as before, or name another output", output->path,
                             fault);
        if (fault)
            batch_output_drop(output, &entry);
    }
    return batch_ledger_check(output->ledger, error);
}

static void show_summary(const batch *work) {
    const batch_output *output = &work->output;
    console_note(STYLE_PLAIN, "%" PRIu64 " answered and %" PRIu64 " failed, in %s.",
                 output->count - output->failed, output->failed, output->path);
    if (work->done)
        console_note(STYLE_DIM,
                     "%" PRIu64 " in %.2f s | prompts %" PRId64 " tokens (%" PRId64
                     " cached) | answers %" PRId64 " tokens, %.1f/s | peak memory %s",
                     work->done, work->seconds, work->usage.prompt_tokens,
                     work->usage.cached_tokens, work->usage.generated_tokens,
                     (double)work->usage.generated_tokens / work->seconds,
                     string_bytes(system_peak_rss_bytes()).text);
}

static bool run(batch *work, ingle_error *error) {
    batch_output *output = &work->output;
    console_catch_interrupts();
    if (!check_earlier_runs(work, error) || !batch_output_begin(output, error))
        return false;
    if (output->count)
        console_note(STYLE_PLAIN, "%s has %" PRIu64 " of the %" PRIu64 " results already.",
                     output->path, output->count, work->total);
    if (!batch_run(work, error) || !batch_output_finish(output, error)) {
        if (!output->is_stream)
            console_note(STYLE_NOTICE,
                         "Stopped with %" PRIu64 " of %" PRIu64 " done. The same command goes on "
                         "from there.",
                         output->count, work->total);
        return false;
    }
    show_summary(work);
    return output->failed < output->count ||
           error_set(error, INGLE_ERROR_FORMAT, "every line has failed");
}

static bool read_rules(batch *work, batch_settings *settings, ingle_error *error) {
    const char *system = settings->rules.system;
    if (settings->schema && !input_read_schema(settings->schema, &settings->schema_text, error))
        return false;
    if (system)
        input_add_text(&settings->system, system, strlen(system));
    work->rules = settings->rules;
    work->rules.system = system ? buffer_string(&settings->system) : NULL;
    work->rules.schema = settings->schema_text.data;
    return !settings->system.failed || error_memory(error);
}

static bool run_file(const char *path, batch_settings *settings, ingle_error *error) {
    batch work = {.output.file = -1};
    batch_line line = {0};
    bool ok = read_rules(&work, settings, error) && batch_input_open(&work.input, path, error) &&
              find_format(&work, &line, error) &&
              batch_output_open(&work.output, settings->output, error) &&
              survey(&work, settings, &line, error) &&
              (work.total || error_set(error, INGLE_ERROR_FORMAT, "%s is empty", work.input.name));
    buffer_free(&line.text);
    if (ok && work.rules.is_text)
        console_note(STYLE_DIM, "%s is plain text, so each line is a prompt.", work.input.name);
    ok = ok && load(&work, settings, error) && run(&work, error);
    ingle_model_free(work.served.model);
    if (work.served.store)
        store_free(work.served.store);
    batch_output_close(&work.output);
    batch_input_close(&work.input);
    return ok;
}

int command_batch(int argc, char **argv) {
    batch_settings settings = {.model.picks_loras = true};
    command_line line = {
        .usage = "IN.jsonl -o OUT.jsonl [FLAGS]",
        .about = "Answers a file of requests, with the engine kept full, and writes OpenAI's batch "
                 "output. A line is one of OpenAI's for chat, completions, embeddings or "
                 "responses; an object with \"prompt\" or \"messages\"; a list of messages; or a "
                 "prompt. A bad line gets an error, and the rest go on. IN may be - for standard "
                 "input.",
        .groups = (flag_group[]){{"Flags", batch_flags, &settings},
                                 {"Where a line does not say", request_flags, &settings},
                                 {NULL, sampling_flags, &settings.sampling},
                                 {"Loading", weight_flags, &settings.model},
                                 {NULL, tokenizer_flags, &settings.model},
                                 {NULL, template_flags, &settings.model},
                                 {"Engine", engine_flags, &settings.model},
                                 {0}},
        .max_words = 1,
    };
    if (!flags_parse(&line, argc, argv))
        return line.exit_code;
    if (line.word_count == 0)
        return flags_refuse(&line, "give the file of requests");
    if (!settings.output)
        return flags_refuse(&line, "give a file for the results, with -o");
    ingle_error error;
    bool ok = run_file(line.words[0], &settings, &error);
    buffer_free(&settings.model_of_lines);
    buffer_free(&settings.name);
    buffer_free(&settings.system);
    buffer_free(&settings.schema_text);
    return ok ? EXIT_SUCCESS : progress_fail(&error);
}
