#include "tokenizer/normalizer.h"

#include "base/memory.h"
#include "tokenizer/unicode.h"
#include "tokenizer/vocabulary.h"

/* How far a text may grow. NFKD alone can make it 11 times as long. */
enum { MAX_GROWTH = 32, MAX_EXTRA_BYTES = 4096 };

/* A character of a decomposed text. */
typedef struct normal_part {
    uint32_t code;
    uint32_t order; /* keeps the sort stable */
    uint8_t combining_class;
    uint8_t marks;
} normal_part;

static bool read_step(normalizer_step *step, const json_object *settings, ingle_error *error) {
    step->compose = settings_is(settings, "NFC") || settings_is(settings, "NFKC");
    step->compatible = settings_is(settings, "NFKD") || settings_is(settings, "NFKC");
    if (step->compose || step->compatible || settings_is(settings, "NFD")) {
        step->kind = NORMALIZE_FORM;
        return true;
    }
    if (settings_is(settings, "Lowercase")) {
        step->kind = NORMALIZE_CASE;
        return true;
    }
    if (settings_is(settings, "Strip")) {
        step->kind = NORMALIZE_STRIP;
        return settings_flag(settings, "strip_left", &step->left, error) &&
               settings_flag(settings, "strip_right", &step->right, error);
    }
    if (settings_is(settings, "Prepend")) {
        step->kind = NORMALIZE_PREPEND;
        return settings_text(settings, "prepend", &step->content, error);
    }
    if (settings_is(settings, "Replace")) {
        step->kind = NORMALIZE_REPLACE;
        return settings_text(settings, "content", &step->content, error) &&
               pattern_read(&step->sought, settings, error);
    }
    if (settings_is(settings, "StripAccents")) {
        *step = (normalizer_step){NORMALIZE_DROP, .drops = unicode_is_mark};
        return true;
    }
    if (settings_is(settings, "Precompiled")) {
        step->kind = NORMALIZE_MAP;
        return charsmap_read(&step->map, settings, error);
    }
    return settings_refuse(settings, error);
}

static bool read_bert(normalizer *rules, const json_object *settings, ingle_error *error) {
    normalizer_step first = {NORMALIZE_BERT, .cleans = true, .parts_chinese = true};
    bool lowers = true;
    bool ok = settings_flag(settings, "clean_text", &first.cleans, error) &&
              settings_flag(settings, "handle_chinese_chars", &first.parts_chinese, error) &&
              settings_flag(settings, "lowercase", &lowers, error);
    bool strips_accents = lowers;
    ok = ok && settings_flag(settings, "strip_accents", &strips_accents, error);
    rules->steps[rules->count++] = first;
    if (strips_accents) {
        rules->steps[rules->count++] = (normalizer_step){NORMALIZE_FORM};
        rules->steps[rules->count++] =
            (normalizer_step){NORMALIZE_DROP, .drops = unicode_is_accent};
    }
    if (lowers)
        rules->steps[rules->count++] = (normalizer_step){NORMALIZE_CASE};
    return ok;
}

bool normalizer_read(normalizer *rules, const json_object *settings, ingle_error *error) {
    settings_steps steps = {0};
    bool ok = settings_flatten(settings, "normalizers", &steps, error);
    for (int i = 0; ok && i < steps.count; i++)
        ok = settings_is(steps.items[i], "BertNormalizer")
                 ? read_bert(rules, steps.items[i], error)
                 : read_step(&rules->steps[rules->count++], steps.items[i], error);
    return ok;
}

void normalizer_lower_first(normalizer *rules) {
    memmove(rules->steps + 1, rules->steps, (size_t)rules->count++ * sizeof *rules->steps);
    rules->steps[0] = (normalizer_step){NORMALIZE_CASE};
}

void normalizer_free(normalizer *rules) {
    for (int i = 0; i < rules->count; i++) {
        pattern_free(&rules->steps[i].sought);
        buffer_free(&rules->steps[i].map.bytes);
    }
}

uint8_t marked_text_marks(marked_text text, size_t start, size_t end) {
    uint8_t marks = 0;
    for (size_t at = start; at < end; at++)
        marks |= text.marks[at];
    return marks;
}

static void add_part(marked_buffer *out, marked_text text, size_t start, size_t end) {
    buffer_add(&out->text, text.data + start, end - start);
    buffer_add(&out->marks, text.marks + start, end - start);
}

static void add_new(marked_buffer *out, slice text, uint8_t marks) {
    buffer_add(&out->text, text.data, text.size);
    char *room = buffer_extend(&out->marks, text.size);
    if (room)
        memset(room, marks, text.size);
}

static void add_code(marked_buffer *out, uint32_t code, uint8_t marks) {
    char bytes[4];
    add_new(out, (slice){bytes, (size_t)utf8_encode(code, bytes)}, marks);
}

