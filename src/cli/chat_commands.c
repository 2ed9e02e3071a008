#include "base/file.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "cli/chat.h"
#include "cli/console.h"
#include "cli/input.h"
#include "cli/model_names.h"
#include "cli/saved_chat.h"
#include "cli/spelling.h"
#include "cli/typed_path.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

/* A command fills the error only for a failure that it has not shown. */
typedef bool command_fn(chat *self, const char *argument, ingle_error *error);

#define refuse(error, ...) error_set(error, INGLE_ERROR_ARGUMENT, __VA_ARGS__)

/* Moves past a word if the text begins with it. */
static bool take_word(const char **text, const char *word) {
    size_t size = strlen(word);
    if (strncasecmp(*text, word, size) != 0 || !strchr(CHAT_BLANKS, (*text)[size]))
        return false;
    *text += size + strspn(*text + size, CHAT_BLANKS);
    return true;
}

static bool needs_model(const chat *self, ingle_error *error) {
    return self->model || refuse(error, "no model is loaded; choose one with /model");
}

/* ---- The conversation ------------------------------------------------------------------------ */

static void forget_unsent(chat *self) {
    attachments_free(&self->attached);
    json_object_put(self->taken_back);
    self->taken_back = NULL;
}

static bool slash_clear(chat *self, const char *argument, ingle_error *error) {
    (void)argument, (void)error;
    transcript_clear(&self->past);
    forget_unsent(self);
    self->own_file = (struct stat){0};
    console_note(STYLE_DIM, "The conversation is cleared%s.",
                 self->past.system ? "; the system prompt stays" : "");
    return true;
}

static bool slash_retry(chat *self, const char *argument, ingle_error *error) {
    if (*argument)
        return refuse(error, "/retry takes nothing; to ask something else, /undo first");
    if (self->model)
        chat_retry(self);
    return needs_model(self, error);
}

static bool slash_undo(chat *self, const char *argument, ingle_error *error) {
    if (*argument)
        return refuse(error, "/undo takes nothing; repeat it to go further back");
    if (self->attached.count) {
        console_note(STYLE_DIM, "Dropped what was attached.");
    } else if (self->taken_back) {
        console_note(STYLE_DIM, "Took back your last message.");
    } else if (transcript_count(&self->past) == 0) {
        console_note(STYLE_NOTICE, "There is nothing to undo.");
    } else {
        json_object_put(transcript_take_last(&self->past));
        json_object_put(transcript_take_last(&self->past));
        console_note(STYLE_DIM, "Took back your last message and its answer.");
    }
    forget_unsent(self);
    return true;
}

/* ---- Files ----------------------------------------------------------------------------------- */

/* `command` is "image", "audio" or "read". */
static bool attach(chat *self, const char *argument, const char *command, ingle_error *error) {
    typed_path path;
    const char *rest = argument + typed_path_read(argument, &path);
    size_t index = json_length(self->attached.media);
    if (!*argument)
        return refuse(error, "give a file, and then any message: /%s FILE [TEXT]", command);
    bool is_media = strcmp(command, "read") != 0 || attachment_is_media(path.text);
    if (!(is_media ? needs_model(self, error) &&
                         attachments_add_media(&self->attached, path.text,
                                               strcmp(command, "audio") == 0, error) &&
                         chat_check_media(self, index, path.text, error)
                   : attachments_add_text(&self->attached, path.text, error))) {
        attachments_trim_media(&self->attached, index);
        return false;
    }
    rest += strspn(rest, CHAT_BLANKS);
    console_note(STYLE_DIM, "Attached %s%s%s%s%s.", is_media ? "the " : "",
                 is_media ? attachments_kind(&self->attached, index) : "", is_media ? " " : "",
                 path.text, *rest ? "" : " to your next message");
    if (*rest)
        chat_say(self, rest);
    return true;
}

static bool slash_image(chat *self, const char *argument, ingle_error *error) {
    return attach(self, argument, "image", error);
}

static bool slash_audio(chat *self, const char *argument, ingle_error *error) {
    return attach(self, argument, "audio", error);
}

