#include "cli/chat.h"

#include "base/memory.h"
#include "cli/console.h"
#include "cli/editor.h"
#include "cli/spelling.h"
#include "cli/transcript.h"

#include <string.h>

#define BLANKS " \t\n"

typedef struct chat {
    answer_setup answering;
    transcript past;
    bool raw;
    bool leaving;
} chat;

/* ---- Turns ----------------------------------------------------------------------------------- */

static void drop_oldest(chat *self, size_t messages) {
    if (messages == 0)
        return;
    transcript_remove(&self->past, 0, messages);
    console_end_line(CONSOLE_OUT);
    console_note(STYLE_NOTICE, "[The context window is full: dropped the oldest %zu turn%s.]",
                 messages / 2, messages == 2 ? "" : "s");
}

static bool make_room(void *user, ingle_request *request, int32_t answer_tokens) {
    chat *self = user;
    size_t left_out;
    ingle_prompt *prompt =
        transcript_fit(&self->past, self->answering.model, answer_tokens, &left_out, NULL);
    bool ok = prompt && ingle_request_continue(request, prompt, NULL);
    if (ok)
        drop_oldest(self, left_out);
    ingle_prompt_free(prompt);
    return ok;
}

static answer_end answer_last_message(chat *self, buffer *text, ingle_error *error) {
    size_t left_out;
    ingle_prompt *prompt = transcript_fit(&self->past, self->answering.model, 0, &left_out, error);
    if (!prompt)
        return ANSWER_FAILED;
    drop_oldest(self, left_out);
    answer_end end = answer_prompt(&self->answering, prompt, text, error);
    ingle_prompt_free(prompt);
    return end;
}

/* A message that is stopped or refused before any of its answer is taken back. */
static answer_end take_turn(chat *self, const char *message, ingle_error *error) {
    if (!transcript_add(&self->past, message, error))
        return ANSWER_FAILED;
    buffer text = {0};
    answer_end end = answer_last_message(self, &text, error);
    bool answered = end == ANSWER_GIVEN || text.size > 0;
    if (answered && !(text.failed ? error_memory(error)
                                  : transcript_add(&self->past, buffer_string(&text), error))) {
        answered = false;
        end = ANSWER_FAILED;
    }
    if (!answered)
        transcript_remove(&self->past, self->past.count - 1, 1);
    buffer_free(&text);
    return end;
}

/* ---- Commands -------------------------------------------------------------------------------- */

static void slash_clear(chat *self, const char *argument) {
    (void)argument;
    transcript_remove(&self->past, 0, self->past.count);
    console_note(STYLE_DIM, "The conversation is cleared%s.",
                 self->past.system ? "; the system prompt stays" : "");
}

static void slash_system(chat *self, const char *argument) {
    bool off = strcmp(argument, "off") == 0;
    ingle_error error;
    if (self->raw)
        console_error("there is no system prompt without a chat template");
    else if (!*argument)
        console_note(STYLE_DIM, "%s", self->past.system ? self->past.system : "None is set.");
    else if (transcript_set_system(&self->past, off ? NULL : argument, &error))
        console_note(STYLE_DIM, "The system prompt is %s.", off ? "removed" : "set");
    else
        console_fail(&error);
}

static void slash_think(chat *self, const char *argument) {
    bool on = *argument ? strcmp(argument, "on") == 0 : self->past.thinking == INGLE_THINKING_OFF;
    if (*argument && !on && strcmp(argument, "off") != 0) {
        console_error("/think takes on or off, or nothing to switch");
    } else if (self->raw || !ingle_model_describe(self->answering.model)->can_think) {
        console_note(STYLE_NOTICE, "This model has no thinking to switch.");
    } else {
        self->past.thinking = on ? INGLE_THINKING_ON : INGLE_THINKING_OFF;
        console_note(STYLE_DIM, "Thinking is %s.", on ? "on" : "off");
    }
}

static void slash_exit(chat *self, const char *argument) {
    (void)argument;
    self->leaving = true;
}

static void slash_help(chat *self, const char *argument);

static const struct {
    const char *name;
    void (*run)(chat *self, const char *argument);
    const char *help; /* NULL for another name of a command */
} slash_commands[] = {
    {"clear", slash_clear, "/clear              Forget the conversation"},
    {"system", slash_system, "/system [TEXT|off]  Show, set or remove the system prompt"},
    {"think", slash_think, "/think [on|off]     Switch thinking"},
    {"help", slash_help, "/help               Show this"},
    {"exit", slash_exit, "/exit               Leave, as Ctrl-D does"},
    {"?", slash_help},
    {"bye", slash_exit},
    {"quit", slash_exit},
};

