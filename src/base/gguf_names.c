#include "base/gguf_names.h"

#include "base/memory.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define EXTENSION ".gguf"
#define NUMBERS "-00001-of-00001"
#define SEPARATORS "-./ "

enum { EXTENSION_BYTES = sizeof EXTENSION - 1, NUMBERS_BYTES = sizeof NUMBERS - 1 };

/* ---- One name -------------------------------------------------------------------------------- */

static bool opens_with(const char *text, const char *prefix) {
    return strncasecmp(text, prefix, strlen(prefix)) == 0;
}

static size_t base_of(const char *name) {
    const char *slash = strrchr(name, '/');
    return slash ? (size_t)(slash + 1 - name) : 0;
}

static int read_five_digits(const char *text) {
    return strspn(text, "0123456789") == 5 ? (int)strtol(text, NULL, 10) : 0;
}

bool gguf_name_read(const char *name, gguf_name *read) {
    size_t size = strlen(name);
    *read = (gguf_name){size, 1, 1};
    if (size <= EXTENSION_BYTES || !opens_with(name + size - EXTENSION_BYTES, EXTENSION))
        return false;
    read->stem_size = size -= EXTENSION_BYTES;
    if (size <= NUMBERS_BYTES)
        return true;
    const char *numbers = name + size - NUMBERS_BYTES;
    int part = read_five_digits(numbers + 1), parts = read_five_digits(numbers + 10);
    if (*numbers == '-' && opens_with(numbers + 6, "-of-") && part && part <= parts)
        *read = (gguf_name){size - NUMBERS_BYTES, part, parts};
    return true;
}

static gguf_name read_name(const char *name) {
    gguf_name read;
    gguf_name_read(name, &read);
    return read;
}

char *gguf_name_of_part(const char *name, int part) {
    gguf_name read = read_name(name);
    return read.parts == 1 ? mem_string(name)
                           : string_format("%.*s-%05d%s", (int)read.stem_size, name, part,
                                           name + read.stem_size + strlen("-00001"));
}

static bool opens_with_type(const char *word) {
    static const char *const stems[] = {"Q", "IQ", "TQ", "FP", "MXFP", "NVFP"};
    for (size_t i = 0; i < COUNT_OF(stems); i++)
        if (opens_with(word, stems[i]) && isdigit((unsigned char)word[strlen(stems[i])]))
            return true;
    return opens_with(word, "F16") || opens_with(word, "BF16") || opens_with(word, "F32");
}

/* The last one counts: an earlier one tells what the model was made from. */
size_t gguf_name_find_tag(const char *name, size_t *start) {
    size_t stem_size = read_name(name).stem_size, size = 0;
    *start = stem_size;
    for (size_t at = 0; at < stem_size; at++) {
        if ((at && !strchr(SEPARATORS "_", name[at - 1])) || !opens_with_type(name + at))
            continue;
        bool is_dynamic = at >= 3 && opens_with(name + at - 3, "UD-") &&
                          (at == 3 || strchr(SEPARATORS "_", name[at - 4]));
        *start = is_dynamic ? at - 3 : at;
        at += strcspn(name + at, SEPARATORS);
        size = at - *start;
    }
    return size;
}

/* ---- Which are models ------------------------------------------------------------------------ */

typedef enum file_kind { NO_MODEL, MAY_BE_IMATRIX, MODEL } file_kind;

/* "MTP-" in capitals is a model that has its drafter inside. */
static file_kind judge(const char *name) {
    static const char *const marks[] = {"mmproj",  "MMPROJ",  "mtp-",
                                        "dflash-", "eagle3-", "dspark-"};
    const char *base = name + base_of(name);
    gguf_name read;
    if (!gguf_name_read(name, &read) || read.part != 1 || *base == '.')
        return NO_MODEL;
    for (size_t i = 0; i < COUNT_OF(marks); i++)
        if (strstr(base, marks[i]))
            return NO_MODEL;
    if (!strstr(base, "imatrix"))
        return MODEL;
    bool has_tag = gguf_name_find_tag(base, &(size_t){0});
    return has_tag && !opens_with(base, "imatrix") ? MAY_BE_IMATRIX : NO_MODEL;
}