static bool decompose(marked_text text, bool compatible, normalizer_scratch *scratch) {
    scratch->part_count = 0;
    for (size_t start = 0, end = 0; start < text.size; start = end) {
        int32_t codes[UNICODE_MAX_PARTS];
        int count = unicode_decompose(unicode_next(text.data, &end), compatible, codes);
        if (!MEM_GROW(scratch->parts, scratch->part_capacity, scratch->part_count + (size_t)count))
            return false;
        for (int i = 0; i < count; i++, scratch->part_count++)
            scratch->parts[scratch->part_count] =
                (normal_part){(uint32_t)codes[i], (uint32_t)scratch->part_count,
                              (uint8_t)unicode_combining_class((uint32_t)codes[i]),
                              marked_text_marks(text, start, end)};
    }
    return true;
}

static int compare_parts(const void *first, const void *second) {
    const normal_part *a = first, *b = second;
    if (a->combining_class != b->combining_class)
        return a->combining_class - b->combining_class;
    return (a->order > b->order) - (a->order < b->order);
}

/* Sorts each run of combining characters. utf8proc's own sort takes quadratic time. */
static void reorder(normal_part *parts, size_t count) {
    for (size_t start = 0, end = 0; start < count; start = ++end) {
        while (end < count && parts[end].combining_class)
            end++;
        if (end - start < 2)
            continue;
        uint8_t first = parts[start].marks & MARK_FIRST; /* goes with the place */
        qsort(parts + start, end - start, sizeof *parts, compare_parts);
        parts[start].marks |= first;
    }
}

/* Returns the new count. */
static size_t compose(normal_part *parts, size_t count) {
    size_t kept = 0;
    normal_part *base = NULL;
    for (size_t i = 0; i < count; i++) {
        bool reaches = base && (base == &parts[kept - 1] ||
                                parts[kept - 1].combining_class < parts[i].combining_class);
        uint32_t composed = reaches ? unicode_compose(base->code, parts[i].code) : 0;
        if (composed) {
            base->code = composed;
            base->marks |= parts[i].marks;
            continue;
        }
        if (!parts[i].combining_class)
            base = &parts[kept];
        parts[kept++] = parts[i];
    }
    return kept;
}

/* ASCII never changes, nor joins what is before it, so each stretch of other characters is
 * normalized alone, with the one character that precedes it. */
static void put_in_form(const normalizer_step *step, marked_text text, normalizer_scratch *scratch,
                        marked_buffer *out) {
    size_t done = 0;
    for (size_t at = 0; at < text.size; at++) {
        if ((uint8_t)text.data[at] < 0x80)
            continue;
        size_t start = at ? at - 1 : 0;
        add_part(out, text, done, start);
        while (at < text.size && (uint8_t)text.data[at] >= 0x80)
            at++;
        done = at;
        out->text.failed |=
            !decompose(marked_text_part(text, start, at), step->compatible, scratch);
        size_t count = scratch->part_count;
        reorder(scratch->parts, count);
        if (step->compose)
            count = compose(scratch->parts, count);
        for (size_t i = 0; i < count; i++)
            add_code(out, scratch->parts[i].code, scratch->parts[i].marks);
    }
    add_part(out, text, done, text.size);
}

static void drop(const normalizer_step *step, marked_text text, marked_buffer *out) {
    size_t done = 0;
    for (size_t start = 0, end = 0; start < text.size; start = end)
        if (step->drops(unicode_next(text.data, &end))) {
            add_part(out, text, done, start);
            done = end;
        }
    add_part(out, text, done, text.size);
}

/* Drops control characters, makes all whitespace spaces, and puts spaces around ideographs. */
static void clean_for_bert(const normalizer_step *step, marked_text text, marked_buffer *out) {
    size_t done = 0;
    for (size_t start = 0, end = 0; start < text.size; start = end) {
        uint32_t code = unicode_next(text.data, &end);
        if (code >= ' ' && code <= '~')
            continue;
        add_part(out, text, done, start);
        done = end;
        if (step->cleans && unicode_is_control(code))
            continue;
        uint8_t marks = marked_text_marks(text, start, end);
        bool stands_apart = step->parts_chinese && unicode_is_ideograph(code);
        if (stands_apart)
            add_code(out, ' ', marks);
        add_code(out, step->cleans && unicode_is_space(code) ? ' ' : code, marks);
        if (stands_apart)
            add_code(out, ' ', marks);
    }
    add_part(out, text, done, text.size);
}

static bool map_part(const charsmap *map, marked_text text, size_t start, size_t end,
                     marked_buffer *out) {
    const char *found = charsmap_find(map, (slice){text.data + start, end - start});
    if (found)
        add_new(out, (slice){found, strlen(found)}, marked_text_marks(text, start, end));
    return found;
}

