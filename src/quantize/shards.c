#include "quantize/shards.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "checkpoint/names.h"
#include "quantize/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

enum { PARTS = 3, TASK_WEIGHTS = 1 << 17, TASKS_A_REPORT = 256 };
static const uint64_t SHARD_BYTES = 5000000000;

/* The parts are the values, the scales and the biases. */
typedef struct entry_place {
    size_t file;
    uint64_t offsets[PARTS];
    size_t row_bytes[PARTS]; /* 0 for a part that it lacks */
    int32_t height;          /* the rows that share their scales */
    atomic_bool has_rows;
} entry_place;

static uint64_t part_bytes(const entry_place *place, int part, int32_t rows) {
    return place->row_bytes[part] * (uint64_t)(part ? rows / place->height : rows);
}

static uint64_t place_bytes(const entry_place *place, int32_t rows) {
    return part_bytes(place, 0, rows) + part_bytes(place, 1, rows) + part_bytes(place, 2, rows);
}

static bool is_fp8(const checkpoint_entry *entry) {
    return entry->format.id == FORMAT_FP8;
}

weight shards_rounded(const checkpoint_entry *entry) {
    return entry->format.id == entry->values->format.id
               ? *entry->values
               : weight_rounded(entry->values, entry->format);
}

static void put(shard_writer *self, int file, const void *data, size_t size, uint64_t offset) {
    for (size_t done = 0; done < size && !self->failure;) {
        ssize_t sent = pwrite(file, (const char *)data + done, size - done, (off_t)(offset + done));
        if (sent > 0)
            done += (size_t)sent;
        else if (sent == 0 || errno != EINTR)
            self->failure = sent ? errno : ENOSPC;
    }
}

bool shards_check(const shard_writer *self, ingle_error *error) {
    return !self->failure ||
           (self->failure == ENOMEM
                ? error_memory(error)
                : error_set(error, INGLE_ERROR_IO, "cannot write %s of weights: %s",
                            string_bytes(self->bytes).text, strerror(self->failure)));
}

/* ---- Headers --------------------------------------------------------------------------------- */

static void assign_files(shard_writer *self) {
    uint64_t used = 0;
    for (size_t i = 0; i < self->source->entry_count; i++) {
        weight stored = shards_rounded(&self->source->entries[i]);
        entry_place *place = &self->places[i];
        if (!self->file_count || (!self->sole_name && used + weight_bytes(&stored) > SHARD_BYTES)) {
            self->file_count++;
            used = 0;
        }
        place->file = self->file_count - 1;
        row_sizes sizes = weight_row_sizes(&stored);
        place->row_bytes[0] = sizes.values;
        place->row_bytes[1] = sizes.scales;
        place->row_bytes[2] = sizes.biases;
        place->height = is_fp8(&self->source->entries[i]) ? stored.format.group : 1;
        for (int part = 0; part < PARTS; part++) {
            place->offsets[part] = used;
            used += part_bytes(place, part, stored.rows);
        }
        self->bytes += place_bytes(place, stored.rows);
    }
}

static void describe_part(buffer *header, const checkpoint_entry *entry, const entry_place *place,
                          int part, const char *name) {
    weight_format format = entry->format;
    bool are_codes = format_is_quantized(format) && part == 0;
    bool are_bytes = format_table[format.id].scale_bytes == 1 && part == 1;
    size_t item_bytes = are_codes   ? (is_fp8(entry) ? 1 : 4)
                        : are_bytes ? 1
                                    : float_bytes(format.type);
    buffer_add_format(header, ",\"%s\":{\"dtype\":\"%s\",\"shape\":[", name,
                      are_codes   ? (is_fp8(entry) ? "F8_E4M3" : "U32")
                      : are_bytes ? "U8"
                                  : names_float_type(format.type));
    for (int32_t i = 0, rank = shape_rank(entry->shape); i < rank; i++)
        buffer_add_format(
            header, "%s%zu", i ? "," : "",
            i == rank - 1 && format_is_quantized(format)
                ? place->row_bytes[part] / item_bytes
                : (size_t)(entry->shape.sizes[i] / (part && i == rank - 2 ? place->height : 1)));
    unsigned long long start = place->offsets[part];
    buffer_add_format(header, "],\"data_offsets\":[%llu,%llu]}", start,
                      start + part_bytes(place, part, entry->values->rows));
}

