/* Notes are of two sorts: whole keys and items, which must not come twice; and the scalars in them,
 * with the beginnings of their strings and arrays. A value that has a new one of those is new. */
#include "grammar/ledger.h"

#include "base/hash.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "grammar/lexicon.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

enum { FRAME_NONE, FRAME_ARRAY, FRAME_OBJECT, FRAME_TAGS };
enum {
    BETWEEN,
    IN_STRING,
    IN_ESCAPE,
    IN_CODE,
    IN_GEMMA_QUOTE,
    IN_GEMMA_STRING,
    IN_BARE_KEY,
    IN_TAG,
    IN_NUMBER,
    IN_WORD,
};
enum { MAX_DEPTH = 31, DOUBLE_DIGITS = 17, WHOLE = 256 }; /* the last is like no byte */

static const char GEMMA_QUOTE[] = "<|\"|>";

void ledger_free(ledger *self) {
    free(self->frames.items);
    free(self->notes.items);
    free(self->buckets);
}

/* ---- Notes ----------------------------------------------------------------------------------- */

static int32_t *bucket_of(const ledger *self, uint64_t hash) {
    return &self->buckets[hash & (self->bucket_count - 1)];
}

static bool widen(ledger *self) {
    size_t count = MAX(256, 4 * self->bucket_count);
    int32_t *buckets = mem_array(count, sizeof *buckets);
    if (!buckets)
        return grammar_arena_fail(self->memory, INGLE_ERROR_MEMORY, "out of memory");
    free(self->buckets);
    self->buckets = buckets;
    self->bucket_count = count;
    for (size_t i = 0; i < self->notes.count; i++) {
        int32_t *bucket = bucket_of(self, self->notes.items[i].hash);
        self->notes.items[i].earlier = *bucket;
        *bucket = (int32_t)i + 1;
    }
    return true;
}

static bool has_note(ledger *self, const ledger_place *at, uint64_t hash) {
    while (self->notes.count > (size_t)at->note_count) {
        const struct ledger_note *last = &self->notes.items[--self->notes.count];
        *bucket_of(self, last->hash) = last->earlier;
    }
    int32_t found = self->notes.count ? *bucket_of(self, hash) : 0;
    while (found && self->notes.items[found - 1].hash != hash)
        found = self->notes.items[found - 1].earlier;
    return found;
}

/* Returns whether it is new. */
static bool add_note(ledger *self, ledger_place *at, uint64_t hash) {
    if (has_note(self, at, hash))
        return false;
    if ((self->notes.count < self->bucket_count || widen(self)) &&
        LIST_ADD(self->memory, self->notes, (struct ledger_note){hash, *bucket_of(self, hash)}))
        *bucket_of(self, hash) = at->note_count = (int32_t)self->notes.count;
    return true;
}

static uint64_t member_note(const ledger_place *at) {
    return hash_add(at->value, (uint64_t)-at->frame.number);
}

/* ---- Values ---------------------------------------------------------------------------------- */

static void end_risks(ledger_place *at, uint32_t risks) {
    at->risks &= ~risks;
    at->was_safe = !at->risks;
}

static void extend(ledger *self, ledger_place *at, uint64_t piece) {
    const ledger_frame *frame = &at->frame;
    int32_t scope = frame->set ? frame->set : at->in_key && frame->is_distinct ? frame->number : 0;
    at->value = hash_add(at->value, piece);
    if (scope && add_note(self, at, hash_add(at->value, (uint64_t)scope)))
        end_risks(at, ~0u);
}

static void begin_value(ledger_place *at, uint8_t mode, char type) {
    at->mode = mode;
    at->value = (uint64_t)type;
    at->size = 0;
    at->code = 0;
}

static void end_value(ledger *self, ledger_place *at) {
    at->mode = BETWEEN;
    at->has_value = true;
    if (at->frame.is_distinct && (at->in_key || at->frame.kind == FRAME_ARRAY) &&
        !has_note(self, at, member_note(at)))
        end_risks(at, 1u << at->frame.depth);
}

