/* A verdict is a file that is named for a hash of its key. It holds the key, and on the next line
 * "passed" or "failed: REASON". */
#include "device/verdicts.h"

#include "base/file.h"
#include "base/hash.h"
#include "base/memory.h"
#include "base/system.h"
#include "device/trial.h"
#include "hub/settings.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#define PASSED "passed\n"
#define FAILED "failed: "

enum { MAX_FILE_BYTES = 4096 };

static uint64_t hash_text(uint64_t hash, const char *text) {
    do
        hash = hash_add(hash, (uint8_t)*text);
    while (*text++);
    return hash;
}

static uint64_t hash_file(uint64_t hash, const char *path) {
    struct stat facts;
    if (!path || stat(path, &facts) != 0)
        return hash_add(hash, 0);
    return hash_add(hash_add(hash, (uint64_t)facts.st_mtime), (uint64_t)facts.st_size);
}

static uint64_t hash_surroundings(void) {
    /* A package of libraries rewrites the first. */
    static const char *const files[] = {"/etc/ld.so.cache", "/etc/vulkan/icd.d",
                                        "/usr/share/vulkan/icd.d"};
    static const char *const variables[] = {"INGLE_WGPU_LIBRARY", "VK_DRIVER_FILES",
                                            "VK_ICD_FILENAMES",   "VK_INSTANCE_LAYERS",
                                            "LD_LIBRARY_PATH",    "DYLD_LIBRARY_PATH"};
    struct utsname system = {0};
    uname(&system);
    uint64_t hash = hash_text(hash_text(0, system.release), system.version);
    hash = hash_text(hash, system.nodename); /* machines may share a home folder */
    for (size_t i = 0; i < COUNT_OF(files); i++)
        hash = hash_file(hash, files[i]);
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        const char *value = hub_variable(variables[i]);
        hash = hash_text(hash, value ? value : "");
    }
    return hash_file(hash, hub_variable(variables[0]));
}

verdict_key verdict_on_opening(const char *name) {
    verdict_key key;
    snprintf(key.text, sizeof key.text, "%s opens %.64s in %016" PRIx64 "\n", build_identity, name,
             hash_surroundings());
    return key;
}

verdict_key verdict_on_kernels(const char *name, const char *identity, int32_t part) {
    verdict_key key;
    snprintf(key.text, sizeof key.text, "%s runs part %d with %.64s on %.255s\n", build_identity,
             part, name, identity);
    return key;
}

/* The number is the version of the files' form. */
static hub_path folder(void) {
    const char *caches = hub_variable("XDG_CACHE_HOME");
    return hub_path_format("%s/ingle/self-test-1",
                           hub_path_expand(caches ? caches : "~/.cache").text);
}

static hub_path path_of(const verdict_key *key) {
    return hub_path_format("%s/%016" PRIx64, folder().text, hash_text(0, key->text));
}

bool verdict_recall(const verdict_key *key, ingle_error *fault) {
    buffer file = {0};
    bool is_whole = file_read_text(path_of(key).text, MAX_FILE_BYTES, &file, NULL) &&
                    string_starts_with(buffer_string(&file), key->text) &&
                    string_ends_with(file.data, "\n");
    const char *verdict = is_whole ? file.data + strlen(key->text) : "";
    bool passed = strcmp(verdict, PASSED) == 0, failed = string_starts_with(verdict, FAILED);
    *fault = (ingle_error){0};
    if (failed)
        error_write(fault, INGLE_ERROR_DEVICE, "%.*s", (int)(strlen(verdict) - strlen(FAILED) - 1),
                    verdict + strlen(FAILED));
    buffer_free(&file);
    return passed || failed;
}

void verdict_remember(const verdict_key *key, const char *reason) {
    hub_path path = path_of(key);
    hub_path draft = hub_path_format("%s.%016" PRIx64, path.text, system_random());
    FILE *file = file_make_folders(folder().text, NULL) ? fopen(draft.text, "wx") : NULL;
    if (!file)
        return;
    int written = reason ? fprintf(file, "%s" FAILED "%s\n", key->text, reason)
                         : fprintf(file, "%s" PASSED, key->text);
    if (fclose(file) != 0 || written < 0 || rename(draft.text, path.text) != 0)
        remove(draft.text);
}

void verdict_forget(const verdict_key *key) {
    remove(path_of(key).text);
}