static bool describe_file(const shard_writer *self, size_t file, const char *file_name,
                          buffer *header, json_object *map) {
    static const char *const suffixes[PARTS] = {".weight", ".scales", ".biases"};
    bool ok = buffer_extend(header, sizeof(uint64_t));
    buffer_add_format(header, "{\"__metadata__\":{\"format\":\"%s\"}",
                      self->is_mirror ? "pt" : "mlx");
    for (size_t i = 0; i < self->source->entry_count; i++)
        for (int part = 0; ok && part < PARTS; part++) {
            const checkpoint_entry *entry = &self->source->entries[i];
            if (self->places[i].file != file || !self->places[i].row_bytes[part])
                continue;
            const char *suffix = entry->is_matrix && !entry->is_bare ? suffixes[part] : "";
            char *name =
                string_format("%s%s", entry->path, part && is_fp8(entry) ? "_scale_inv" : suffix);
            if ((ok = name && json_put_string(map, name, file_name)))
                describe_part(header, entry, &self->places[i], part, name);
            free(name);
        }
    buffer_add_format(header, "%-*s", (int)(8 - header->size % 8), "}");
    if (!ok || header->failed)
        return false;
    memcpy(header->data, &(uint64_t){header->size - sizeof(uint64_t)}, sizeof(uint64_t));
    return true;
}

/* So that a disk that is too small shows before calibration, and not some way into it. */
static void reserve(shard_writer *self, int file, uint64_t bytes) {
#ifdef __linux__
    int failure = posix_fallocate(file, 0, (off_t)bytes);
    if (failure == ENOSPC || failure == EDQUOT || failure == EFBIG)
        self->failure = failure;
#else
    if (ftruncate(file, (off_t)bytes) != 0 && errno == EFBIG)
        self->failure = errno;
#endif
}

static bool open_file(shard_writer *self, size_t file, const char *folder, json_object *map,
                      ingle_error *error) {
    char name[80];
    snprintf(name, sizeof name, "%s", self->sole_name ? self->sole_name : "model.safetensors");
    if (self->file_count > 1)
        snprintf(name, sizeof name, "model-%05zu-of-%05zu.safetensors", file + 1, self->file_count);
    buffer header = {0};
    char *path = file_join(folder, name);
    bool ok = (path && describe_file(self, file, name, &header, map)) || error_memory(error);
    ok = ok && ((self->files[file] = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666)) >= 0 ||
                error_errno(error, "create", path));
    uint64_t end = header.size;
    for (size_t i = 0; i < self->source->entry_count; i++)
        for (int part = 0; self->places[i].file == file && part < PARTS; part++) {
            self->places[i].offsets[part] += header.size;
            end += part_bytes(&self->places[i], part, self->source->entries[i].values->rows);
        }
    if (ok) {
        reserve(self, self->files[file], end);
        put(self, self->files[file], header.data, header.size, 0);
    }
    buffer_free(&header);
    free(path);
    return ok && shards_check(self, error);
}

static bool open_files(shard_writer *self, const char *folder, ingle_error *error) {
    self->places = mem_array(self->source->entry_count, sizeof *self->places);
    if (self->places)
        assign_files(self);
    if (!self->places || !(self->files = mem_array(self->file_count, sizeof *self->files)))
        return error_memory(error);
    memset(self->files, -1, self->file_count * sizeof *self->files);
    json_object *index = json_object_new_object();
    bool ok = (json_put(index, "metadata", json_object_new_object()) &&
               json_put_integer(json_get(index, "metadata"), "total_size", (int64_t)self->bytes) &&
               json_put(index, "weight_map", json_object_new_object())) ||
              error_memory(error);
    for (size_t file = 0; ok && file < self->file_count; file++)
        ok = open_file(self, file, folder, json_get(index, "weight_map"), error);
    ok = ok && (self->sole_name ||
                folder_write_json(folder, "model.safetensors.index.json", index, error));
    json_object_put(index);
    return ok;
}

bool shards_open(shard_writer *self, const checkpoint *source, bool is_mirror, const char *folder,
                 ingle_error *error) {
    *self = (shard_writer){source, is_mirror};
    return open_files(self, folder, error);
}

bool shards_open_beside(shard_writer *self, const checkpoint *source, const char *folder,
                        const char *name, ingle_error *error) {
    *self = (shard_writer){source, .sole_name = name};
    return open_files(self, folder, error);
}