/* Some publishers put "imatrix" in the name of every model that they made with one. */
void gguf_names_keep_models(file_list *names) {
    file_kind least = MAY_BE_IMATRIX;
    for (size_t i = 0; i < names->count; i++)
        if (judge(names->names[i]) == MODEL)
            least = MODEL;
    size_t count = 0;
    for (size_t i = 0; i < names->count; i++)
        if (judge(names->names[i]) >= least)
            names->names[count++] = names->names[i];
        else
            free(names->names[i]);
    names->count = count;
}

/* Fails only if memory runs out. */
static bool add_files(const char *folder, const char *inner, int depth, file_list *found,
                      size_t *capacity) {
    file_list names;
    ingle_error fault;
    bool ok = file_list_open(folder, &names, &fault) || fault.status != INGLE_ERROR_MEMORY;
    for (size_t i = 0; ok && i < names.count; i++) {
        bool is_gguf = gguf_name_read(names.names[i], &(gguf_name){0});
        if (*names.names[i] == '.' || (!is_gguf && !depth))
            continue;
        char *name = string_format("%s%s%s", inner, *inner ? "/" : "", names.names[i]);
        char *path = file_join(folder, names.names[i]);
        ok = name && path && MEM_GROW(found->names, *capacity, found->count + 1);
        if (ok && file_is_folder(path)) {
            ok = !depth || add_files(path, name, depth - 1, found, capacity);
        } else if (ok && is_gguf) {
            found->names[found->count++] = name;
            name = NULL;
        }
        free(path);
        free(name);
    }
    file_list_close(&names);
    return ok;
}

bool gguf_names_list_all(const char *folder, int depth, file_list *files, ingle_error *error) {
    *files = (file_list){0};
    if (add_files(folder, "", depth, files, &(size_t){0}))
        return true;
    file_list_close(files);
    return error_memory(error);
}

bool gguf_names_list(const char *folder, int depth, file_list *models, ingle_error *error) {
    if (!gguf_names_list_all(folder, depth, models, error))
        return false;
    gguf_names_keep_models(models);
    file_list_sort(models);
    return true;
}

/* ---- Choosing -------------------------------------------------------------------------------- */

static bool equals(const char *one, size_t size, const char *other, size_t other_size) {
    return size == other_size && strncasecmp(one, other, size) == 0;
}

/* A file's name, as a tag, may be that of any of its parts. */
static gguf_match match(const char *name, const char *tag) {
    gguf_name own = read_name(name), asked;
    bool is_file = gguf_name_read(tag, &asked);
    size_t base = base_of(name), start, size = gguf_name_find_tag(name, &start);
    if (is_file && asked.parts != own.parts)
        return GGUF_NO_MATCH;
    if (equals(name, own.stem_size, tag, asked.stem_size))
        return GGUF_MATCHES_PATH;
    if (base <= own.stem_size && equals(name + base, own.stem_size - base, tag, asked.stem_size))
        return GGUF_MATCHES_FILE;
    if (is_file)
        return GGUF_NO_MATCH;
    if (equals(name + start, size, tag, asked.stem_size))
        return GGUF_MATCHES_TAG;
    for (size_t at = 0; at + asked.stem_size <= own.stem_size; at++)
        if ((!at || strchr(SEPARATORS, name[at - 1])) && opens_with(name + at, tag) &&
            strchr(SEPARATORS, name[at + asked.stem_size]))
            return GGUF_MATCHES_WORD;
    return GGUF_NO_MATCH;
}

static int compare_plainness(const char *one, const char *other) {
    gguf_name first = read_name(one), second = read_name(other);
    if (first.stem_size != second.stem_size)
        return first.stem_size < second.stem_size ? -1 : 1;
    return first.parts - second.parts;
}

