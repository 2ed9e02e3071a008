#include "grammar/regex.h"

#include "base/memory.h"
#include "base/utf8.h"

#include <ctype.h>
#include <string.h>
#include <utf8proc.h>

#define WORD_RANGES "09AZ__az"

enum { LAST_ASSIGNED = 0x33FFF }; /* beyond it are only tags, selectors and private characters */

enum { LAST_CASED = 0x1E943 };
enum { IGNORES_CASE = 1, MULTILINE = 2, DOT_ALL = 4, VERBOSE = 8 }; /* i, m, s and x */

typedef LIST_OF(regex_range) range_list;

typedef struct parser {
    grammar_arena *memory;
    const char *at, *end;
    bool is_wide; /* where dialects differ, it takes what any of them does */
    unsigned flags;
    int depth;
    range_list set; /* that is being read */
} parser;

static bool malformed(parser *self, const char *what) {
    return grammar_arena_fail(self->memory, INGLE_ERROR_ARGUMENT, "the expression has %s", what);
}

static bool unsupported(parser *self, const char *what) {
    return grammar_arena_fail(self->memory, INGLE_ERROR_UNSUPPORTED, "%s cannot be enforced", what);
}

static bool sees(const parser *self, const char *text) {
    size_t size = strlen(text);
    return (size_t)(self->end - self->at) >= size && memcmp(self->at, text, size) == 0;
}

static bool take(parser *self, const char *text) {
    bool found = sees(self, text);
    self->at += found ? strlen(text) : 0;
    return found;
}

static uint32_t take_character(parser *self) {
    uint32_t code = 0;
    int size =
        self->at < self->end ? utf8_decode(self->at, (size_t)(self->end - self->at), &code) : 0;
    if (size <= 0)
        return malformed(self, "an unfinished class or escape");
    self->at += size;
    return code;
}

/* -1 if there are too few digits. */
static int32_t take_number(parser *self, int base, int least, int most) {
    int64_t value = 0;
    int count = 0;
    for (; count < most && self->at < self->end; count++, self->at++) {
        int byte = (uint8_t)*self->at;
        if (!(base == 16 ? isxdigit(byte) : isdigit(byte)))
            break;
        value = MIN(value * base + (byte <= '9' ? byte - '0' : (byte | 0x20) - 'a' + 10),
                    UNBOUNDED - 1);
    }
    return count < least ? -1 : (int32_t)value;
}

/* ---- Sets of characters ---------------------------------------------------------------------- */

static void add_range(parser *self, uint32_t low, uint32_t high) {
    if (grammar_arena_spend(self->memory, 8))
        (void)LIST_ADD(self->memory, self->set, (regex_range){low, high});
}

static int compare_ranges(const void *left, const void *right) {
    return (int)((const regex_range *)left)->low - (int)((const regex_range *)right)->low;
}

/* Sorts and joins the ranges from `first` on, and if asked, replaces them with all the others. */
static void settle(parser *self, size_t first, bool inverts) {
    range_list *set = &self->set;
    if (inverts)
        add_range(self, LAST_CHARACTER + 2, LAST_CHARACTER + 2);
    if (set->count == first)
        return;
    qsort(set->items + first, set->count - first, sizeof *set->items, compare_ranges);
    size_t kept = first;
    uint32_t next = 0; /* the first character after those seen */
    for (size_t i = first; i < set->count; i++) {
        regex_range range = set->items[i];
        if (inverts && range.low > next && next <= LAST_CHARACTER)
            set->items[kept++] = (regex_range){next, MIN(range.low - 1, LAST_CHARACTER)};
        else if (!inverts && (i == first || range.low > next))
            set->items[kept++] = range;
        else if (!inverts)
            set->items[kept - 1].high = MAX(next - 1, range.high);
        next = MAX(next, range.high + 1);
    }
    set->count = kept;
}

static void add_ranges(parser *self, const char *pairs) {
    for (parser list = {self->memory, pairs, pairs + strlen(pairs)}; list.at < list.end;) {
        uint32_t low = take_character(&list);
        add_range(self, low, take_character(&list));
    }
}