static bool slash_read(chat *self, const char *argument, ingle_error *error) {
    return attach(self, argument, "read", error);
}

static bool is_own_file(const chat *self, const struct stat *file) {
    const struct stat *own = &self->own_file;
    return file->st_dev == own->st_dev && file->st_ino == own->st_ino &&
           file->st_size == own->st_size && file->st_mtime == own->st_mtime;
}

static bool slash_save(chat *self, const char *argument, ingle_error *error) {
    bool overwrites = take_word(&argument, "--overwrite");
    typed_path path;
    typed_path_read_all(argument, &path);
    struct stat found;
    bool exists = stat(path.text, &found) == 0;
    if (!*path.text)
        return refuse(error, "give a file: /save FILE");
    if (exists && !S_ISREG(found.st_mode))
        return refuse(error, "%.400s is not a regular file; give a file's name", path.text);
    if (exists && !overwrites && !is_own_file(self, &found))
        return refuse(error,
                      "%.400s exists, and holds something else; give another name, or use "
                      "/save --overwrite %.400s",
                      path.text, argument);
    if (!saved_chat_write(&self->past, self->model_name, path.text, error))
        return false;
    stat(path.text, &self->own_file);
    size_t turns = transcript_count(&self->past) / 2;
    console_note(STYLE_DIM, "Saved %zu turn%s to %s.", turns, turns == 1 ? "" : "s", path.text);
    return true;
}

static void show_loaded(const chat *self, const char *path, const char *model) {
    size_t count = transcript_count(&self->past);
    console_note(STYLE_DIM, "Loaded %zu turn%s from %s.", count / 2, count == 2 ? "" : "s", path);
    if (*model && strcmp(model, self->model_name) != 0)
        console_note(STYLE_DIM, "It was saved with %s; /model switches.", model);
    for (size_t i = count - MIN(count, 2); i < count; i++) {
        enum { SHOWN_BYTES = 300 };
        const char *text = transcript_text(json_object_array_get_idx(self->past.messages, i));
        size_t size = utf8_valid_size(text, MIN(strlen(text), SHOWN_BYTES));
        console_note(STYLE_DIM, "%s%.*s%s", i % 2 ? "" : "> ", (int)size, text,
                     text[size] ? "..." : "");
    }
}

static bool slash_load(chat *self, const char *argument, ingle_error *error) {
    typed_path path;
    typed_path_read_all(argument, &path);
    if (!*path.text)
        return refuse(error, "give a file that /save wrote: /load FILE");
    transcript loaded = {.thinking = self->past.thinking};
    buffer model = {0};
    bool ok = saved_chat_read(path.text, &loaded, &model, error);
    transcript_free(ok ? &self->past : &loaded);
    if (ok) {
        self->past = loaded;
        forget_unsent(self);
        stat(path.text, &self->own_file);
        show_loaded(self, path.text, buffer_string(&model));
    }
    buffer_free(&model);
    return ok;
}

/* ---- Settings -------------------------------------------------------------------------------- */

static bool slash_system(chat *self, const char *argument, ingle_error *error) {
    bool off = strcasecmp(argument, "off") == 0;
    if (self->raw)
        return refuse(error, "there is no system prompt without a chat template");
    if (!*argument)
        console_note(STYLE_DIM, "%s", self->past.system ? self->past.system : "None is set.");
    else if (transcript_set_system(&self->past, off ? NULL : argument, error))
        console_note(STYLE_DIM, "The system prompt is %s.", off ? "removed" : "set");
    else
        return false;
    return true;
}

static bool slash_think(chat *self, const char *argument, ingle_error *error) {
    bool on =
        *argument ? strcasecmp(argument, "on") == 0 : self->past.thinking == INGLE_THINKING_OFF;
    if (*argument && !on && strcasecmp(argument, "off") != 0)
        return refuse(error, "/think takes on or off, or nothing to switch");
    if (!needs_model(self, error))
        return false;
    if (self->raw || !ingle_model_describe(self->model)->can_think) {
        console_note(STYLE_NOTICE, "This model has no thinking to switch.");
    } else {
        self->past.thinking = on ? INGLE_THINKING_ON : INGLE_THINKING_OFF;
        console_note(STYLE_DIM, "Thinking is %s.", on ? "on" : "off");
    }
    return true;
}