static void slash_help(chat *self, const char *argument) {
    (void)self;
    (void)argument;
    for (size_t i = 0; slash_commands[i].help; i++)
        console_note(STYLE_PLAIN, "  %s", slash_commands[i].help);
    console_note(STYLE_PLAIN,
                 "\n  Ctrl-C              Stop the answer, or clear the line\n"
                 "  Up, Down, Ctrl-R    Recall and search earlier messages\n"
                 "  Alt-Enter           Start a new line; or put \"\"\" around several lines\n\n"
                 "Pasted text is one message.\n"
                 "To send one that starts like a command, put a space first.");
}

/* The length of the name in "/name ...". 0 for anything else, such as a path or a C comment. */
static size_t command_name_size(const char *entry) {
    size_t size = entry[0] == '/' ? strspn(entry + 1, "abcdefghijklmnopqrstuvwxyz?") : 0;
    return size > 0 && strchr(BLANKS, entry[1 + size]) ? size : 0;
}

static void run_command(chat *self, buffer *entry, size_t name_size) {
    while (strchr(BLANKS, entry->data[entry->size - 1]))
        buffer_truncate(entry, entry->size - 1);
    char *name = entry->data + 1, *argument = name + name_size + strspn(name + name_size, BLANKS);
    name[name_size] = '\0';
    spelling guess = {.typed = name};
    for (size_t i = 0; i < COUNT_OF(slash_commands); i++) {
        if (strcmp(name, slash_commands[i].name) == 0) {
            slash_commands[i].run(self, argument);
            return;
        }
        spelling_consider(&guess, slash_commands[i].name);
    }
    if (guess.nearest)
        console_error("unknown command /%s; did you mean /%s?", name, guess.nearest);
    else
        console_error("unknown command /%s; /help lists them", name);
}

/* ---- The loop -------------------------------------------------------------------------------- */

/* Fails only if the engine has stopped. */
static bool take_message(chat *self, const char *message, ingle_error *error) {
    answer_end end =
        self->raw ? answer_raw(&self->answering, message, error) : take_turn(self, message, error);
    if (end == ANSWER_INTERRUPTED && !console_is_broken())
        console_note(STYLE_DIM, "Stopped.");
    if (end != ANSWER_FAILED)
        return true;
    ingle_stats stats;
    ingle_model_stats(self->answering.model, &stats);
    if (!stats.healthy)
        return false;
    console_fail(error);
    return true;
}

static bool converse(chat *self, editor *keyboard, ingle_error *error) {
    bool ok = true;
    while (ok && !self->leaving && !console_is_broken()) {
        buffer entry = {0};
        self->leaving = !editor_read(keyboard, &entry);
        const char *text = buffer_string(&entry);
        if (entry.failed) {
            console_error("out of memory");
        } else if (!self->leaving && text[strspn(text, BLANKS)]) {
            size_t name_size = command_name_size(text);
            if (name_size > 0)
                run_command(self, &entry, name_size);
            else
                ok = take_message(self, text, error);
            console_print(CONSOLE_ERR, "%s", self->leaving ? "" : "\n");
        }
        buffer_free(&entry);
    }
    return ok;
}

bool chat_run(const answer_setup *answering, const chat_setup *setup, ingle_error *error) {
    chat self = {*answering, {.thinking = setup->thinking}, setup->raw};
    self.answering.make_room = setup->raw ? NULL : make_room;
    self.answering.user = &self;
    editor *keyboard = editor_open(error);
    bool ok = keyboard && transcript_set_system(&self.past, setup->system, error);
    if (ok) {
        const ingle_model_info *info = ingle_model_describe(answering->model);
        console_note(STYLE_DIM, "%s\n%s; %s; context window of %d tokens", setup->model_name,
                     info->format, info->device, info->context);
        console_note(STYLE_DIM, "Type /help for commands, or Ctrl-D to leave.\n\n");
        console_catch_interrupts();
        ok = converse(&self, keyboard, error);
    }
    editor_close(keyboard);
    transcript_free(&self.past);
    return ok;
}