/* Those whose category begins with any of the names, each of which has `size` letters. */
static void add_categories(parser *self, const char *names, size_t size, size_t count) {
    bool was_in = false;
    grammar_arena_spend(self->memory, LAST_ASSIGNED);
    for (uint32_t code = 0; code <= LAST_ASSIGNED && grammar_arena_is_sound(self->memory); code++) {
        const char *category = utf8proc_category_string((int32_t)code);
        bool is_in = false;
        for (const char *name = names; name < names + count * size; name += size)
            is_in |= name[0] == category[0] && name[size - 1] == category[size - 1];
        if (is_in && was_in)
            self->set.items[self->set.count - 1].high = code;
        else if (is_in)
            add_range(self, code, code);
        was_in = is_in;
    }
}

static void add_property(parser *self) {
    bool has_braces = take(self, "{");
    const char *name = self->at;
    while (self->at < self->end && (has_braces ? !sees(self, "}") : self->at == name))
        self->at++;
    size_t first = self->set.count, size = (size_t)(self->at - name);
    if ((size == 1 || size == 2) && (!has_braces || take(self, "}")))
        add_categories(self, name, size, 1);
    if (self->set.count == first)
        unsupported(self, "a \\p other than a general category, such as \\p{Lu},");
}

/* Adds what only some dialects count as \d, \w or \s. */
static void widen_class(parser *self, uint32_t letter) {
    if (letter == 's')
        add_ranges(self, "\x1C\x1F\xC2\x85\xC2\x85\uFEFF\uFEFF");
    else if (letter == 'd')
        add_categories(self, "Nd", 2, 1);
    else if (self->is_wide) /* too much does no harm here, and one range is cheap */
        add_range(self, 0xAA, LAST_CHARACTER);
    else
        add_categories(self, "LMN", 1, 3);
}

static void add_class(parser *self, uint32_t letter, bool in_negation) {
    size_t first = self->set.count;
    bool inverts = letter < 'a';
    letter |= 0x20;
    if (letter == 'p')
        add_property(self);
    else
        add_ranges(self, letter == 'd'   ? "09"
                         : letter == 'w' ? WORD_RANGES
                                         : "\t\r  \u00A0\u00A0\u1680\u1680\u2000\u200A\u2028\u2029"
                                           "\u202F\u202F\u205F\u205F\u3000\u3000");
    if (letter != 'p' && self->is_wide != (inverts != in_negation))
        widen_class(self, letter);
    settle(self, first, inverts);
}

/* Ends the set, in which letters may stand for both their cases. */
static void close_set(parser *self, bool inverts) {
    static const uint32_t odd_cases[][2] = {
        {'i', 0x130}, {'i', 0x131}, {'k', 0x212A}, {'s', 0x17F}};
    size_t count = self->flags & IGNORES_CASE ? self->set.count : 0;
    for (size_t i = 0; i < count; i++) {
        regex_range range = self->set.items[i];
        for (uint32_t code = range.low;
             code <= MIN(range.high, LAST_CASED) && grammar_arena_spend(self->memory, 2); code++) {
            uint32_t lower = (uint32_t)utf8proc_tolower((int32_t)code);
            uint32_t other = lower != code ? lower : (uint32_t)utf8proc_toupper((int32_t)code);
            if (other < range.low || other > range.high)
                add_range(self, other, other);
            for (size_t at = 0; at < COUNT_OF(odd_cases) && self->is_wide != inverts; at++)
                if (lower == odd_cases[at][0])
                    add_range(self, odd_cases[at][1], odd_cases[at][1]);
        }
    }
    settle(self, 0, inverts);
}

static int32_t take_code(parser *self, uint32_t letter) {
    bool has_braces = take(self, "{");
    int digits = letter == 'x' ? 2 : 4;
    int32_t code = has_braces ? take_number(self, 16, 1, 8) : take_number(self, 16, digits, digits);
    if (code < 0 || code > LAST_CHARACTER || (has_braces && !take(self, "}")))
        return malformed(self, "a malformed escape");
    parser ahead = *self;
    int32_t low =
        code >> 10 == 0xD800 >> 10 && take(&ahead, "\\u") ? take_number(&ahead, 16, 4, 4) : 0;
    if (low >> 10 != 0xDC00 >> 10)
        return code;
    self->at = ahead.at;
    return 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
}

