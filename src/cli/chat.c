#include "cli/chat.h"

#include "base/memory.h"
#include "cli/console.h"
#include "cli/editor.h"
#include "cli/typed_path.h"

#include <string.h>

enum { MAX_DRAGGED_LINES = 10 };

/* ---- The model ------------------------------------------------------------------------------- */

model_settings chat_model_settings(const chat *self, const char *name) {
    model_settings settings = self->loading;
    ingle_model_options *options = &settings.options;
    settings.name = name;
    if (strcmp(name, model_name(&self->loading)) != 0) {
        options->tokenizer = options->chat_template = options->draft_model = NULL;
        options->lora_count = 0;
    }
    /* One context's KV cache is enough. A larger one would only fill with turns that were dropped.
     */
    options->small_cache = true;
    options->max_num_seqs = MAX(options->max_num_seqs, 1);
    options->on_step = answer_count_step;
    return settings;
}

bool chat_load_model(chat *self, const char *name, ingle_error *error) {
    model_settings settings = chat_model_settings(self, name);
    if (!(self->model = model_load(&settings, error)))
        return false;
    if (!ingle_purpose_check(ingle_model_describe(self->model)->purpose, INGLE_PURPOSE_GENERATE,
                             name, error)) {
        ingle_model_free(self->model);
        self->model = NULL;
        return false;
    }
    self->model_name = name;
    self->raw = self->wants_raw || !ingle_model_describe(self->model)->has_chat_template;
    if (self->raw && !self->wants_raw && !self->quiet)
        console_note(STYLE_DIM, "This model has no chat template, so it continues the text.");
    if (self->raw && self->past.system)
        console_note(STYLE_NOTICE, "--system has no effect without a chat template.");
    return true;
}

void chat_show_model(const chat *self) {
    const ingle_model_info *info = ingle_model_describe(self->model);
    console_note(STYLE_DIM, "%s\n%s; %s; context window of %d tokens%s%s", self->model_name,
                 info->format, info->device, info->context,
                 info->sees_images ? "; sees images" : "",
                 info->hears_audio ? "; hears audio" : "");
}

bool chat_check_media(const chat *self, size_t index, const char *path, ingle_error *error) {
    if (self->raw)
        return error_set(error, INGLE_ERROR_UNSUPPORTED, "the %s %.300s needs a chat template",
                         attachments_kind(&self->attached, index), path);
    return attachments_check_media(&self->attached, index, path, self->model, error);
}

void chat_free(chat *self) {
    ingle_model_free(self->model);
    transcript_free(&self->past);
    attachments_free(&self->attached);
    json_object_put(self->taken_back);
    buffer_free(&self->schema);
    arena_free(&self->texts);
}

/* ---- Turns ----------------------------------------------------------------------------------- */

static answer_setup make_setup(chat *self) {
    answer_setup setup = {self->model, sampling_options(&self->sampling, self->model), self->quiet};
    setup.options.json_schema = self->schema.data;
    return setup;
}

bool chat_answer_once(chat *self, const char *text, ingle_error *error) {
    answer_setup setup = make_setup(self);
    if (self->raw)
        return answer_raw(&setup, text, error) != ANSWER_FAILED;
    if (!transcript_add(&self->past, attachments_message(&self->attached, text), error))
        return false;
    ingle_prompt *prompt = transcript_render(&self->past, self->model, 0, error);
    bool ok = prompt && answer_prompt(&setup, prompt, NULL, error) != ANSWER_FAILED;
    ingle_prompt_free(prompt);
    return ok;
}

static void tell_of_dropped(size_t messages) {
    if (messages)
        console_note(STYLE_NOTICE, "[The context window is full: dropped the oldest %zu turn%s.]",
                     messages / 2, messages == 2 ? "" : "s");
}

static bool make_room(void *user, ingle_request *request, int32_t answer_tokens) {
    chat *self = user;
    size_t first;
    ingle_prompt *prompt = transcript_fit(&self->past, self->model, answer_tokens, &first, NULL);
    bool ok = prompt && ingle_request_continue(request, prompt, NULL);
    if (ok)
        self->past.first = first;
    ingle_prompt_free(prompt);
    return ok;
}

static answer_end answer_last_message(chat *self, buffer *text, ingle_error *error) {
    size_t first;
    ingle_prompt *prompt = transcript_fit(&self->past, self->model, 0, &first, error);
    if (!prompt)
        return ANSWER_FAILED;
    tell_of_dropped(first - self->past.first);
    self->past.first = first;
    answer_setup setup = make_setup(self);
    setup.make_room = make_room;
    setup.user = self;
    answer_end end = answer_prompt(&setup, prompt, text, error);
    tell_of_dropped(self->past.first - first);
    ingle_prompt_free(prompt);
    return end;
}

static void show_end(answer_end end, const ingle_error *error) {
    if (end == ANSWER_INTERRUPTED && !console_is_broken())
        console_note(STYLE_DIM, "Stopped.");
    if (end == ANSWER_FAILED)
        console_fail(error);
}

/* Answers the last message. Returns false if it is stopped or refused before any of its answer. */
static bool add_answer(chat *self) {
    buffer text = {0};
    ingle_error error;
    answer_end end = answer_last_message(self, &text, &error);
    bool answered = end == ANSWER_GIVEN || text.size > 0;
    if (answered &&
        !(text.failed ? error_memory(&error)
                      : transcript_add_answer(&self->past, buffer_string(&text), &error))) {
        answered = false;
        end = ANSWER_FAILED;
    }
    buffer_free(&text);
    show_end(end, &error);
    return answered;
}

