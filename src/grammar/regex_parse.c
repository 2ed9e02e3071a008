#include "grammar/regex.h"

#include "base/memory.h"
#include "base/utf8.h"

#include <ctype.h>
#include <string.h>
#include <utf8proc.h>

enum { LAST_ASSIGNED = 0x33FFF }; /* beyond it are only tags, selectors and private characters */

typedef LIST_OF(regex_range) range_list;

typedef struct parser {
    workshop *shop;
    const char *at, *end;
    int depth;
    range_list set; /* that is being read */
} parser;

static bool malformed(parser *self, const char *what) {
    return workshop_fail(self->shop, INGLE_ERROR_ARGUMENT, "the expression has %s", what);
}

static bool unsupported(parser *self, const char *what) {
    return workshop_fail(self->shop, INGLE_ERROR_UNSUPPORTED, "%s cannot be enforced", what);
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
    if (workshop_spend(self->shop, 8))
        (void)LIST_ADD(self->shop, self->set, (regex_range){low, high});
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
    for (parser list = {self->shop, pairs, pairs + strlen(pairs)}; list.at < list.end;) {
        uint32_t low = take_character(&list);
        add_range(self, low, take_character(&list));
    }
}

static void add_category(parser *self) {
    const char *name = self->at + 1, *end = memchr(self->at, '}', (size_t)(self->end - self->at));
    size_t first = self->set.count, size = sees(self, "{") && end ? (size_t)(end - name) : 0;
    bool was_in = false;
    if ((size == 1 || size == 2) && workshop_spend(self->shop, LAST_ASSIGNED))
        for (uint32_t code = 0; code <= LAST_ASSIGNED && workshop_is_sound(self->shop); code++) {
            bool is_in = memcmp(utf8proc_category_string((int32_t)code), name, size) == 0;
            if (is_in && was_in)
                self->set.items[self->set.count - 1].high = code;
            else if (is_in)
                add_range(self, code, code);
            was_in = is_in;
        }
    if (self->set.count == first)
        unsupported(self, "a \\p other than a general category, such as \\p{Lu},");
    else
        self->at = end + 1;
}

/* Dialects differ on a few spaces, which are kept out of both \s and its opposite. */
static void add_class(parser *self, uint32_t letter, bool in_negation) {
    size_t first = self->set.count;
    bool inverts = letter < 'a';
    letter |= 0x20;
    if (letter == 'p')
        add_category(self);
    else
        add_ranges(self, letter == 'd'   ? "09"
                         : letter == 'w' ? "09AZ__az"
                                         : "\t\r  \u00A0\u00A0\u1680\u1680\u2000\u200A\u2028\u2029"
                                           "\u202F\u202F\u205F\u205F\u3000\u3000");
    if (letter == 's' && inverts != in_negation)
        add_ranges(self, "\x1C\x1F\xC2\x85\xC2\x85\uFEFF\uFEFF");
    settle(self, first, inverts);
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

static void read_class(parser *self) {
    bool inverts = take(self, "^");
    while (workshop_is_sound(self->shop) && !take(self, "]")) {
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
    settle(self, 0, inverts);
}

/* ---- Structure ------------------------------------------------------------------------------- */

static regex_part *new_part(parser *self, regex_part part) {
    return workshop_spend(self->shop, 8) ? workshop_copy(self->shop, &part, 1, sizeof part) : NULL;
}

static regex_part *read_set(parser *self) {
    int32_t code;
    self->set.count = 0;
    if (take(self, "[")) {
        read_class(self);
    } else if (take(self, ".")) {
        add_ranges(self, "\n\n\r\r\u2028\u2029");
        settle(self, 0, true);
    } else if ((code = take_member(self, false, false)) >= 0) {
        add_range(self, (uint32_t)code, (uint32_t)code);
    }
    const regex_range *ranges =
        workshop_copy(self->shop, self->set.items, self->set.count, sizeof *ranges);
    return new_part(self, (regex_part){REGEX_SET, .ranges = ranges, self->set.count});
}

static regex_part *read_choice(parser *self);

static regex_part *read_group(parser *self) {
    regex_kind kind = take(self, "?=")   ? REGEX_AHEAD
                      : take(self, "?!") ? REGEX_NOT_AHEAD
                                         : REGEX_SEQUENCE;
    if (kind == REGEX_SEQUENCE) {
        if (sees(self, "?<=") || sees(self, "?<!"))
            unsupported(self, "a look behind");
        else if (take(self, "?<") || take(self, "?P<"))
            while (workshop_is_sound(self->shop) && take_character(self) != '>') {
            }
        else if (!take(self, "?:") && sees(self, "?"))
            unsupported(self, "a group with flags");
    }
    if (++self->depth > REGEX_MAX_DEPTH)
        (void)workshop_fail(self->shop, INGLE_ERROR_LIMIT, "groups nest more than %d deep",
                            REGEX_MAX_DEPTH);
    const regex_part *inside = read_choice(self);
    self->depth--;
    if (!take(self, ")"))
        malformed(self, "a ( that is never closed");
    return new_part(self, (regex_part){kind, inside});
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
    if (take(self, "^") || take(self, "\\A"))
        item = new_part(self, (regex_part){REGEX_START});
    else if (take(self, "$") || take(self, "\\Z") || take(self, "\\z"))
        item = new_part(self, (regex_part){REGEX_END});
    else
        item = take(self, "(") ? read_group(self) : read_set(self);
    if (!take_counts(self, &repeat))
        return item;
    take(self, "?");
    repeat.last = item;
    return new_part(self, repeat);
}

static void adopt(regex_part *parent, regex_part *child) {
    if (parent && child) {
        child->previous = parent->last;
        parent->last = child;
    }
}

static regex_part *read_choice(parser *self) {
    regex_part *choice = new_part(self, (regex_part){REGEX_CHOICE});
    do {
        regex_part *sequence = new_part(self, (regex_part){REGEX_SEQUENCE});
        while (workshop_is_sound(self->shop) && self->at < self->end && !sees(self, "|") &&
               !sees(self, ")"))
            adopt(sequence, read_item(self));
        adopt(choice, sequence);
    } while (workshop_is_sound(self->shop) && take(self, "|"));
    return choice;
}

const regex_part *regex_parse(workshop *shop, const char *text, size_t size) {
    parser self = {shop, text, text + size};
    const regex_part *whole = read_choice(&self);
    if (self.at < self.end)
        malformed(&self, "a ) that closes nothing");
    free(self.set.items);
    return workshop_is_sound(shop) ? whole : NULL;
}

void regex_add_literal(buffer *expression, const char *text, size_t size) {
    for (size_t at = 0; at < size; at++) {
        if (ispunct((uint8_t)text[at]))
            buffer_add_byte(expression, '\\');
        buffer_add_byte(expression, text[at]);
    }
}
