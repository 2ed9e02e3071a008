/* Command-line flags. One table both parses them and makes --help. */
#pragma once

#include "base/error.h"

typedef struct flag flag;

/* Stores a flag's value in its field. The error says what the flag wants, to follow its name. */
typedef bool flag_parse_fn(const flag *self, const char *value, void *field, ingle_error *error);

struct flag {
    const char *name;        /* without the dashes; NULL ends a table */
    const char *placeholder; /* for the value in --help; NULL if the flag takes none */
    flag_parse_fn *parse;
    size_t offset; /* of the field in the group's settings */
    const char *help;
    double min, max; /* of a number, inclusive */
    char letter;     /* the short form, or 0 */
};

/* A number whose default is not known until later. */
typedef struct optional_number {
    bool given;
    double value;
} optional_number;

flag_parse_fn flag_switch;           /* bool */
flag_parse_fn flag_text;             /* const char *, which may be empty */
flag_parse_fn flag_name;             /* const char *, which may not */
flag_parse_fn flag_integer;          /* int32_t */
flag_parse_fn flag_number;           /* double */
flag_parse_fn flag_optional_integer; /* optional_number */
flag_parse_fn flag_optional_number;  /* optional_number */
flag_parse_fn flag_thinking;         /* ingle_thinking, for --think and --no-think */
flag_parse_fn flag_bytes;            /* uint64_t, from a size such as 512M, 2GB or 1.5GiB */

typedef struct flag_group {
    const char *title;
    const flag *flags; /* NULL ends a list of groups */
    void *settings;
} flag_group;

typedef struct command_line {
    const char *usage; /* what follows "ingle COMMAND" */
    const char *about;
    const flag_group *groups;
    int max_words;
    /* Results. The words are the arguments that are not flags, and lie in argv. */
    const char *command;
    char **words;
    int word_count;
    int free_word_count; /* of those, how many came before any -- */
    int exit_code;
} command_line;

/* Returns false if the command should end with `exit_code`, after --help or a mistake. */
bool flags_parse(command_line *line, int argc, char **argv);

/* The flag that a word such as --name, --name=value or -n gives; or NULL. */
const flag *flags_find(const command_line *line, const char *word);

/* From now on, --help prints nothing, and hands the command's tables to `visit`. */
void flags_divert_help(void (*visit)(const command_line *line, void *user), void *user);

/* Reports a mistake that the tables cannot see, and returns EXIT_USAGE. */
int flags_refuse(const command_line *line, const char *mistake);
