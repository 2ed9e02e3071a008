#include "cli/completion.h"

#include "base/embedded.h"
#include "base/memory.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/flags.h"

#include <stdio.h>
#include <string.h>

extern const embedded_file completion_scripts[];

typedef struct question {
    int count;
    char **words;
    const char *typed; /* the last word, or its part after "--flag=" */
} question;

void completion_offer(const char *typed, const char *choice, const char *about) {
    if (string_starts_with(choice, typed))
        console_print(CONSOLE_OUT, "%s%s%s\n", choice, about ? "\t" : "", about ? about : "");
}

static void offer_files(void) {
    console_print(CONSOLE_OUT, ":files\n");
}

/* A value after "--flag=" is offered as the whole word. */
static void offer_value(const question *self, const char *value, size_t size) {
    const char *word = self->words[self->count - 1];
    char *whole = string_format("%.*s%.*s", (int)(self->typed - word), word, (int)size, value);
    if (whole)
        completion_offer(word, whole, NULL);
    free(whole);
}

/* Of "add|list|remove NAME", those three. */
static void offer_alternatives(const question *self, const char *list) {
    for (size_t size; (size = strspn(list, "abcdefghijklmnopqrstuvwxyz0123456789-"));
         list += size + 1) {
        offer_value(self, list, size);
        if (list[size] != '|')
            break;
    }
}

/* A name without its owner is offered only once it has been begun. */
static void offer_model(void *user, const ingle_cached_model *model) {
    const question *self = user;
    const char *slash = strchr(model->id, '/');
    offer_value(self, model->id, strlen(model->id));
    if (slash && !model->tool && *self->typed && !string_starts_with(model->id, self->typed) &&
        strcmp(self->words[0], "rm") != 0)
        offer_value(self, slash + 1, strlen(slash + 1));
}

static void offer_for_flag(question *self, const flag *option) {
    static const struct {
        const char *name, *values;
    } known[] = {
        {"device", "auto|cuda|metal|webgpu|cpu|reference"},
        {"kv-cache-dtype", "auto|int8"},
        {"quantize", "2|3|4|5|6|8|fp8|mxfp4|mxfp8|nvfp4"},
        {"log-level", "error|info|debug"},
    };
    static const char *const paths[] = {"MODEL", "FILE", "PATH", "DIR", "FOLDER"};
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (strcmp(option->name, known[i].name) == 0)
            offer_alternatives(self, known[i].values);
    if (strchr(option->placeholder, '|'))
        offer_alternatives(self, option->placeholder);
    if (strcmp(option->placeholder, "MODEL") == 0)
        ingle_list(offer_model, self, NULL);
    for (size_t i = 0; i < COUNT_OF(paths); i++)
        if (strcmp(option->placeholder, paths[i]) == 0)
            offer_files();
}

static void offer_flags(const command_line *line, const char *typed) {
    for (const flag_group *group = line->groups; group->flags; group++)
        for (const flag *option = group->flags; option->name; option++) {
            char name[64];
            snprintf(name, sizeof name, "--%s", option->name);
            completion_offer(typed, name, option->help);
        }
    completion_offer(typed, "--help", "List the flags");
}

/* The command's help gives each in backticks. */
static void offer_actions(const question *self, const char *about) {
    for (const char *at = about; (at = strstr(at, " `"));) {
        at += strlen(" `");
        if (!string_starts_with(at, "ingle "))
            offer_alternatives(self, at);
    }
}

/* The usage says what the words that are not flags are. */
static void offer_for_word(question *self, const command_line *line, int earlier_words) {
    const char *usage = line->usage + (line->usage[0] == '[');
    bool is_first = earlier_words == 0 || string_starts_with(usage, "MODEL...");
    if (is_first && (string_starts_with(usage, "MODEL") || string_starts_with(usage, "OWNER/")))
        ingle_list(offer_model, self, NULL);
    if (is_first && string_starts_with(usage, "ACTION"))
        offer_actions(self, line->about);
    if (is_first)
        offer_alternatives(self, usage);
    if (is_first && strcmp(self->words[0], "rm") != 0 &&
        (string_starts_with(usage, "MODEL") || string_starts_with(usage, "PATH") ||
         string_starts_with(usage, "IN.")))
        offer_files();
}

static void answer(const command_line *line, void *user) {
    question *self = user;
    const flag *open = NULL; /* that waits for its value */
    int earlier_words = 0;
    for (int i = 1; i < self->count - 1; i++) {
        const char *word = self->words[i];
        if (!open && strcmp(word, "--") == 0)
            return;
        earlier_words += !open && word[0] != '-';
        open = open || strchr(word, '=') ? NULL : flags_find(line, word);
        open = open && open->placeholder ? open : NULL;
    }
    const char *equals = strchr(self->typed, '=');
    if (!open && equals && (open = flags_find(line, self->typed)))
        self->typed = equals + 1;
    if (open && open->placeholder)
        offer_for_flag(self, open);
    else if (self->typed[0] == '-')
        offer_flags(line, self->typed);
    else
        offer_for_word(self, line, earlier_words);
}

void completion_of_command(int (*command)(int argc, char **argv), int count, char **words) {
    question asked = {count, words, words[count - 1]};
    flags_divert_help(answer, &asked);
    command(2, (char *[]){words[0], "--help", NULL});
    flags_divert_help(NULL, NULL);
}

int command_completion(int argc, char **argv) {
    static const struct {
        const char *shell, *file;
    } shells[] = {{"bash", "ingle.bash"}, {"zsh", "_ingle"}, {"fish", "ingle.fish"}};
    command_line line = {
        .usage = "bash|zsh|fish",
        .about = "Prints the script that completes commands, flags and models' names. A package "
                 "installs it. Otherwise put `eval \"$(ingle completion bash)\"` in ~/.bashrc, the "
                 "same with zsh in ~/.zshrc after compinit, or `ingle completion fish | source` in "
                 "config.fish.",
        .groups = (flag_group[]){{0}},
        .max_words = 1,
    };
    if (!flags_parse(&line, argc, argv))
        return line.exit_code;
    for (size_t i = 0; line.word_count && i < COUNT_OF(shells); i++)
        if (strcmp(line.words[0], shells[i].shell) == 0) {
            console_print(CONSOLE_OUT, "%s",
                          embedded_find(completion_scripts, shells[i].file)->bytes);
            return EXIT_SUCCESS;
        }
    return flags_refuse(&line, "name the shell: bash, zsh or fish");
}
