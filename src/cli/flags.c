#include "cli/flags.h"

#include "base/memory.h"
#include "cli/console.h"
#include "cli/spelling.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

enum { HELP_INDENT = 30, HELP_COLUMNS = 80 };

/* ---- Values ---------------------------------------------------------------------------------- */

bool flag_switch(const flag *self, const char *value, void *field, ingle_error *error) {
    (void)self;
    *(bool *)field = true;
    return !value || error_set(error, INGLE_ERROR_ARGUMENT, "takes no value");
}

bool flag_thinking(const flag *self, const char *value, void *field, ingle_error *error) {
    bool given;
    *(ingle_thinking *)field = strcmp(self->name, "think") ? INGLE_THINKING_OFF : INGLE_THINKING_ON;
    return flag_switch(self, value, &given, error);
}

bool flag_text(const flag *self, const char *value, void *field, ingle_error *error) {
    (void)self;
    (void)error;
    *(const char **)field = value;
    return true;
}

bool flag_name(const flag *self, const char *value, void *field, ingle_error *error) {
    return *value ? flag_text(self, value, field, error)
                  : error_set(error, INGLE_ERROR_ARGUMENT, "must not be empty");
}

static bool read_number(const flag *self, const char *value, bool whole, double *number,
                        ingle_error *error) {
    char *end;
    *number = strtod(value, &end);
    if (end > value && !*end && *number >= self->min && *number <= self->max &&
        (!whole || *number == floor(*number)))
        return true;
    return error_set(error, INGLE_ERROR_ARGUMENT, "takes a %snumber from %.10g to %.10g, not '%s'",
                     whole ? "whole " : "", self->min, self->max, value);
}

bool flag_integer(const flag *self, const char *value, void *field, ingle_error *error) {
    double number;
    if (!read_number(self, value, true, &number, error))
        return false;
    *(int32_t *)field = (int32_t)number;
    return true;
}

bool flag_number(const flag *self, const char *value, void *field, ingle_error *error) {
    return read_number(self, value, false, field, error);
}

bool flag_optional_integer(const flag *self, const char *value, void *field, ingle_error *error) {
    optional_number *number = field;
    number->given = true;
    return read_number(self, value, true, &number->value, error);
}

bool flag_optional_number(const flag *self, const char *value, void *field, ingle_error *error) {
    optional_number *number = field;
    number->given = true;
    return read_number(self, value, false, &number->value, error);
}

/* The bytes in a unit such as "", "B", "M", "MB" or "MiB"; 0 for anything else. */
static double unit_bytes(const char *unit) {
    static const char prefixes[] = "kmgt";
    const char *prefix = *unit ? strchr(prefixes, tolower((unsigned char)*unit)) : NULL;
    double power = prefix ? (double)(prefix - prefixes + 1) : 0;
    unit += prefix != NULL;
    if (!*unit || strcasecmp(unit, "b") == 0)
        return pow(1000, power);
    return prefix && (!strcasecmp(unit, "i") || !strcasecmp(unit, "ib")) ? pow(1024, power) : 0;
}

bool flag_bytes(const flag *self, const char *value, void *field, ingle_error *error) {
    char *unit;
    double bytes = strtod(value, &unit);
    double scale = unit > value ? unit_bytes(unit + (*unit == ' ')) : 0;
    bytes = round(bytes * scale);
    if (!(scale > 0 && bytes >= self->min && bytes <= self->max))
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "takes a size from %s to %s, such as 512MB or 2GiB, not '%s'",
                         string_bytes((uint64_t)self->min).text,
                         string_bytes((uint64_t)self->max).text, value);
    *(uint64_t *)field = (uint64_t)bytes;
    return true;
}

/* ---- Help ------------------------------------------------------------------------------------ */

/* Goes on from `column`, and starts each line at `indent`. */
static void print_wrapped(const char *text, int column, int indent) {
    while (*text) {
        int size = (int)strcspn(text, " ");
        if (column > indent && column + 1 + size > HELP_COLUMNS) {
            console_print(CONSOLE_OUT, "\n");
            column = 0;
        }
        int gap = column <= indent ? indent - column : 1;
        console_print(CONSOLE_OUT, "%*s%.*s", gap, "", size, text);
        column += gap + size;
        text += size + (text[size] == ' ');
    }
    console_print(CONSOLE_OUT, "\n");
}

static void print_flag(const flag *option) {
    char letter[] = {'-', option->letter, ',', '\0'}, label[HELP_COLUMNS];
    int size = snprintf(label, sizeof label, "  %3s --%s %s ", option->letter ? letter : "",
                        option->name, option->placeholder ? option->placeholder : "");
    bool fits = size <= HELP_INDENT;
    console_print(CONSOLE_OUT, "%.*s%s", size - 1, label, fits ? "" : "\n");
    print_wrapped(option->help, fits ? size - 1 : 0, HELP_INDENT);
}