void shards_close(shard_writer *self) {
    for (size_t i = 0; self->files && i < self->file_count; i++)
        if (self->files[i] >= 0)
            close(self->files[i]);
    free(self->files);
    free(self->places);
    *self = (shard_writer){0};
}

/* ---- Rows ------------------------------------------------------------------------------------ */

static void put_rows(shard_writer *self, const checkpoint_entry *entry, int32_t first,
                     int32_t count, weight_row rows) {
    entry_place *place = &self->places[entry - self->source->entries];
    const uint8_t *parts[PARTS] = {rows.values, rows.scales, rows.biases};
    place->has_rows = true;
    for (int part = 0; part < PARTS; part++)
        put(self, self->files[place->file], parts[part], (size_t)part_bytes(place, part, count),
            place->offsets[part] + part_bytes(place, part, first));
}

void shards_put_row(shard_writer *self, const checkpoint_entry *entry, int32_t row,
                    weight_row codes) {
    put_rows(self, entry, row, 1, codes);
}

typedef struct copy_job {
    shard_writer *writer;
    const checkpoint_entry *entry;
    weight stored;
    int32_t first_row, task_rows;
} copy_job;

static void copy_task(void *context, int32_t task, __attribute__((unused)) int32_t thread) {
    const copy_job *job = context;
    const checkpoint_entry *entry = job->entry;
    const entry_place *place = &job->writer->places[entry - job->writer->source->entries];
    const size_t *sizes = place->row_bytes;
    int32_t first = job->first_row + task * job->task_rows;
    size_t count = (size_t)MIN(job->task_rows, job->stored.rows - first);
    size_t scratch_bytes = weight_scratch_bytes(&job->stored);
    uint8_t *room = mem_array(scratch_bytes + count * (sizes[0] + sizes[1] + sizes[2]), 1);
    if (!room) {
        job->writer->failure = ENOMEM;
        return;
    }
    uint8_t *values = room + scratch_bytes, *scales = values + count * sizes[0];
    uint8_t *targets[PARTS] = {values, scales, scales + count * sizes[1]};
    for (size_t i = 0; i < count; i++) {
        weight_row row = weight_read_row(&job->stored, first + (int32_t)i, room);
        const uint8_t *parts[PARTS] = {row.values, row.scales, row.biases};
        for (int part = 0; part < PARTS && sizes[part]; part++)
            memcpy(targets[part] + part_bytes(place, part, (int32_t)i), parts[part], sizes[part]);
        if (entry->offset != 0)
            float_store(entry->format.type, values, i,
                        float_load(entry->format.type, values, i) + entry->offset);
    }
    put_rows(job->writer, entry, first, (int32_t)count, (weight_row){values, scales, targets[2]});
    free(room);
}

static bool copy_entry(shard_writer *self, const checkpoint_entry *entry, thread_pool *workers,
                       reporter progress, uint64_t done_bytes, ingle_error *error) {
    const entry_place *place = &self->places[entry - self->source->entries];
    copy_job job = {self, entry, shards_rounded(entry), 0,
                    ROUND_UP(DIV_UP(TASK_WEIGHTS, entry->values->columns), place->height)};
    for (int32_t rows; job.first_row < job.stored.rows; job.first_row += rows) {
        rows = MIN(job.stored.rows - job.first_row, TASKS_A_REPORT * job.task_rows);
        thread_pool_for(workers, DIV_UP(rows, job.task_rows), copy_task, &job);
        weight_forget_rows(&job.stored, job.first_row, rows);
        done_bytes += place_bytes(place, rows);
        if (!shards_check(self, error) ||
            !report(progress, "Writing", done_bytes, self->bytes, error))
            return false;
    }
    return true;
}

bool shards_finish(shard_writer *self, thread_pool *workers, reporter progress,
                   ingle_error *error) {
    uint64_t done_bytes = 0;
    for (size_t i = 0; i < self->source->entry_count; i++) {
        const checkpoint_entry *entry = &self->source->entries[i];
        if (!self->places[i].has_rows &&
            !copy_entry(self, entry, workers, progress, done_bytes, error))
            return false;
        done_bytes += place_bytes(&self->places[i], entry->values->rows);
    }
    for (size_t i = 0; i < self->file_count && !self->failure; i++)
        if (fsync(self->files[i]) != 0)
            self->failure = errno;
    return shards_check(self, error);
}