static bool set_schema(chat *self, const char *value, ingle_error *error) {
    typed_path path;
    typed_path_read_all(value, &path);
    if (!strcasecmp(value, "default") || !strcasecmp(value, "off"))
        buffer_free(&self->schema);
    else if (*value && !input_read_schema(*value == '{' ? value : path.text, &self->schema, error))
        return false;
    console_note(STYLE_DIM, "%-19s %s", "json-schema", self->schema.size ? "set" : "none");
    return true;
}

static bool set_sampling(chat *self, const char *name, const char *value, ingle_error *error) {
    const flag *setting = sampling_find(name, error);
    if (!setting)
        return false;
    size_t size = strlen(value);
    bool is_quoted = size >= 2 && strchr("\"'", *value) && value[size - 1] == *value;
    const char *kept = arena_string(&self->texts, value + is_quoted, size - (is_quoted ? 2 : 0));
    if (!kept)
        return error_memory(error);
    if (size &&
        !sampling_set(&self->sampling, setting, strcasecmp(value, "default") ? kept : NULL, error))
        return false;
    sampling_show(&self->sampling, setting, self->model);
    return true;
}

/* Takes the flags' names, also with underscores, and Ollama's `/set parameter NAME VALUE`. */
static bool slash_set(chat *self, const char *argument, ingle_error *error) {
    if (!needs_model(self, error))
        return false;
    take_word(&argument, "parameter");
    if (take_word(&argument, "system"))
        return slash_system(self, argument, error);
    if (take_word(&argument, "think"))
        return slash_think(self, *argument ? argument : "on", error);
    if (take_word(&argument, "nothink"))
        return slash_think(self, "off", error);
    if (!*argument) {
        for (const flag *setting = sampling_flags; setting->name; setting++)
            sampling_show(&self->sampling, setting, self->model);
        return set_schema(self, "", error);
    }
    argument += strspn(argument, "-");
    size_t size = strcspn(argument, CHAT_BLANKS "=");
    char name[40] = {0};
    for (size_t i = 0; i < MIN(size, sizeof name - 1); i++)
        name[i] = (char)(argument[i] == '_' ? '-' : tolower((unsigned char)argument[i]));
    const char *value = argument + size + strspn(argument + size, CHAT_BLANKS);
    if (*value == '=')
        value += 1 + strspn(value + 1, CHAT_BLANKS);
    return strcmp(name, "json-schema") == 0 ? set_schema(self, value, error)
                                            : set_sampling(self, name, value, error);
}

static void list_model(void *user, const ingle_cached_model *model) {
    (void)user;
    if (model->complete && model->supported && model->purpose == INGLE_PURPOSE_GENERATE)
        console_note(STYLE_PLAIN, "  %s", model->id);
}

/* The old model goes first, as memory may not hold both. So the new one is inspected before that,
 * and the old one comes back if it fails all the same. */
static bool switch_model(chat *self, const char *name, ingle_error *error) {
    model_settings settings = chat_model_settings(self, name);
    ingle_model_info info;
    if (!model_inspect(&settings, &info, error) ||
        !ingle_purpose_check(info.purpose, INGLE_PURPOSE_GENERATE, name, error))
        return false;
    ingle_model_free(self->model);
    if (chat_load_model(self, name, error)) {
        self->past.first = 0;
        if (self->sampling.biases.count)
            console_note(STYLE_NOTICE, "logit-bias still applies, to this model's token ids.");
        return true;
    }
    ingle_error second;
    if (!chat_load_model(self, self->model_name, &second))
        console_fail(&second);
    return false;
}