/* As tokenizers does it: a short grapheme is looked up whole, and any other by its characters. */
static void apply_map(const charsmap *map, marked_text text, size_t limit, marked_buffer *out) {
    enum { SHORT_GRAPHEME = 5 };
    for (size_t start = 0, end; start < text.size && out->text.size <= limit; start = end) {
        end = unicode_grapheme_end(text.data, start, text.size);
        if (end - start <= SHORT_GRAPHEME && map_part(map, text, start, end, out))
            continue;
        for (size_t next = start; start < end && out->text.size <= limit; start = next) {
            unicode_next(text.data, &next);
            if (!map_part(map, text, start, next, out))
                add_part(out, text, start, next);
        }
    }
}

static void lower_case(marked_text text, marked_buffer *out) {
    for (size_t start = 0, end = 0; start < text.size; start = end) {
        while (end < text.size && (uint8_t)text.data[end] < 0x80)
            end++;
        if (end > start) {
            size_t at = out->text.size;
            add_part(out, text, start, end);
            for (char *ascii = out->text.data; at < out->text.size; at++)
                ascii[at] =
                    (char)(ascii[at] >= 'A' && ascii[at] <= 'Z' ? ascii[at] | 0x20 : ascii[at]);
            continue;
        }
        uint32_t code = unicode_next(text.data, &end);
        uint8_t marks = marked_text_marks(text, start, end);
        add_code(out, unicode_lowercase(code), marks);
        if (code == 0x130) /* the dotted I keeps its dot */
            add_code(out, 0x307, marks);
    }
}

static bool replace(const normalizer_step *step, marked_text text, size_t limit,
                    normalizer_scratch *scratch, marked_buffer *out, ingle_error *error) {
    pattern_search search =
        pattern_begin(&step->sought, (slice){text.data, text.size}, &scratch->patterns);
    for (pattern_span span; out->text.size <= limit && pattern_next(&search, &span);) {
        if (!span.is_match) {
            add_part(out, text, span.start, span.end);
            continue;
        }
        /* The content takes the place of the last byte of the match. */
        uint8_t last = text.marks[span.end ? span.end - 1 : 0];
        add_new(out, step->content,
                last | (marked_text_marks(text, span.start, span.end) & ~MARK_FIRST));
    }
    return pattern_end(&search, error);
}

static bool apply_step(const normalizer_step *step, marked_text text, size_t limit,
                       normalizer_scratch *scratch, marked_buffer *out, ingle_error *error) {
    switch (step->kind) {
    case NORMALIZE_FORM:
        put_in_form(step, text, scratch, out);
        break;
    case NORMALIZE_CASE:
        lower_case(text, out);
        break;
    case NORMALIZE_STRIP: {
        size_t start = step->left ? unicode_skip_spaces(text.data, 0, text.size) : 0;
        add_part(out, text, start,
                 step->right ? unicode_skip_spaces_back(text.data, text.size, start) : text.size);
        break;
    }
    case NORMALIZE_PREPEND:
        add_new(out, step->content, text.marks[0]);
        add_part(out, text, 0, text.size);
        break;
    case NORMALIZE_DROP:
        drop(step, text, out);
        break;
    case NORMALIZE_BERT:
        clean_for_bert(step, text, out);
        break;
    case NORMALIZE_MAP:
        apply_map(&step->map, text, limit, out);
        break;
    case NORMALIZE_REPLACE:
        return replace(step, text, limit, scratch, out, error);
    }
    return true;
}

bool normalizer_apply(const normalizer *rules, marked_text *text, normalizer_scratch *scratch,
                      ingle_error *error) {
    size_t limit = (size_t)MIN((uint64_t)text->size * MAX_GROWTH + MAX_EXTRA_BYTES, INT32_MAX);
    for (int i = 0; i < rules->count && text->size; i++) {
        marked_buffer *out = &scratch->outputs[i % 2];
        buffer_truncate(&out->text, 0);
        buffer_truncate(&out->marks, 0);
        if (!apply_step(&rules->steps[i], *text, limit, scratch, out, error))
            return false;
        if (out->text.failed || out->marks.failed)
            return error_memory(error);
        if (out->text.size > limit)
            return error_set(error, INGLE_ERROR_LIMIT,
                             "the normalizer lengthens the text past the limit of %d times",
                             MAX_GROWTH);
        *text = (marked_text){out->text.data, (const uint8_t *)out->marks.data, out->text.size};
    }
    return true;
}

void normalizer_scratch_free(normalizer_scratch *scratch) {
    for (size_t i = 0; i < COUNT_OF(scratch->outputs); i++) {
        buffer_free(&scratch->outputs[i].text);
        buffer_free(&scratch->outputs[i].marks);
    }
    free(scratch->parts);
    pattern_scratch_free(&scratch->patterns);
}
