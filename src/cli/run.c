#include "base/memory.h"
#include "cli/chat.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"
#include "cli/model_names.h"
#include "cli/typed_path.h"

#include <limits.h>
#include <string.h>
#include <unistd.h>

typedef struct run_settings {
    chat talk;
    const char *system, *schema;
    struct media_paths {
        const char *items[INGLE_MAX_IMAGES];
        size_t count;
    } media[2]; /* images, and recordings */
} run_settings;

static bool flag_media(const flag *self, const char *value, void *field, ingle_error *error) {
    struct media_paths *paths = field;
    if (paths->count == INGLE_MAX_IMAGES)
        return error_set(error, INGLE_ERROR_ARGUMENT, "may be given %d times at most",
                         INGLE_MAX_IMAGES);
    return flag_name(self, value, &paths->items[paths->count++], error);
}

static const flag run_flags[] = {
    {"system", "TEXT", flag_text, offsetof(run_settings, system), "The system prompt",
     .letter = 's'},
    {"image", "FILE", flag_media, offsetof(run_settings, media[0]),
     "A JPEG, PNG or WebP image for the model to see; may be repeated", .letter = 'i'},
    {"audio", "FILE", flag_media, offsetof(run_settings, media[1]),
     "A recording, such as WAV or MP3, for the model to hear; may be repeated"},
    {"json-schema", "FILE", flag_name, offsetof(run_settings, schema),
     "Answer with JSON that this schema accepts: a file, or the schema itself"},
    {"think", NULL, flag_thinking, offsetof(run_settings, talk.past.thinking),
     "Have the model think first, if it can"},
    {"no-think", NULL, flag_thinking, offsetof(run_settings, talk.past.thinking),
     "Have it answer without thinking"},
    {"raw", NULL, flag_switch, offsetof(run_settings, talk.wants_raw),
     "Continue the text, without the chat template"},
    {"quiet", NULL, flag_switch, offsetof(run_settings, talk.quiet),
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

/* Takes the first word for the model, if it names one; or the one that follows a quoted prompt. */
static bool choose_model(command_line *line, model_settings *model, ingle_error *error) {
    word_meaning meaning = !model->name && line->free_word_count > 0
                               ? model_names_judge(line->words[0], error)
                               : WORD_PROMPT;
    if (meaning == WORD_UNCLEAR)
        return error_set(error, error->status,
                         "%.700s%s If that is your prompt, put -- before it: ingle run -- %.200s",
                         error->message, string_ends_with(error->message, "?") ? "" : ".",
                         line->words[0]);
    if (meaning == WORD_MODEL) {
        model->name = *line->words++;
        line->word_count--;
    } else if (!model->name && line->word_count == 2 && line->free_word_count == 2 &&
               strchr(line->words[0], ' ') && model_names_is_plain(line->words[1])) {
        model->name = line->words[--line->word_count];
    }
    model->name = model_names_complete(model->name);
    return true;
}

/* Before the model is loaded, so that a mistake costs no wait. */
static bool read_inputs(run_settings *settings, ingle_error *error) {
    chat *talk = &settings->talk;
    buffer system = {0};
    if (settings->system)
        add_text(&system, settings->system, strlen(settings->system), "The system prompt");
    bool ok =
        (!system.failed || error_memory(error)) &&
        (!settings->system || transcript_set_system(&talk->past, buffer_string(&system), error)) &&
        (!settings->schema || input_read_schema(settings->schema, &talk->schema, error));
    buffer_free(&system);
    for (size_t kind = 0; kind < COUNT_OF(settings->media); kind++)
        for (size_t i = 0; ok && i < settings->media[kind].count; i++)
            ok =
                attachments_add_media(&talk->attached, settings->media[kind].items[i], kind, error);
    return ok;
}

/* A script's prompt may hold anybody's text, so it attaches nothing. */
static void tell_of_media_paths(const command_line *line) {
    for (int i = 0; i < line->word_count; i++) {
        const char *word = line->words[i];
        const char *image =
            typed_path_has_media_name(word) && attachment_is_media(word) ? word : NULL;
        typed_path path;
        for (size_t at = 0; !image && word[at]; at++)
            image = typed_path_find(word, at, attachment_is_media, &path) ? path.text : NULL;
        if (image) {
            console_note(STYLE_NOTICE, "The model gets only the name of %s; %s it.", image,
                         typed_path_has_audio_name(image) ? "--audio plays" : "--image shows");
            return;
        }
    }
}

/* A NULL prompt starts a chat. */
static bool run_model(run_settings *settings, const command_line *line, const char *prompt,
                      ingle_error *error) {
    chat *talk = &settings->talk;
    if (!chat_load_model(talk, model_name(&talk->loading), error))
        return false;
    size_t index = 0;
    for (size_t kind = 0; kind < COUNT_OF(settings->media); kind++)
        for (size_t i = 0; i < settings->media[kind].count; i++, index++) {
            const char *path = settings->media[kind].items[i];
            if (!chat_check_media(talk, index, path, error))
                return false;
            if (!prompt)
                console_note(STYLE_DIM, "Attached the %s %s to your first message.",
                             attachments_kind(&talk->attached, index), path);
        }
    const ingle_model_info *info = ingle_model_describe(talk->model);
    if (!index && (info->sees_images || info->hears_audio))
        tell_of_media_paths(line);
    return prompt ? chat_answer_once(talk, prompt, error) : chat_run(talk, error);
}

int command_run(int argc, char **argv) {
    run_settings settings = {0};
    model_settings *model = &settings.talk.loading;
    command_line line = {
        .usage = "[MODEL] [PROMPT] [FLAGS]",
        .about = "Streams the answer to standard output; thinking and figures go to standard "
                 "error. Piped input, up to 16 MB, is added to the prompt. With no prompt it is a "
                 "chat. The first word is the model if it names one. With --model, or after --, "
                 "every word is the prompt's.",
        .groups = (flag_group[]){{"Flags", model_flags, model},
                                 {NULL, run_flags, &settings},
                                 {"Sampling (what is not given comes from the model)",
                                  sampling_flags, &settings.talk.sampling},
                                 {"Loading", weight_flags, model},
                                 {NULL, tokenizer_flags, model},
                                 {NULL, template_flags, model},
                                 {"Engine", engine_flags, model},
                                 {0}},
        .max_words = INT_MAX,
    };
    if (!flags_parse(&line, argc, argv))
        return line.exit_code;
    buffer prompt = {0};
    ingle_error error;
    bool ok =
        read_inputs(&settings, &error) && choose_model(&line, model, &error) &&
        ((line.word_count == 0 && isatty(STDIN_FILENO)) || gather_prompt(&line, &prompt, &error)) &&
        run_model(&settings, &line, prompt.data, &error);
    buffer_free(&prompt);
    chat_free(&settings.talk);
    return ok ? EXIT_SUCCESS : console_fail(&error);
}