/* Returns a character; or adds a class such as \d to the set, and returns -1. */
static int32_t take_member(parser *self, bool in_class, bool in_negation) {
    static const char letters[] = "tnvfr";
    if (!take(self, "\\"))
        return (int32_t)take_character(self);
    uint32_t letter = take_character(self);
    if (letter >= 0x80 || !isalnum((int)letter))
        return (int32_t)letter;
    if (strchr("dDwWsSpP", (int)letter)) {
        add_class(self, letter, in_negation);
        return -1;
    }
    if (strchr(letters, (int)letter))
        return '\t' + (int32_t)(strchr(letters, (int)letter) - letters);
    if (letter == 'x' || letter == 'u')
        return take_code(self, letter);
    if (letter == 'b' && in_class)
        return '\b';
    if (letter == 'c' && self->at < self->end && isalpha((uint8_t)*self->at))
        return *self->at++ & 0x1F;
    if (letter == '0' && take_number(self, 10, 1, 1) < 0)
        return 0;
    return unsupported(self, (char[]){'\\', (char)letter, 0});
}

/* To ECMAScript, [:alpha:] is its letters; to Pydantic and others, it is all letters. */
static bool sees_posix_class(parser ahead) {
    if (!take(&ahead, "[:"))
        return false;
    take(&ahead, "^");
    while (ahead.at < ahead.end && islower((uint8_t)*ahead.at))
        ahead.at++;
    return sees(&ahead, ":]");
}

/* To ECMAScript [] and [^] are whole classes; to Python, a first ] is a member. */
static bool sees_bracket_member(parser ahead) {
    return take(&ahead, "]") && ahead.at < ahead.end && !strchr("*+?{|)", *ahead.at) &&
           memchr(ahead.at, ']', (size_t)(ahead.end - ahead.at));
}

static void read_class(parser *self) {
    bool inverts = take(self, "^");
    for (bool goes_on = sees_bracket_member(*self);
         grammar_arena_is_sound(self->memory) && (goes_on || !take(self, "]")); goes_on = false) {
        if (sees_posix_class(*self))
            unsupported(self, "a POSIX class");
        int32_t low = take_member(self, true, inverts), high = low;
        if (low >= 0 && !sees(self, "-]") && take(self, "-") &&
            (high = take_member(self, true, inverts)) < 0) {
            add_range(self, '-', '-');
            high = low;
        }
        if (high < low)
            malformed(self, "a range that runs backwards");
        else if (low >= 0)
            add_range(self, (uint32_t)low, (uint32_t)high);
    }
    close_set(self, inverts);
}

/* ---- Structure ------------------------------------------------------------------------------- */

static regex_part *new_part(parser *self, regex_part part) {
    return grammar_arena_spend(self->memory, 8)
               ? grammar_arena_copy(self->memory, &part, 1, sizeof part)
               : NULL;
}

static void adopt(regex_part *parent, regex_part *child) {
    if (parent && child) {
        child->previous = parent->last;
        parent->last = child;
    }
}

static regex_part *new_pair(parser *self, regex_kind kind, regex_part *first, regex_part *second) {
    regex_part *pair = new_part(self, (regex_part){kind, first});
    adopt(pair, second);
    return pair;
}

/* Takes the set that has been read. */
static regex_part *new_set(parser *self, regex_kind kind) {
    size_t count = self->set.count;
    const regex_range *ranges =
        grammar_arena_copy(self->memory, self->set.items, count, sizeof *ranges);
    self->set.count = 0;
    return new_part(self, (regex_part){kind, .ranges = ranges, count});
}

/* The set that has been read lies on that side, or if allowed, the text's edge does. */
static regex_part *new_neighbour(parser *self, bool is_behind, bool or_edge) {
    regex_part *set = new_set(self, is_behind ? REGEX_BEHIND : REGEX_SET);
    set = is_behind ? set : new_part(self, (regex_part){REGEX_AHEAD, set});
    return or_edge ? new_pair(self, REGEX_CHOICE, set,
                              new_part(self, (regex_part){is_behind ? REGEX_START : REGEX_END}))
                   : set;
}

