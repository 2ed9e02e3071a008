#include "cli/chat.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"
#include "cli/model_flags.h"
#include "cli/sampling_flags.h"

#include <limits.h>
#include <string.h>
#include <unistd.h>

typedef struct run_settings {
    model_settings model;
    sampling_settings sampling;
    const char *system;
    ingle_thinking thinking;
    bool raw;
    bool quiet;
} run_settings;

static bool flag_thinking(const flag *self, const char *value, void *field, ingle_error *error) {
    bool given;
    *(ingle_thinking *)field = strcmp(self->name, "think") ? INGLE_THINKING_OFF : INGLE_THINKING_ON;
    return flag_switch(self, value, &given, error);
}

static const flag run_flags[] = {
    {"system", "TEXT", flag_text, offsetof(run_settings, system), "The system prompt",
     .letter = 's'},
    {"think", NULL, flag_thinking, offsetof(run_settings, thinking),
     "Have the model think first, if it can"},
    {"no-think", NULL, flag_thinking, offsetof(run_settings, thinking),
     "Have it answer without thinking"},
    {"raw", NULL, flag_switch, offsetof(run_settings, raw),
     "Continue the text, without the chat template"},
    {"quiet", NULL, flag_switch, offsetof(run_settings, quiet),
     "Leave out the speed and memory figures", .letter = 'q'},
    {0},
};

static void add_text(buffer *text, const char *bytes, size_t size, const char *source) {
    size_t invalid = input_add_text(text, bytes, size);
    if (invalid > 0)
        console_note(STYLE_NOTICE, "%s is not valid UTF-8; U+FFFD stands in at %zu place%s.",
                     source, invalid, invalid == 1 ? "" : "s");
}

/* Adds standard input as a paragraph of its own, less the newline that ends a file. */
static bool add_piped_input(buffer *prompt, ingle_error *error) {
    buffer bytes = {0}, text = {0};
    bool ok = input_read(INPUT_MAX_PROMPT_BYTES, &bytes, error);
    if (ok)
        add_text(&text, bytes.data, bytes.size, "Standard input");
    if (ok && strlen(buffer_string(&text)) < text.size)
        ok = error_set(error, INGLE_ERROR_FORMAT,
                       "standard input holds NUL bytes, so it is not text; convert it first");
    buffer_truncate(&text, text.size - string_ends_with(buffer_string(&text), "\n"));
    buffer_add_string(prompt, prompt->size && text.size ? "\n\n" : "");
    buffer_add(prompt, text.data, text.size);
    prompt->failed |= text.failed;
    buffer_free(&bytes);
    buffer_free(&text);
    return ok;
}

static bool gather_prompt(const command_line *line, buffer *prompt, ingle_error *error) {
    for (int i = 0; i < line->word_count; i++) {
        buffer_add_string(prompt, i ? " " : "");
        add_text(prompt, line->words[i], strlen(line->words[i]), "The prompt");
    }
    return (isatty(STDIN_FILENO) || add_piped_input(prompt, error)) &&
           (!prompt->failed || error_memory(error)) &&
           (prompt->size > 0 ||
            error_set(error, INGLE_ERROR_ARGUMENT,
                      "the prompt is empty; give one as an argument or on standard input, or "
                      "give none in a terminal to chat"));
}

static answer_end answer_once(const answer_setup *setup, const chat_setup *chat, const char *text,
                              ingle_error *error) {
    if (chat->raw)
        return answer_raw(setup, text, error);
    ingle_message messages[] = {{"system", chat->system}, {"user", text}};
    ingle_conversation conversation = {.messages = messages + !chat->system,
                                       .message_count = chat->system ? 2 : 1,
                                       .thinking = chat->thinking};
    ingle_prompt *prompt = ingle_apply_template(setup->model, &conversation, error);
    answer_end end = prompt ? answer_prompt(setup, prompt, NULL, error) : ANSWER_FAILED;
    ingle_prompt_free(prompt);
    return end;
}

/* A NULL prompt starts a chat. */
static bool run_model(const run_settings *settings, const char *prompt, ingle_error *error) {
    model_settings one_user = settings->model;
    /* One context's KV cache is enough. A larger one would only fill with turns that were dropped.
     */
    one_user.options.small_cache = true;
    if (!one_user.options.max_num_seqs)
        one_user.options.max_num_seqs = 1;
    ingle_model *model = model_load(&one_user, error);
    if (!model)
        return false;
    answer_setup setup = {model, sampling_options(&settings->sampling, model), settings->quiet};
    chat_setup chat = {model_name(&settings->model), settings->system, settings->thinking,
                       .raw = settings->raw || !ingle_model_describe(model)->has_chat_template};
    if (chat.raw && !settings->raw && !settings->quiet)
        console_note(STYLE_DIM, "This model has no chat template, so it continues the text.");
    if (chat.raw && chat.system)
        console_note(STYLE_NOTICE, "--system has no effect without a chat template.");
    bool ok = prompt ? answer_once(&setup, &chat, prompt, error) != ANSWER_FAILED
                     : chat_run(&setup, &chat, error);
    ingle_model_free(model);
    return ok;
}

/* Other programs take the model as the first word. */
static void warn_of_model_as_prompt(const command_line *line, const model_settings *model) {
    const char *word = line->word_count > 0 ? line->words[0] : "", *slash = strchr(word, '/');
    if (!model->name && slash && !strchr(word, ' '))
        console_note(STYLE_NOTICE, "'%s' is taken as the prompt; name a model with --model.", word);
}

int command_run(int argc, char **argv) {
    run_settings settings = {0};
    command_line line = {
        .usage = "[PROMPT] [FLAGS]",
        .about = "Streams the answer to standard output; thinking and figures go to standard "
                 "error. Piped input, up to 16 MB, is added to the prompt. With no prompt it is a "
                 "chat. Put -- before a prompt that looks like a flag.",
        .groups = (flag_group[]){{"Flags", model_flags, &settings.model},
                                 {NULL, run_flags, &settings},
                                 {"Sampling (what is not given comes from the model)",
                                  sampling_flags, &settings.sampling},
                                 {"Loading", weight_flags, &settings.model},
                                 {NULL, tokenizer_flags, &settings.model},
                                 {NULL, template_flags, &settings.model},
                                 {"Engine", engine_flags, &settings.model},
                                 {0}},
        .max_words = INT_MAX,
    };
    if (!flags_parse(&line, argc, argv))
        return line.exit_code;
    warn_of_model_as_prompt(&line, &settings.model);
    buffer prompt = {0}, system = {0};
    if (settings.system) {
        add_text(&system, settings.system, strlen(settings.system), "The system prompt");
        settings.system = buffer_string(&system);
    }
    ingle_error error;
    bool is_chat = line.word_count == 0 && isatty(STDIN_FILENO);
    bool ok = (!system.failed || error_memory(&error)) &&
              (is_chat || gather_prompt(&line, &prompt, &error)) &&
              run_model(&settings, prompt.data, &error);
    buffer_free(&prompt);
    buffer_free(&system);
    return ok ? EXIT_SUCCESS : console_fail(&error);
}
