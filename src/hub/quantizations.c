#include "hub/quantizations.h"

#include "base/gguf.h"
#include "base/hash.h"
#include "base/memory.h"
#include "base/model_files.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

enum { NOTE_VERSION = 1 };

hub_path quantizations_part(const char *file, int part) {
    char *name = gguf_name_of_part(file, part);
    hub_path copy = hub_path_format("%s", name ? name : "");
    free(name);
    return copy;
}

int quantizations_part_count(const char *file) {
    gguf_name read;
    gguf_name_read(file, &read);
    return read.parts;
}

/* ---- Notes ----------------------------------------------------------------------------------- */

hub_path quantizations_folder(const hub_repository *repository) {
    return hub_path_format("%s/.ingle/%s", repository->folder.text, repository->commit);
}

hub_path quantizations_header(const hub_repository *repository, const char *file) {
    return hub_path_format("%s/%s" GGUF_HEADER_SUFFIX, quantizations_folder(repository).text, file);
}

hub_path quantizations_note_path(const hub_repository *repository, const char *revision,
                                 const char *tag) {
    uint64_t key = 0;
    for (; *revision; revision++)
        key = hash_add(key, (uint8_t)*revision);
    for (key = hash_add(key, ':'); *tag; tag++)
        key = hash_add(key, (uint64_t)tolower((uint8_t)*tag));
    return hub_path_format("%s/%016" PRIx64 ".json", quantizations_folder(repository).text, key);
}

/* huggingface_hub takes a repository that has no snapshot for a damaged one. */
bool quantizations_note(const hub_repository *repository, const char *tag, const char *file,
                        const hub_file *awaited, size_t count, ingle_error *error) {
    json_object *note = json_object_new_object();
    bool ok = json_put_integer(note, "version", NOTE_VERSION) &&
              json_put_string(note, "revision", repository->revision) &&
              json_put_string(note, "tag", tag) && json_put_string(note, "file", file) &&
              json_put(note, "blobs", json_object_new_array());
    for (size_t i = 0; ok && i < count; i++)
        ok = json_append(json_get(note, "blobs"), json_object_new_string(awaited[i].hash));
    const char *text = ok ? json_object_to_json_string(note) : NULL;
    hub_path path = quantizations_note_path(repository, repository->revision, tag);
    ok = (text || error_memory(error)) &&
         repository_make_parent(repository_file(repository, "").text, error) &&
         repository_write_file(repository, path.text, text, error);
    json_object_put(note);
    return ok;
}

static bool is_valid(const json_object *note) {
    const char *file = json_get_string(note, "file"), *tag = json_get_string(note, "tag");
    json_object *blobs = json_get(note, "blobs");
    for (size_t i = 0; i < json_length(blobs); i++) {
        const char *hash = json_object_get_string(json_object_array_get_idx(blobs, i));
        if (!hash || !hub_is_blob_hash(hash))
            return false;
    }
    return json_object_get_int(json_get(note, "version")) == NOTE_VERSION && file &&
           hub_is_file_name(file) && tag && (!*tag || hub_is_file_name(tag)) &&
           json_get_string(note, "revision");
}

const char *quantization_noted_tag(const quantization *self) {
    return json_get_string(self->note, "tag");
}

/* ---- What is held ---------------------------------------------------------------------------- */

static struct stat examine(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 ? status : (struct stat){0};
}

static uint64_t arrived_bytes(const hub_repository *at, const json_object *blobs) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < json_length(blobs); i++) {
        hub_path blob =
            repository_blob(at, json_object_get_string(json_object_array_get_idx(blobs, i)));
        bytes += (uint64_t)MAX(examine(blob.text).st_size,
                               examine(hub_path_format("%s.incomplete", blob.text).text).st_size);
    }
    return bytes;
}

/* Takes over the note. `witness` is NULL, or the file that shows it to be of the revision. */
static bool add(const hub_repository *at, const char *file, json_object *note, const char *witness,
                quantization_list *list) {
    if (!MEM_GROW(list->items, list->capacity, list->count + 1)) {
        json_object_put(note);
        return false;
    }
    quantization *self = &list->items[list->count++];
    struct timespec time = examine(witness ? witness : repository_snapshot(at).text).st_mtim;
    *self = (quantization){
        .note = note,
        .is_of_revision = witness != NULL,
        .nanoseconds = (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec)};
    memcpy(self->commit, at->commit, sizeof self->commit);
    memcpy(self->file, file, strlen(file) + 1);
    self->is_whole = model_files_measure(repository_file(at, file).text, &self->bytes);
    if (self->is_whole)
        return true;
    self->bytes += arrived_bytes(at, json_get(note, "blobs"));
    self->has_headers = true;
    for (int part = 1; self->has_headers && part <= quantizations_part_count(file); part++) {
        off_t size =
            examine(quantizations_header(at, quantizations_part(file, part).text).text).st_size;
        self->has_headers = size > 0;
        self->bytes += (uint64_t)size;
    }
    return true;
}