/* Dialects differ on whether a character beyond ASCII is part of a word. */
static regex_part *new_side(parser *self, bool is_behind, bool is_word) {
    add_ranges(self, WORD_RANGES);
    if (is_word == self->is_wide)
        add_range(self, 0x80, LAST_CHARACTER);
    settle(self, 0, !is_word);
    return new_neighbour(self, is_behind, !is_word);
}

static regex_part *new_boundary(parser *self, bool is_boundary) {
    regex_part *ways[2];
    for (int after_word = 0; after_word < 2; after_word++) {
        regex_part *before = new_side(self, true, after_word);
        ways[after_word] = new_pair(self, REGEX_SEQUENCE, before,
                                    new_side(self, false, after_word != is_boundary));
    }
    return new_pair(self, REGEX_CHOICE, ways[0], ways[1]);
}

/* Python lets a last line feed follow a $. */
static regex_part *new_anchor(parser *self, bool is_start) {
    if (!(self->flags & MULTILINE) && (is_start || !self->is_wide))
        return new_part(self, (regex_part){is_start ? REGEX_START : REGEX_END});
    add_ranges(self, "\n\n");
    if (self->flags & MULTILINE)
        return new_neighbour(self, is_start, true);
    regex_part *feed =
        new_part(self, (regex_part){REGEX_REPEAT, new_set(self, REGEX_SET), .max = 1});
    return new_pair(self, REGEX_SEQUENCE, feed, new_part(self, (regex_part){REGEX_END}));
}

static void read_set(parser *self) {
    int32_t code;
    if (take(self, "[")) {
        read_class(self);
    } else if (take(self, ".")) {
        if (!(self->flags & DOT_ALL))
            add_ranges(self, self->is_wide ? "\n\n" : "\n\n\r\r\u2028\u2029");
        settle(self, 0, true);
    } else if ((code = take_member(self, false, false)) >= 0) {
        add_range(self, (uint32_t)code, (uint32_t)code);
        close_set(self, false);
    }
}

static regex_part *read_behind(parser *self, bool inverts) {
    bool is_set = self->at < self->end && !strchr("()|^$", *self->at);
    self->is_wide ^= inverts;
    if (is_set)
        read_set(self);
    self->is_wide ^= inverts;
    if (!is_set || !take(self, ")"))
        unsupported(self, "a look behind at more than one character");
    settle(self, 0, inverts);
    return new_neighbour(self, true, inverts);
}

/* Returns whether they end their group, and so hold for the rest of the one around it. */
static bool read_flags(parser *self) {
    static const char letters[] = "imsxu";
    for (bool sets = true; grammar_arena_is_sound(self->memory) && !take(self, ":");) {
        uint32_t letter = take_character(self);
        const char *known = letter && letter < 0x80 ? strchr(letters, (int)letter) : NULL;
        unsigned flag = known ? 1u << (known - letters) : 0;
        if (letter == ')')
            return true;
        if (!known && letter != '-')
            unsupported(self, "this kind of group");
        sets &= letter != '-';
        self->flags = sets ? self->flags | flag : self->flags & ~flag;
    }
    return false;
}

static void skip_past(parser *self, char last) {
    while (grammar_arena_is_sound(self->memory) && take_character(self) != (uint32_t)last) {
    }
}

static regex_part *read_choice(parser *self);

