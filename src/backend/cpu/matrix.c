/* A program's matrices, and packing all of them at once. */
#include "backend/cpu/matrix.h"

#include "base/memory.h"

enum { TASK_BYTES = 1 << 19 };

static size_t kept_bytes(const cpu_matrix *matrix) {
    return matrix->mapped ? 0 : matrix->panel_bytes * (size_t)matrix->panel_count;
}

const cpu_matrix *cpu_matrices_find(const cpu_matrices *set, const weight *source) {
    for (size_t i = 0; i < set->count; i++)
        if (set->items[i].source == source)
            return &set->items[i];
    return NULL;
}

bool cpu_matrices_add(cpu_matrices *set, cpu_matrix planned) {
    if (cpu_matrices_find(set, planned.source))
        return true;
    if (!MEM_GROW(set->items, set->capacity, set->count + 1))
        return false;
    set->items[set->count++] = planned;
    set->bytes += kept_bytes(&planned);
    return true;
}

void cpu_matrices_free(cpu_matrices *set) {
    mem_release(set->memory, set->bytes);
    free(set->items);
}

typedef struct packing {
    const cpu_matrices *set;
    uint8_t *scratch;
    size_t thread_bytes;
} packing;

/* How many panels begin before `at`. */
static int32_t panels_before(const cpu_matrix *matrix, const uint8_t *at) {
    size_t panels =
        at > matrix->panels ? DIV_UP((size_t)(at - matrix->panels), matrix->panel_bytes) : 0;
    return matrix->mapped ? 0 : (int32_t)MIN(panels, (size_t)matrix->panel_count);
}

/* Packs the panels that begin in one stretch of memory, so that threads seldom share a page. */
static void pack_task(void *context, int32_t task, int32_t thread) {
    const packing *job = context;
    size_t offset = (size_t)task * TASK_BYTES;
    const uint8_t *begin = job->set->memory + offset;
    const uint8_t *end = begin + MIN(TASK_BYTES, job->set->bytes - offset);
    uint8_t *scratch = job->scratch + (size_t)thread * job->thread_bytes;
    for (size_t i = 0; i < job->set->count && job->set->items[i].panels < end; i++) {
        const cpu_matrix *matrix = &job->set->items[i];
        int32_t first = panels_before(matrix, begin), last = panels_before(matrix, end);
        for (int32_t panel = first; panel < last; panel++)
            cpu_matrix_pack_panel(matrix, panel, scratch,
                                  matrix->panels + (size_t)panel * matrix->panel_bytes);
        /* A page fault maps the pages around it too, so go back over the previous task's rows. */
        int32_t from = cpu_matrix_rows_before(matrix, MAX(0, 2 * first - last));
        if (first < last)
            weight_forget_rows(matrix->source, from, cpu_matrix_rows_before(matrix, last) - from);
    }
}

bool cpu_matrices_pack(cpu_matrices *set, thread_pool *workers, ingle_error *error) {
    set->memory = mem_reserve(set->bytes, true);
    if (!set->memory)
        return error_memory(error);
    packing job = {.set = set};
    uint8_t *next = set->memory;
    for (size_t i = 0; i < set->count; i++) {
        cpu_matrix *matrix = &set->items[i];
        matrix->panels = next;
        next += kept_bytes(matrix);
        job.thread_bytes = MAX(job.thread_bytes, cpu_matrix_scratch_bytes(matrix));
    }
    job.scratch = mem_array((size_t)thread_pool_size(workers), job.thread_bytes);
    if (!job.scratch)
        return error_memory(error);
    thread_pool_for(workers, (int32_t)DIV_UP(set->bytes, TASK_BYTES), pack_task, &job);
    free(job.scratch);
    for (size_t i = 0; i < set->count; i++)
        weight_forget_rows(set->items[i].source, 0, set->items[i].source->rows);
    return true;
}