static void end_scalar(ledger *self, ledger_place *at, uint64_t last_piece) {
    extend(self, at, last_piece);
    end_value(self, at);
}

/* Readers compare numbers as doubles. The text for strtod has no point, which locales differ on. */
static uint64_t number_bits(const ledger_place *at) {
    char text[LEDGER_NUMBER_BYTES + 24];
    const char *from = at->number, *point = strchr(from, '.');
    size_t size = 0;
    for (; *from && (*from | 0x20) != 'e'; from++)
        if (from != point)
            text[size++] = *from;
    long exponent = *from ? MAX(strtol(from + 1, NULL, 10), -INT32_MAX / 2) : 0;
    text[size] = 0;
    if (point || exponent)
        snprintf(text + size, sizeof text - size, "e%ld",
                 exponent - (point ? from - point - 1 : 0));
    double number = strtod(text, NULL) + 0.0;
    uint64_t bits;
    memcpy(&bits, &number, sizeof bits);
    return bits;
}

/* ---- Arrays and objects ---------------------------------------------------------------------- */

static void forget_frames(ledger_place *at) {
    *at = (ledger_place){.note_count = at->note_count, at->frame_count, .was_safe = true};
}

static void open_frame(ledger *self, ledger_place *at, uint8_t kind) {
    if (at->frame.depth >= MAX_DEPTH) /* it has strayed into free text */
        forget_frames(at);
    ledger_frame outer = at->frame;
    self->frames.count = (size_t)at->frame_count;
    if (!LIST_ADD(self->memory, self->frames, outer))
        return;
    at->frame = (ledger_frame){.hash = kind,
                               .context = hash_add(hash_add(outer.context, outer.hash), outer.key),
                               .number = at->frame_count + 1,
                               .set = outer.set,
                               .outer = at->frame_count,
                               .kind = kind,
                               .depth = outer.depth + 1};
    at->frame_count++;
    at->mode = BETWEEN;
    at->in_key = kind == FRAME_OBJECT;
    at->has_value = false;
}

/* Returns whether it is a repeat. */
static bool end_key(ledger *self, ledger_place *at) {
    at->frame.key = at->value;
    at->in_key = at->has_value = false;
    return at->frame.is_distinct && !add_note(self, at, member_note(at));
}

/* Returns whether it is a repeated item. The order of an object's members does not count. */
static bool end_member(ledger *self, ledger_place *at) {
    ledger_frame *frame = &at->frame;
    if (!at->has_value)
        return false;
    at->has_value = false;
    if (frame->kind == FRAME_OBJECT) {
        frame->hash += hash_add(frame->key, at->value);
        frame->key = 0;
        return false;
    }
    frame->hash = hash_add(frame->hash, at->value);
    if (frame->set && add_note(self, at, hash_add(frame->hash, (uint64_t)frame->set)))
        end_risks(at, ~0u);
    return frame->is_distinct && !add_note(self, at, member_note(at));
}

static void close_frame(ledger *self, ledger_place *at) {
    end_risks(at, 1u << at->frame.depth);
    at->value = hash_mix(at->frame.hash);
    at->frame = self->frames.items[at->frame.outer];
    at->in_key = false;
    end_value(self, at);
}

/* ---- Bytes ----------------------------------------------------------------------------------- */

static void begin_scalar(ledger *self, ledger_place *at, uint8_t byte) {
    if (byte == '"' || byte == '<') {
        begin_value(at, byte == '"' ? IN_STRING : IN_GEMMA_QUOTE, '"');
    } else if (at->in_key) {
        begin_value(at, IN_BARE_KEY, '"');
        extend(self, at, byte);
    } else if (isalpha(byte)) {
        begin_value(at, IN_WORD, (char)(byte | 0x20));
        extend(self, at, WHOLE);
    } else {
        begin_value(at, IN_NUMBER, '0');
        memset(at->number, 0, sizeof at->number);
        at->number[at->size++] = (char)byte;
    }
}