static regex_part *read_group(parser *self) {
    unsigned flags = self->flags;
    if (take(self, "?<=") || take(self, "?<!"))
        return read_behind(self, self->at[-1] == '!');
    regex_kind kind = take(self, "?=")   ? REGEX_AHEAD
                      : take(self, "?!") ? REGEX_NOT_AHEAD
                                         : REGEX_SEQUENCE;
    if (kind == REGEX_SEQUENCE && (take(self, "?<") || take(self, "?P<")))
        skip_past(self, '>');
    else if (kind == REGEX_SEQUENCE && take(self, "?") && read_flags(self))
        return new_part(self, (regex_part){kind});
    if (++self->depth > REGEX_MAX_DEPTH)
        (void)grammar_arena_fail(self->memory, INGLE_ERROR_LIMIT, "groups nest more than %d deep",
                                 REGEX_MAX_DEPTH);
    self->is_wide ^= kind == REGEX_NOT_AHEAD;
    regex_part *inside = read_choice(self);
    self->is_wide ^= kind == REGEX_NOT_AHEAD;
    self->flags = flags;
    self->depth--;
    if (!take(self, ")"))
        malformed(self, "a ( that is never closed");
    return new_part(self, (regex_part){kind, inside});
}

/* Returns whether anything is left. */
static bool skip_comments(parser *self) {
    while (self->at < self->end && grammar_arena_is_sound(self->memory)) {
        if (take(self, "(?#"))
            skip_past(self, ')');
        else if (self->flags & VERBOSE && isspace((uint8_t)*self->at))
            self->at++;
        else if (self->flags & VERBOSE && sees(self, "#"))
            while (self->at < self->end && !sees(self, "\n"))
                self->at++;
        else
            return true;
    }
    return false;
}

/* Braces that hold no counts are ordinary characters. */
static bool take_counts(parser *self, regex_part *repeat) {
    parser ahead = *self;
    *repeat = (regex_part){REGEX_REPEAT, .min = sees(self, "+"), sees(self, "?") ? 1 : UNBOUNDED};
    if (take(self, "*") || take(self, "+") || take(self, "?"))
        return true;
    if (!take(&ahead, "{"))
        return false;
    int32_t min = take_number(&ahead, 10, 1, 20);
    int32_t max = take(&ahead, ",") ? take_number(&ahead, 10, 1, 20) : min;
    if ((min < 0 && max < 0) || !take(&ahead, "}"))
        return false;
    self->at = ahead.at;
    repeat->min = MAX(min, 0);
    repeat->max = max < 0 ? UNBOUNDED : max;
    return repeat->min <= repeat->max || malformed(self, "counts that run backwards");
}

static regex_part *read_item(parser *self) {
    regex_part repeat, *item;
    if (take_counts(self, &repeat))
        malformed(self, "a count with nothing to repeat");
    if (take(self, "^") || take(self, "$")) {
        item = new_anchor(self, self->at[-1] == '^');
    } else if (take(self, "\\A") || take(self, "\\Z") || take(self, "\\z")) {
        item = new_part(self, (regex_part){self->at[-1] == 'A' ? REGEX_START : REGEX_END});
    } else if (take(self, "\\b") || take(self, "\\B")) {
        item = new_boundary(self, self->at[-1] == 'b');
    } else if (take(self, "(")) {
        item = read_group(self);
    } else {
        read_set(self);
        item = new_set(self, REGEX_SET);
    }
    skip_comments(self);
    if (!take_counts(self, &repeat))
        return item;
    take(self, "?");
    repeat.last = item;
    return new_part(self, repeat);
}

static regex_part *read_choice(parser *self) {
    regex_part *choice = new_part(self, (regex_part){REGEX_CHOICE});
    do {
        regex_part *sequence = new_part(self, (regex_part){REGEX_SEQUENCE});
        while (skip_comments(self) && !sees(self, "|") && !sees(self, ")"))
            adopt(sequence, read_item(self));
        adopt(choice, sequence);
    } while (grammar_arena_is_sound(self->memory) && take(self, "|"));
    return choice;
}

regex_part *regex_parse(grammar_arena *memory, const char *text, size_t size, bool is_wide) {
    parser self = {memory, text, text + size, is_wide};
    regex_part *whole = read_choice(&self);
    if (self.at < self.end)
        malformed(&self, "a ) that closes nothing");
    free(self.set.items);
    return grammar_arena_is_sound(memory) ? whole : NULL;
}

void regex_add_literal(buffer *expression, const char *text, size_t size) {
    for (size_t at = 0; at < size; at++) {
        if (ispunct((uint8_t)text[at]))
            buffer_add_byte(expression, '\\');
        buffer_add_byte(expression, text[at]);
    }
}