static struct {
    void (*visit)(const command_line *line, void *user);
    void *user;
} diversion;

void flags_divert_help(void (*visit)(const command_line *line, void *user), void *user) {
    diversion.visit = visit;
    diversion.user = user;
}

static void print_help(const command_line *line) {
    if (diversion.visit) {
        diversion.visit(line, diversion.user);
        return;
    }
    console_print(CONSOLE_OUT, "Usage: ingle %s %s\n\n", line->command, line->usage);
    print_wrapped(line->about, 0, 0);
    for (const flag_group *group = line->groups; group->flags; group++) {
        if (group->title)
            console_print(CONSOLE_OUT, "\n%s:\n", group->title);
        for (const flag *option = group->flags; option->name; option++)
            print_flag(option);
    }
}

/* ---- Parsing --------------------------------------------------------------------------------- */

/* A prompt such as "-5 + 3?" or "--- a list" is not a flag. */
static bool is_flag(const char *word) {
    return word[0] == '-' && isalpha((unsigned char)word[word[1] == '-' ? 2 : 1]);
}

/* `typed` is "--name" or "-n". */
static const flag *find_flag(const command_line *line, const char *typed, void **field,
                             ingle_error *error) {
    bool is_long = typed[1] == '-';
    spelling guess = {.typed = typed + 1 + is_long};
    for (const flag_group *group = line->groups; group->flags; group++)
        for (const flag *option = group->flags; option->name; option++) {
            if (is_long ? !strcmp(typed + 2, option->name)
                        : typed[1] == option->letter && !typed[2]) {
                *field = (char *)group->settings + option->offset;
                return option;
            }
            spelling_consider(&guess, option->name);
        }
    spelling_consider(&guess, "help");
    if (guess.nearest)
        error_write(error, INGLE_ERROR_ARGUMENT, "unknown flag %s; did you mean --%s?", typed,
                    guess.nearest);
    else
        error_write(error, INGLE_ERROR_ARGUMENT, "unknown flag %s", typed);
    return NULL;
}

const flag *flags_find(const command_line *line, const char *word) {
    char typed[64];
    snprintf(typed, sizeof typed, "%.*s", (int)strcspn(word, "="), word);
    void *field;
    return is_flag(word) ? find_flag(line, typed, &field, NULL) : NULL;
}

/* Takes the flag at **cursor, and leaves the cursor on the last argument that it used. */
static bool take_flag(const command_line *line, char ***cursor, ingle_error *error) {
    const char *word = **cursor, *equals = strchr(word, '='), *value = equals ? equals + 1 : NULL;
    char typed[64];
    snprintf(typed, sizeof typed, "%.*s", (int)strcspn(word, "="), word);
    void *field = NULL;
    const flag *option = find_flag(line, typed, &field, error);
    if (!option)
        return false;
    if (option->placeholder && !value) {
        value = *++*cursor;
        if (!value)
            return error_set(error, INGLE_ERROR_ARGUMENT, "%s needs a value: %s %s", typed, typed,
                             option->placeholder);
    }
    ingle_error wanted;
    return option->parse(option, value, field, &wanted) ||
           error_set(error, INGLE_ERROR_ARGUMENT, "--%s %s", option->name, wanted.message);
}

bool flags_parse(command_line *line, int argc, char **argv) {
    line->command = argv[0];
    line->words = argv + 1;
    bool only_words = false, ok = true;
    ingle_error error;
    for (char **cursor = argv + 1; ok && cursor < argv + argc; cursor++) {
        if (!only_words && strcmp(*cursor, "--") == 0) {
            only_words = true;
        } else if (only_words || !is_flag(*cursor)) {
            line->words[line->word_count++] = *cursor;
            line->free_word_count += !only_words;
            ok = line->word_count <= line->max_words ||
                 error_set(&error, INGLE_ERROR_ARGUMENT, "unexpected argument '%s'", *cursor);
        } else if (strcmp(*cursor, "--help") == 0 || strcmp(*cursor, "-h") == 0) {
            print_help(line);
            return false;
        } else {
            ok = take_flag(line, &cursor, &error);
        }
    }
    if (!ok)
        line->exit_code = flags_refuse(line, error.message);
    return ok;
}

int flags_refuse(const command_line *line, const char *mistake) {
    console_error("%s", mistake);
    console_print(CONSOLE_ERR, "See `ingle %s --help`.\n", line->command);
    return EXIT_USAGE;
}