/* Takes over the message. One that gets no answer is taken back. */
static void take_turn(chat *self, json_object *message) {
    ingle_error error;
    json_object_put(self->taken_back);
    self->taken_back = NULL;
    if (self->raw && message) {
        answer_setup setup = make_setup(self);
        self->taken_back = message;
        show_end(answer_raw(&setup, transcript_text(message), &error), &error);
    } else if (!transcript_add(&self->past, message, &error)) {
        console_fail(&error);
    } else if (!add_answer(self)) {
        self->taken_back = transcript_take_last(&self->past);
    }
}

void chat_retry(chat *self) {
    if (self->taken_back) {
        take_turn(self, json_object_get(self->taken_back));
    } else if (self->raw || transcript_count(&self->past) == 0) {
        console_note(STYLE_NOTICE, "There is no message to answer again.");
    } else {
        json_object *old = transcript_take_last(&self->past);
        if (add_answer(self))
            json_object_put(old);
        else if (!transcript_add(&self->past, old, NULL))
            json_object_put(transcript_take_last(&self->past));
    }
}

static bool attach_dragged(chat *self, const char *path, ingle_error *error) {
    size_t index = json_length(self->attached.media);
    if (attachments_add_media(&self->attached, path, false, error) &&
        chat_check_media(self, index, path, error))
        return true;
    return error_set(error, error->status,
                     "%.800s. Nothing was sent; to send the path as text, put it in `backticks`",
                     error->message);
}

/* A log or a program that was pasted may well name an image. */
static bool is_document(const char *text) {
    size_t lines = 1;
    for (const char *at = text; (at = strchr(at, '\n')); at++)
        lines++;
    return lines > MAX_DRAGGED_LINES;
}

/* As after a slip, or a drag from another machine. The model might describe it all the same. */
static void tell_of_missing(const chat *self, const char *text, size_t at) {
    typed_path path;
    size_t size = ingle_model_describe(self->model)->sees_images
                      ? typed_path_find(text, at, typed_path_has_media_name, &path)
                      : 0;
    if (size && (!strchr(path.text, ' ') || size > strlen(path.text))) /* one word, or quoted */
        console_note(STYLE_NOTICE, "There is no file %s, so the model gets only its name.",
                     path.text);
}

/* Attaches the images and recordings whose paths are in the text, all or none, and appends the rest
 * of it. */
static bool take_dragged(chat *self, const char *text, buffer *rest, ingle_error *error) {
    size_t before = json_length(self->attached.media);
    bool stays_text = is_document(text);
    typed_path path;
    for (size_t at = 0; text[at];) {
        size_t size = typed_path_find(text, at, attachment_is_media, &path);
        if (!size) {
            if (!stays_text)
                tell_of_missing(self, text, at);
            buffer_add_byte(rest, text[at++]);
        } else if (stays_text) {
            console_note(STYLE_NOTICE, "In a text this long, %s is only a path; /image attaches.",
                         path.text);
            buffer_add_string(rest, text + at);
            break;
        } else if (attach_dragged(self, path.text, error)) {
            console_note(STYLE_DIM, "Attached the %s %s.",
                         attachments_kind(&self->attached, json_length(self->attached.media) - 1),
                         path.text);
            at += size;
            bool had_space = string_ends_with(buffer_string(rest), " ");
            at += had_space || !rest->size ? strspn(text + at, " ") : 0;
            buffer_truncate(rest, rest->size - (had_space && strchr("?!.,;:\n", text[at])));
        } else {
            attachments_trim_media(&self->attached, before);
            return false;
        }
    }
    return !rest->failed || error_memory(error);
}

void chat_say(chat *self, const char *text) {
    buffer rest = {0};
    ingle_error error;
    if (!self->model) {
        console_error("no model is loaded; choose one with /model");
    } else if (!take_dragged(self, text, &rest, &error)) {
        console_fail(&error);
    } else if (strspn(buffer_string(&rest), CHAT_BLANKS) == rest.size) {
        console_note(STYLE_DIM, "Now type your message, or /undo to drop what is attached.");
    } else {
        json_object *message = attachments_message(&self->attached, rest.data);
        attachments_free(&self->attached);
        take_turn(self, message);
    }
    buffer_free(&rest);
}

/* ---- The loop -------------------------------------------------------------------------------- */

static bool engine_runs(const chat *self) {
    ingle_stats stats = {.healthy = true};
    if (self->model)
        ingle_model_stats(self->model, &stats);
    return stats.healthy;
}

bool chat_run(chat *self, ingle_error *error) {
    editor *keyboard = editor_open(error);
    if (!keyboard)
        return false;
    chat_show_model(self);
    console_note(STYLE_DIM, "Type /help for commands, or Ctrl-D to leave.\n\n");
    console_catch_interrupts();
    while (!self->leaving && !console_is_broken()) {
        buffer entry = {0};
        self->leaving = !editor_read(keyboard, &entry);
        const char *text = buffer_string(&entry);
        if (entry.failed) {
            console_error("out of memory");
        } else if (!self->leaving && text[strspn(text, CHAT_BLANKS)]) {
            if (!chat_run_command(self, &entry))
                chat_say(self, text);
            if (!self->leaving && !engine_runs(self))
                console_note(STYLE_NOTICE, "The engine has stopped. /save keeps the conversation, "
                                           "and /model NAME loads a model.");
            console_print(CONSOLE_ERR, "%s", self->leaving ? "" : "\n");
        }
        buffer_free(&entry);
    }
    editor_close(keyboard);
    return engine_runs(self) || error_set(error, INGLE_ERROR_DEVICE, "the engine had stopped");
}