static bool add_notes(const hub_repository *at, quantization_list *list) {
    hub_path folder = quantizations_folder(at);
    file_list names;
    file_list_open(folder.text, &names, NULL);
    bool ok = true;
    for (size_t i = 0; ok && i < names.count; i++) {
        json_object *note = NULL;
        if (string_ends_with(names.names[i], ".json"))
            json_read_object(folder.text, names.names[i], false, &note, NULL);
        hub_path path = hub_path_format("%s/%s", folder.text, names.names[i]);
        if (is_valid(note))
            ok =
                add(at, json_get_string(note, "file"), note,
                    strcmp(json_get_string(note, "revision"), at->revision) == 0 ? path.text : NULL,
                    list);
        else
            json_object_put(note);
    }
    file_list_close(&names);
    return ok;
}

static bool add_snapshot(const hub_repository *at, bool is_ref, quantization_list *list) {
    file_list files;
    bool ok = gguf_names_list(repository_snapshot(at).text, SNAPSHOT_DEPTH, &files, NULL);
    hub_path ref = repository_ref(at);
    for (size_t i = 0; ok && i < files.count; i++)
        ok = !hub_is_file_name(files.names[i]) ||
             add(at, files.names[i], NULL, is_ref ? ref.text : NULL, list);
    file_list_close(&files);
    return ok;
}

static int compare(const void *first, const void *second) {
    const quantization *one = first, *other = second;
    int order = 4 * (other->is_whole - one->is_whole) +
                2 * (other->is_of_revision - one->is_of_revision) +
                (other->has_headers - one->has_headers);
    if (order)
        return order;
    if (one->nanoseconds != other->nanoseconds)
        return one->nanoseconds > other->nanoseconds ? -1 : 1;
    return (other->note != NULL) - (one->note != NULL);
}

/* A revision other than main takes only what is known to be its own. */
bool quantizations_open(const hub_repository *repository, quantization_list *list,
                        ingle_error *error) {
    *list = (quantization_list){0};
    file_list commits;
    file_list_open(hub_path_format("%s/snapshots", repository->folder.text).text, &commits, NULL);
    hub_repository at = *repository;
    bool ok = true;
    for (size_t i = 0; ok && i < commits.count; i++)
        ok = !repository_set_commit(&at, commits.names[i]) ||
             (add_notes(&at, list) &&
              add_snapshot(&at, strcmp(at.commit, repository->commit) == 0, list));
    file_list_close(&commits);
    size_t count = 0;
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i].is_of_revision || strcmp(repository->revision, "main") == 0)
            list->items[count++] = list->items[i];
        else
            json_object_put(list->items[i].note);
    if ((list->count = count))
        qsort(list->items, count, sizeof *list->items, compare);
    ok = ok && (list->files.names = mem_array(count, sizeof *list->files.names));
    for (size_t i = 0; ok && i < count; i++)
        if (quantizations_of_file(list, list->items[i].file) == &list->items[i])
            list->files.names[list->files.count++] = list->items[i].file;
    file_list_sort(&list->files);
    return ok || error_memory(error);
}

void quantizations_close(quantization_list *list) {
    for (size_t i = 0; i < list->count; i++)
        json_object_put(list->items[i].note);
    free(list->items);
    free(list->files.names);
    *list = (quantization_list){0};
}

/* ---- Finding one ----------------------------------------------------------------------------- */

const quantization *quantizations_of_file(const quantization_list *list, const char *file) {
    for (size_t i = 0; i < list->count; i++)
        if (strcmp(list->items[i].file, file) == 0)
            return &list->items[i];
    return NULL;
}

static bool suffices(const quantization *self, bool headers_suffice) {
    return self->is_whole || (headers_suffice && self->has_headers);
}

const quantization *quantizations_find(const quantization_list *list, const char *tag,
                                       bool headers_suffice, bool *is_sure) {
    *is_sure = false;
    for (size_t i = 0; i < list->count; i++) {
        const quantization *item = &list->items[i], *best = quantizations_of_file(list, item->file);
        if (!item->note || !item->is_of_revision ||
            strcasecmp(quantization_noted_tag(item), tag) != 0)
            continue;
        if ((*is_sure = best->is_of_revision && suffices(best, headers_suffice)))
            return best;
        if (suffices(best, headers_suffice) || *tag)
            return suffices(best, headers_suffice) ? best : NULL;
    }
    gguf_choice choice = gguf_names_choose(&list->files, tag);
    const quantization *found =
        choice.match ? quantizations_of_file(list, list->files.names[choice.index]) : NULL;
    if (found && !*tag && !suffices(found, headers_suffice))
        found = &list->items[0];
    if (!found || !suffices(found, headers_suffice))
        return NULL;
    *is_sure = choice.match >= GGUF_MATCHES_TAG && found->is_of_revision;
    return found;
}

hub_path quantization_path(const hub_repository *repository, const quantization *self) {
    hub_repository at = *repository;
    repository_set_commit(&at, self->commit);
    return self->is_whole ? repository_file(&at, self->file)
                          : quantizations_header(&at, self->file);
}

static uint64_t measure(void *list, const char *file) {
    return quantizations_of_file(list, file)->bytes;
}

bool quantizations_refuse(const quantization_list *list, const char *tag, const char *holder,
                          ingle_error *error) {
    return gguf_names_refuse(&list->files, tag, holder, measure, (void *)list, error);
}