static bool slash_model(chat *self, const char *argument, ingle_error *error) {
    if (!*argument) {
        if (self->model)
            chat_show_model(self);
        console_note(STYLE_DIM, "/model NAME switches to a folder, a GGUF file, a Hugging Face id "
                                "or any of these:");
        return ingle_list(list_model, NULL, error);
    }
    typed_path typed;
    typed_path_read_all(argument, &typed);
    const char *name = arena_string(&self->texts, typed.text, strlen(typed.text));
    if (!name)
        return error_memory(error);
    if (switch_model(self, model_names_complete(name), error)) {
        chat_show_model(self);
        return true;
    }
    console_fail(error);
    if (self->model)
        console_note(STYLE_DIM, "The model is still %s.", self->model_name);
    return true;
}

/* ---- The table ------------------------------------------------------------------------------- */

static bool slash_exit(chat *self, const char *argument, ingle_error *error) {
    (void)argument, (void)error;
    self->leaving = true;
    return true;
}

static command_fn slash_help;

static const struct {
    const char *name;
    command_fn *run;
    const char *help; /* NULL for another name of a command */
} commands[] = {
    {"image", slash_image, "/image FILE [TEXT]  Attach an image; or drag one in"},
    {"audio", slash_audio, "/audio FILE [TEXT]  Attach a recording, likewise"},
    {"read", slash_read, "/read FILE [TEXT]   Attach a text file"},
    {"retry", slash_retry, "/retry              Answer the last message again"},
    {"undo", slash_undo, "/undo               Take back what is attached, or the last turn"},
    {"clear", slash_clear, "/clear              Forget the conversation"},
    {"save", slash_save, "/save FILE          Save it, with its images and audio"},
    {"load", slash_load, "/load FILE          Go on with one that was saved"},
    {"model", slash_model, "/model [NAME]       List the models, or switch and keep talking"},
    {"set", slash_set, "/set [NAME VALUE]   Show or change settings; `default` resets one"},
    {"system", slash_system, "/system [TEXT|off]  Show, set or remove the system prompt"},
    {"think", slash_think, "/think [on|off]     Switch thinking"},
    {"help", slash_help, "/help               Show this"},
    {"exit", slash_exit, "/exit               Leave, as Ctrl-D does"},
    {"?", slash_help},
    {"bye", slash_exit},
    {"quit", slash_exit},
};

static bool slash_help(chat *self, const char *argument, ingle_error *error) {
    (void)self, (void)argument, (void)error;
    for (size_t i = 0; commands[i].help; i++)
        console_note(STYLE_PLAIN, "  %s", commands[i].help);
    console_note(STYLE_PLAIN,
                 "\n  Ctrl-C              Stop the answer, or clear the line\n"
                 "  Up, Down, Ctrl-R    Recall and search earlier messages\n"
                 "  Alt-Enter           Start a new line; or put \"\"\" around several lines\n\n"
                 "Pasted text is one message.\n"
                 "To send one that starts like a command, put a space first.");
    return true;
}

/* The length of the name in "/name ...". 0 for anything else, such as a path or a C comment. */
static size_t name_size_of(const char *entry) {
    size_t size = entry[0] == '/' ? strcspn(entry + 1, CHAT_BLANKS) : 0;
    for (size_t i = 0; size && i < COUNT_OF(commands); i++)
        if (strlen(commands[i].name) == size && !strncasecmp(entry + 1, commands[i].name, size))
            return size;
    return size && strspn(entry + 1, "abcdefghijklmnopqrstuvwxyz?") == size ? size : 0;
}

bool chat_run_command(chat *self, buffer *entry) {
    size_t name_size = name_size_of(entry->data);
    if (name_size == 0)
        return false;
    while (strchr(CHAT_BLANKS, entry->data[entry->size - 1]))
        buffer_truncate(entry, entry->size - 1);
    char *name = entry->data + 1;
    const char *argument = name + name_size + strspn(name + name_size, CHAT_BLANKS);
    name[name_size] = '\0';
    spelling guess = {.typed = name};
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcasecmp(name, commands[i].name) == 0) {
            ingle_error error;
            if (!commands[i].run(self, argument, &error))
                console_fail(&error);
            return true;
        }
        spelling_consider(&guess, commands[i].name);
    }
    if (guess.nearest)
        console_error("unknown command /%s; did you mean /%s?", name, guess.nearest);
    else
        console_error("unknown command /%s; /help lists them", name);
    return true;
}
