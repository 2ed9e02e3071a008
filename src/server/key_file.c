/* Any word could be a key, so a file in another format would let in whoever guesses one of its
 * words. Each rule below is narrow, so as to spare random keys. */
#include "server/key_file.h"

#include "base/file.h"
#include "base/memory.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdio.h>
#include <string.h>

/* Put before a key: it lacks the run of letters and digits that a generated one has. */
#define WORDY "(?!.*(?<![[:alnum:]])(?=[[:alpha:]]++\\d|\\d++[[:alpha:]])[[:alnum:]]{12})"
#define TOKEN "[\\w+/=.@-]"
#define QUOTED(text) "(?:\"" text "\"|'" text "'|`" text "`)"
#define ALONE "^(?:export|set|ENV)? "

static const char
    not_json[] = "write a name and a key without quotes or brackets; this is not JSON",
    not_table[] = "put only a space between the name and the key; this is not CSV, YAML or .env",
    placeholder[] = "this is a placeholder, not a key",
    name_alone[] = "this is a name, not a key; write the name, a space and then the key";

/* The patterns see the name, which may be empty, a space and the key, and then a space if anything
 * blank follows that. */
static const struct {
    const char *pattern, *cause;
} mistakes[] = {
    {"^(?:[^!-~ ]++#|//|;|(?:--|REM) )", "start a comment with #, and nothing invisible before it"},
    {"^[{\\[\"].*: |^ [{\\[]*+\"[\\w.@-]++\"[:,;]", not_json},
    {" (?:" QUOTED(TOKEN "*+") "|\\[[\\w\".,-]*+\\])[,;]? ?$", not_json},
    {ALONE "[A-Za-z][\\w.@-]++[,;:=|]++[\"']?" TOKEN "{14,}+(?:[\"']? ?$|[,;|])", not_table},
    {ALONE WORDY "(?:[A-Z]++(?:_\\w*+=|=\\b)[\\w\"'-]*+|[A-Za-z][a-z_-]++[=:,;]) ?$", not_table},
    {"^ ([A-Z]?[a-z_]{2,}+|[A-Z_]{2,}+)(?:[,;|](?1))++ ?$", not_table},
    {" " TOKEN "{16,}+[,;] ?$|^(?:-|\\S*[:=,;]) " WORDY, not_table},
    {" (?:<[\\w-]++>|\\$?\\{+[\\w.:-]++\\}+|\\$\\(\\w++\\)|\\$[A-Z\\d_]++|%[A-Z\\d_]++%) ?$",
     placeholder},
    {" (?:[^[:alnum:] ]++|[\\w-]++\\.{3,}[\\w-]*+) ?$", placeholder},
    {" " WORDY "(?i:.*(?:change[_-]?(?:me|this)|replace[_-]?(?:me|this|with)|placeholder|"
     "(?<![a-z])your[_-]?(?:\\w+-)?(?:api|key|secret|token)|(?:key|secret|token|goes)[_-]?here))",
     placeholder},
    {"^(?i:(?:\\w+[_-])?(?:name|user|username|client|id) [a-z_-]*(?:key|token|secret|value)) ?$",
     "this is a heading, not a key; start it with #"},
    {" [a-z\\d._+-]++@(?:[a-z\\d-]++\\.)++[a-z]++ ?$|^ " WORDY "[\\w.@-]++ $", name_alone},
};

typedef struct rule_set {
    pcre2_code *patterns[COUNT_OF(mistakes)];
    pcre2_match_data *match;
} rule_set;

static bool compile_rules(rule_set *rules, ingle_error *error) {
    bool ok = (rules->match = pcre2_match_data_create(1, NULL)) != NULL;
    for (size_t i = 0; ok && i < COUNT_OF(mistakes); i++)
        ok = (rules->patterns[i] =
                  pcre2_compile((PCRE2_SPTR)mistakes[i].pattern, PCRE2_ZERO_TERMINATED, 0,
                                &(int){0}, &(PCRE2_SIZE){0}, NULL)) != NULL;
    return ok || error_memory(error);
}

/* Other formats show in the first bytes, and to look no further bounds the cost of a long key. */
static bool check_words(const rule_set *rules, const char *name, const char *secret,
                        bool ends_in_blank, ingle_error *error) {
    char words[512];
    snprintf(words, sizeof words, "%s %s%s", name, secret, ends_in_blank ? " " : "");
    for (size_t i = 0; i < COUNT_OF(mistakes); i++)
        if (pcre2_match(rules->patterns[i], (PCRE2_SPTR)words, PCRE2_ZERO_TERMINATED, 0, 0,
                        rules->match, NULL) >= 0)
            return error_set(error, INGLE_ERROR_FORMAT, "%s", mistakes[i].cause);
    return true;
}

static bool read_line(key_ring *ring, const rule_set *rules, char *line, size_t number,
                      ingle_error *error) {
    static const char blanks[] = " \t";
    bool ends_in_blank = string_ends_with(line, " ") || string_ends_with(line, "\t");
    char *rest, *first = strtok_r(line, blanks, &rest);
    if (!first || *first == '#')
        return true;
    const char *second = strtok_r(NULL, blanks, &rest), *secret = second ? second : first;
    if (second && (*second == '#' || strtok_r(NULL, blanks, &rest)))
        return error_set(error, INGLE_ERROR_FORMAT,
                         "write a name, a space and a key, and put comments on lines of their own");
    char unnamed[32];
    snprintf(unnamed, sizeof unnamed, "line-%zu", number);
    if (!keys_add(ring, second ? first : unnamed, secret, error) ||
        !check_words(rules, second ? first : "", secret, ends_in_blank, error))
        return false;
    ring->keys[ring->count - 1].line = number;
    return strlen(secret) >= KEY_FILE_MIN_KEY_BYTES ||
           error_set(error, INGLE_ERROR_FORMAT,
                     "write a name, a space and a key of at least %d characters, such as "
                     "`openssl rand -hex 16` prints",
                     KEY_FILE_MIN_KEY_BYTES);
}

bool key_file_parse(key_ring *ring, buffer *text, ingle_error *error) {
    rule_set rules = {0};
    size_t before = ring->count, number = 1;
    bool ok = (strlen(buffer_string(text)) == text->size ||
               error_set(error, INGLE_ERROR_FORMAT, "it holds NUL bytes; save it as UTF-8")) &&
              compile_rules(&rules, error);
    for (char *line = text->data, *next; ok && line && *line; line = next, number++) {
        char *end = line + strcspn(line, "\r\n");
        next = end + (end[0] == '\r' && end[1] == '\n' ? 2 : *end != '\0');
        *end = '\0';
        ok =
            read_line(ring, &rules, line, number, error) || error_prefix(error, "line %zu", number);
    }
    for (size_t i = 0; i < COUNT_OF(mistakes); i++)
        pcre2_code_free(rules.patterns[i]);
    pcre2_match_data_free(rules.match);
    return ok && keys_sort(ring, error) &&
           (ring->count > before ||
            error_set(error, INGLE_ERROR_FORMAT, "it holds no key; write one a line"));
}

bool key_file_read(key_ring *ring, const char *path, ingle_error *error) {
    buffer text = {0};
    bool ok = file_read_text(path, KEY_FILE_MAX_BYTES, &text, error) &&
              (key_file_parse(ring, &text, error) || error_prefix(error, "%s", path));
    buffer_free(&text);
    return ok;
}