static bool take_between(ledger *self, ledger_place *at, uint8_t byte) {
    bool repeats = false;
    if (byte <= ' ' || byte == GRAMMAR_CONTROL || at->frame.kind == FRAME_TAGS)
        return false;
    if (byte == '[' || byte == '{') {
        open_frame(self, at, byte == '[' ? FRAME_ARRAY : FRAME_OBJECT);
    } else if (byte == ']' || byte == '}' || byte == ')') {
        repeats = end_member(self, at);
        close_frame(self, at);
    } else if (byte == ',') {
        repeats = end_member(self, at);
        at->in_key = at->frame.kind == FRAME_OBJECT;
        at->risks |= (uint32_t)at->frame.is_distinct << at->frame.depth;
    } else if (byte == ':' || byte == '=') {
        repeats = end_key(self, at);
    } else {
        begin_scalar(self, at, byte);
    }
    return repeats;
}

/* Between the halves of a pair of surrogates, `code` keeps the first. */
static void take_code(ledger *self, ledger_place *at, uint8_t byte) {
    at->code = at->code << 4 | (uint32_t)((byte <= '9' ? byte : byte + 9) & 0xF);
    if (++at->size < 4)
        return;
    at->mode = IN_STRING;
    at->size = 0;
    uint32_t code = at->code;
    if (code >> 10 == 0xD800 >> 10)
        return;
    char bytes[4];
    int size = utf8_encode(
        code >> 16 ? 0x10000 + ((code >> 16 & 0x3FF) << 10 | (code & 0x3FF)) : code, bytes);
    at->code = 0;
    for (int i = 0; i < size; i++)
        extend(self, at, (uint8_t)bytes[i]);
}

/* `size` counts the bytes of a quote that have come. They go unnoted, as they may be no content. */
static void take_gemma(ledger *self, ledger_place *at, uint8_t byte) {
    if (byte == GRAMMAR_CONTROL)
        return;
    if (byte == '<')
        at->before_quote = at->value;
    at->size = byte == '<' ? 1 : byte == (uint8_t)GEMMA_QUOTE[at->size] ? at->size + 1 : 0;
    if (at->size == strlen(GEMMA_QUOTE)) {
        at->value = at->before_quote;
        end_scalar(self, at, WHOLE);
    } else if (at->size) {
        at->value = hash_add(at->value, byte);
    } else {
        extend(self, at, byte);
    }
}

/* Returns whether the byte is part of a key, number or word that has no quotes. */
static bool take_bare(ledger *self, ledger_place *at, uint8_t byte) {
    bool is_key = at->mode == IN_BARE_KEY || at->mode == IN_TAG;
    if (at->mode == IN_TAG ? byte != '<' && byte != '>' && byte != GRAMMAR_CONTROL
                           : isalnum(byte) || (byte && strchr("_+-.", byte))) {
        if (is_key)
            extend(self, at, byte);
        else if (at->mode == IN_NUMBER && at->size + 1 < LEDGER_NUMBER_BYTES)
            at->number[at->size++] = (char)byte;
        return true;
    }
    if (at->mode == IN_WORD)
        end_value(self, at);
    else
        end_scalar(self, at, is_key || !at->frame.set ? WHOLE : number_bits(at));
    return false;
}

