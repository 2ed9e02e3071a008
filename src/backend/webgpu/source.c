/* Assembles a kernel's WGSL: its constants, and then its file, with these directives obeyed.
 *
 *   #include NAME           kernels/NAME.wgsl
 *   #if SUM ... #else ... #end
 *   #unroll NAME SUM ... #end   a block for each value of the constant NAME below the sum
 *
 * A sum is constants, numbers and format.h's traits, joined from left to right by *, %, ==, > and
 * /, which rounds up. WGSL has no way to leave code out, and compilers differ in what they unroll.
 */
#include "backend/webgpu/webgpu.h"

#include "base/buffer.h"
#include "base/embedded.h"
#include "base/memory.h"

#include <assert.h>
#include <stdio.h>

extern const embedded_file webgpu_kernels[];

enum { WORD_BYTES = 32 };

typedef struct assembly {
    gpu_constant constants[GPU_MAX_CONSTANTS + 3];
    size_t count;
    buffer text;
} assembly;

/* Empty at the end of the line. */
static const char *read_word(const char *at, char word[WORD_BYTES]) {
    at += strspn(at, " ");
    size_t length = strcspn(at, " \r\n");
    snprintf(word, WORD_BYTES, "%.*s", (int)length, at);
    return at + length;
}

#define TRAIT(name) \
    { #name, name }
static const gpu_constant traits[] = {
    TRAIT(CODES_IQ4),      TRAIT(SCALES_FLOAT),  TRAIT(SCALES_E8M0), TRAIT(SCALES_E4M3_TIMES),
    TRAIT(SCALES_STEPPED), TRAIT(OFFSET_CENTER), TRAIT(OFFSET_BIAS), TRAIT(OFFSET_MINIMUM)};

static uint32_t value_of(const assembly *work, const char *word) {
    for (size_t i = 0; i < COUNT_OF(traits); i++)
        if (strcmp(traits[i].name, word) == 0)
            return traits[i].value;
    for (size_t i = 0; i < work->count; i++)
        if (strcmp(work->constants[i].name, word) == 0)
            return work->constants[i].value;
    assert(*word >= '0' && *word <= '9');
    return (uint32_t)strtoul(word, NULL, 10);
}

static uint32_t evaluate(const assembly *work, const char *at) {
    char word[WORD_BYTES], sign[WORD_BYTES];
    at = read_word(at, word);
    uint32_t value = value_of(work, word);
    for (at = read_word(at, sign); *sign; at = read_word(at, sign)) {
        at = read_word(at, word);
        uint32_t other = value_of(work, word);
        if (*sign == '/' || *sign == '%') {
            assert(other);
            value = *sign == '/' ? DIV_UP(value, other) : value % other;
        } else {
            value = *sign == '*' ? value * other : *sign == '>' ? value > other : value == other;
        }
    }
    return value;
}

static const char *next_line(const char *line) {
    line += strcspn(line, "\n");
    return line + (*line != 0);
}

static void add_file(assembly *work, const char *name);

/* Up to the #else or #end that closes it, whose line it returns. */
static const char *add_block(assembly *work, const char *line, bool wanted) {
    for (; *line; line = next_line(line)) {
        char directive[WORD_BYTES], name[WORD_BYTES];
        const char *rest = read_word(line, directive), *body = next_line(line);
        if (*directive != '#') {
            buffer_add(&work->text, line, wanted ? (size_t)(body - line) : 0);
        } else if (strcmp(directive, "#include") == 0) {
            read_word(rest, name);
            add_file(work, name);
        } else if (strcmp(directive, "#if") == 0) {
            bool holds = evaluate(work, rest);
            line = add_block(work, body, wanted && holds);
            if (string_starts_with(line, "#else"))
                line = add_block(work, next_line(line), wanted && !holds);
        } else if (strcmp(directive, "#unroll") == 0) {
            uint32_t count = evaluate(work, read_word(rest, name));
            for (uint32_t i = 0; wanted && i < count; i++) {
                buffer_add_format(&work->text, "{ const %s = %uu;\n", name, i);
                add_block(work, body, true);
                buffer_add_string(&work->text, "}\n");
            }
            line = add_block(work, body, false);
        } else {
            break;
        }
    }
    return line;
}

static void add_file(assembly *work, const char *name) {
    char path[2 * WORD_BYTES];
    snprintf(path, sizeof path, "%s.wgsl", name);
    const embedded_file *file = embedded_find(webgpu_kernels, path);
    assert(file);
    add_block(work, file->bytes, true);
}

char *webgpu_source(const gpu_kernel_spec *spec, webgpu_features features, ingle_error *error) {
    uint32_t subgroup = MIN(MAX(features.subgroup, 1), spec->threads);
    assembly work = {{{"THREADS", spec->threads}, {"SUBGROUP", subgroup}, {"F16", features.f16}},
                     3};
    for (int i = 0; i < GPU_MAX_CONSTANTS && spec->constants[i].name; i++)
        work.constants[work.count++] = spec->constants[i];
    if (features.f16)
        buffer_add_string(&work.text, "enable f16;\n");
    if (features.subgroup && features.enables_subgroups)
        buffer_add_string(&work.text, "enable subgroups;\n");
    for (const gpu_constant *each = work.constants; each < work.constants + work.count; each++)
        buffer_add_format(&work.text, "const %s = %uu;\n", each->name, each->value);
    add_file(&work, spec->name);
    char *source = buffer_take(&work.text);
    if (!source)
        (void)error_memory(error);
    return source;
}