/* As "x-Q8_0" in parts, "old/x-Q8_0" and "x-MTP-Q8_0" are of "x-Q8_0"; but not "y2-Q8_0". */
static bool is_variant(const char *name, const char *plain) {
    size_t base = base_of(plain), start;
    gguf_name_find_tag(plain, &start);
    size_t size = start > base ? start - base - 1 : 0;
    return compare_plainness(plain, name) < 0 &&
           strncasecmp(name + base_of(name), plain + base, size) == 0;
}

/* With several that match alike, `index` is still the plainest. */
static gguf_choice choose_by_tag(const file_list *models, const char *tag) {
    gguf_choice best = {0};
    for (size_t i = 0; i < models->count; i++) {
        gguf_match found = match(models->names[i], tag);
        if (found > best.match ||
            (found && found == best.match &&
             compare_plainness(models->names[i], models->names[best.index]) < 0))
            best = (gguf_choice){found, i};
    }
    for (size_t i = 0; best.match && i < models->count; i++)
        if (i != best.index && match(models->names[i], tag) == best.match)
            best.is_ambiguous |= best.match == GGUF_MATCHES_WORD ||
                                 !is_variant(models->names[i], models->names[best.index]);
    return best;
}

gguf_choice gguf_names_choose(const file_list *models, const char *tag) {
    gguf_choice choice = choose_by_tag(models, *tag ? tag : "Q4_K_M");
    if (*tag)
        return choice.is_ambiguous ? (gguf_choice){.is_ambiguous = true} : choice;
    if (!choice.match)
        choice = choose_by_tag(models, "Q8_0");
    return (gguf_choice){models->count ? GGUF_MATCHES_WORD : GGUF_NO_MATCH, choice.index};
}

gguf_tag gguf_names_tag(const file_list *models, size_t index) {
    const char *name = models->names[index];
    size_t stem_size = read_name(name).stem_size, base = MIN(base_of(name), stem_size);
    size_t start, size = gguf_name_find_tag(name, &start);
    const size_t spans[][2] = {
        {start, size}, {base, stem_size - base}, {0, stem_size}, {0, strlen(name)}};
    gguf_tag tag;
    for (size_t i = 0; i < COUNT_OF(spans); i++) {
        snprintf(tag.text, sizeof tag.text, "%.*s", (int)spans[i][1], name + spans[i][0]);
        gguf_choice choice = gguf_names_choose(models, tag.text);
        if (*tag.text && choice.match && choice.index == index)
            break;
    }
    return tag;
}

bool gguf_names_refuse(const file_list *models, const char *tag, const char *holder,
                       uint64_t (*measure)(void *user, const char *name), void *user,
                       ingle_error *error) {
    enum { LIST_BYTES = 680 };
    bool is_ambiguous = gguf_names_choose(models, tag).is_ambiguous;
    gguf_match wanted = is_ambiguous ? choose_by_tag(models, tag).match : GGUF_NO_MATCH;
    buffer list = {0};
    size_t left_out = 0;
    for (size_t i = 0; i < models->count; i++) {
        if (is_ambiguous && match(models->names[i], tag) != wanted)
            continue;
        if (list.size >= LIST_BYTES || list.failed) {
            left_out++;
            continue;
        }
        buffer_add_format(&list, "%s%s", list.size ? ", " : "", gguf_names_tag(models, i).text);
        uint64_t bytes = measure(user, models->names[i]);
        if (bytes)
            buffer_add_format(&list, " (%s)", string_bytes(bytes).text);
    }
    if (left_out)
        buffer_add_format(&list, " and %zu more", left_out);
    if (list.failed)
        (void)error_memory(error);
    else if (!*tag)
        error_write(
            error, INGLE_ERROR_ARGUMENT,
            "%.200s holds several GGUF models; give one's file, or add a colon and one of: %s",
            holder, buffer_string(&list));
    else
        error_write(error, is_ambiguous ? INGLE_ERROR_ARGUMENT : INGLE_ERROR_NOT_FOUND,
                    "%.200s has %s %.100s; after the colon, give one of: %s", holder,
                    is_ambiguous ? "several models in" : "no quantization", tag,
                    buffer_string(&list));
    buffer_free(&list);
    return false;
}