bool ledger_take(ledger *self, ledger_place *at, uint8_t byte) {
    static const char letters[] = "bfnrt", meant[] = "\b\f\n\r\t";
    const char *letter;
    at->was_safe = false;
    if (!at->frame.number)
        return false;
    switch (at->mode) {
    case BETWEEN:
        return take_between(self, at, byte);
    case IN_STRING:
        if (byte == '\\')
            at->mode = IN_ESCAPE;
        else
            byte == '"' ? end_scalar(self, at, WHOLE) : extend(self, at, byte);
        return false;
    case IN_ESCAPE:
        letter = memchr(letters, byte, sizeof letters - 1);
        at->mode = byte == 'u' ? IN_CODE : IN_STRING;
        if (byte != 'u')
            extend(self, at, letter ? (uint8_t)meant[letter - letters] : byte);
        return false;
    case IN_CODE:
        take_code(self, at, byte);
        return false;
    case IN_GEMMA_QUOTE:
        at->mode = byte == '>' ? IN_GEMMA_STRING : IN_GEMMA_QUOTE;
        return false;
    case IN_GEMMA_STRING:
        take_gemma(self, at, byte);
        return false;
    case IN_TAG:
        return !take_bare(self, at, byte) && end_key(self, at);
    default:
        return !take_bare(self, at, byte) && take_between(self, at, byte);
    }
}

/* Free text, such as reasoning, can look like a call and then go on otherwise. So the marks have
 * the last word on where the ledger is. */
void ledger_mark(ledger *self, ledger_place *at, uint8_t byte, unsigned marks) {
    ledger_frame *frame = &at->frame;
    bool awaits_tags = frame->kind == FRAME_TAGS && !frame->key;
    if (marks & MARK_TAGS || (marks & MARK_END && !awaits_tags))
        forget_frames(at);
    if (marks & MARK_TAGS) {
        open_frame(self, at, FRAME_TAGS);
        frame->is_distinct = true;
    }
    if (marks & MARK_DISTINCT) {
        uint8_t kind = byte == '[' ? FRAME_ARRAY : FRAME_OBJECT;
        if (at->mode != BETWEEN || byte == '(')
            forget_frames(at);
        if (frame->kind != kind || frame->number != at->frame_count)
            open_frame(self, at, kind);
        frame->is_distinct = true;
        frame->set = frame->set || kind != FRAME_ARRAY ? frame->set : frame->number;
    }
    if (frame->kind != FRAME_TAGS)
        return;
    if (marks & MARK_TAG_NEXT)
        at->risks |= 1u << frame->depth;
    if (marks & MARK_TAG_KEY) {
        frame->hash += frame->key;
        begin_value(at, IN_TAG, '"');
        at->in_key = true;
    }
}

unsigned ledger_dangers(const ledger_place *at) {
    if (at->frame.kind == FRAME_NONE || at->frame.kind == FRAME_TAGS)
        return AHEAD_OPENER_AND_COMMA | (at->frame.kind == FRAME_TAGS ? AHEAD_END_OF_TAG : 0);
    return at->mode == IN_STRING || (at->mode == IN_GEMMA_STRING && !at->size)
               ? AHEAD_QUOTE_AND_COMMA
               : AHEAD_COMMA;
}

uint64_t ledger_signature(const ledger_place *at) {
    const ledger_frame *frame = &at->frame;
    uint64_t hash = hash_add(hash_add(frame->context, frame->hash), frame->key);
    hash = hash_add(hash, (uint64_t)at->code << 16 | (uint64_t)at->size << 8 | at->mode);
    for (int i = 0; at->mode == IN_NUMBER && i < at->size; i++)
        hash = hash_add(hash, (uint8_t)at->number[i]);
    return at->mode != BETWEEN || at->has_value ? hash_add(hash, at->value) : hash;
}

uint64_t ledger_idle_signature(const ledger_place *at) {
    if (at->mode != IN_STRING || at->in_key || at->frame.set)
        return 0;
    return hash_add(hash_add(at->frame.context, at->frame.hash), at->frame.key);
}

bool ledger_is_saturated(const ledger_place *at) {
    return at->mode == IN_NUMBER && !strpbrk(at->number, "eE") && strchr(at->number, '.') &&
           at->size - strspn(at->number, "-0.") > DOUBLE_DIGITS;
}
