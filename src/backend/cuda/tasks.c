/* Cuts a step's attention into tasks. A short run of tokens has too few queries to fill the card,
 * so its keys are split as well. */
#include "backend/cuda/device.h"

#include "base/memory.h"

enum {
    WHOLE_CHUNKS = 24, /* so few take less time than merging the results of splits would */
    LEAST_SPLIT_CHUNKS = 8,
    MOST_SPLIT_CHUNKS = 128, /* so that the last tasks to end are not long ones */
};

/* The most tasks whose partial results have room. */
static int32_t most_split_tasks(const cuda_attention_kind *kind) {
    size_t set_bytes = SHORT_QUERIES * (size_t)(kind->size + PARTIAL_EXTRA) * sizeof(float);
    return (int32_t)(PARTIALS_BYTES / set_bytes) / kind->heads;
}

size_t cuda_tasks_capacity(const cuda *device, const cuda_attention_kind *kind) {
    return (size_t)device->limits.tokens * (size_t)DIV_UP(kind->group, SHORT_QUERIES) +
           (size_t)most_split_tasks(kind);
}

/* Goes through the queries of the long runs or of the short ones, `queries` at a time. Within a
 * sequence it goes backwards, so that the tasks with the most keys start first. */
typedef struct task_walk {
    const cuda_attention_kind *kind;
    const step *batch;
    bool long_runs;
    int32_t queries;
    int32_t blocks;
    int32_t sequence;
    int32_t taken; /* of the sequence's tasks */
} task_walk;

static bool next_task(task_walk *walk, cuda_attention_task *task) {
    const int32_t group = walk->kind->group, window = walk->kind->window;
    for (; walk->sequence < walk->batch->sequence_count; walk->sequence++, walk->taken = 0) {
        const step_sequence *run = &walk->batch->sequences[walk->sequence];
        int32_t all = run->row_count * group;
        int32_t first = (DIV_UP(all, walk->queries) - ++walk->taken) * walk->queries;
        if (first < 0 || (run->row_count > MAX_SHORT_TOKENS) != walk->long_runs) {
            walk->blocks += DIV_UP(run->position + run->row_count, CHUNK_KEYS) * 4;
            continue;
        }
        int32_t count = MIN(walk->queries, all - first);
        int32_t keys = run->position + DIV_UP(first + count, group);
        int32_t begin = window ? MAX(run->position + first / group + 1 - window, 0) : 0;
        *task = (cuda_attention_task){.first_row = run->first_row,
                                      .position = run->position,
                                      .first_query = first,
                                      .query_count = count,
                                      .first_chunk = begin / CHUNK_KEYS,
                                      .end_chunk = DIV_UP(keys, CHUNK_KEYS),
                                      .keys = keys,
                                      .blocks = walk->blocks,
                                      .splits = 1};
        return true;
    }
    return false;
}

int32_t cuda_tasks_long(const cuda *device, const cuda_attention_kind *kind, const step *batch,
                        int32_t blocks, cuda_attention_task *tasks) {
    int32_t warps = LONG_WARPS(kind->size, cuda_long_on_hopper(device, kind->size)), count = 0;
    task_walk walk = {kind, batch, true, 16 * warps, blocks};
    while (next_task(&walk, &tasks[count]))
        count++;
    return count;
}

/* The most chunks that a task should have. */
static int32_t split_chunks(const cuda *device, task_walk walk) {
    int64_t total = 0;
    for (cuda_attention_task task; next_task(&walk, &task);)
        total += task.end_chunk - task.first_chunk;
    int64_t filling = MAX(device->card.multiprocessors / walk.kind->heads, 1);
    int64_t best = MAX(MIN(DIV_UP(total, filling), MOST_SPLIT_CHUNKS), LEAST_SPLIT_CHUNKS);
    /* A task that is split has on average over half as many as that. */
    return (int32_t)MAX(best, DIV_UP(total, MAX(most_split_tasks(walk.kind) / 2, 1)));
}

static void split_task(cuda_attention_task whole, int32_t splits, cuda_attention_task *tasks) {
    int64_t chunks = whole.end_chunk - whole.first_chunk;
    for (int32_t i = 0; i < splits; i++) {
        tasks[i] = whole;
        tasks[i].split = i;
        tasks[i].splits = splits;
        tasks[i].first_chunk = whole.first_chunk + (int32_t)(chunks * i / splits);
        tasks[i].end_chunk = whole.first_chunk + (int32_t)(chunks * (i + 1) / splits);
    }
}

int32_t cuda_tasks_short(const cuda *device, const cuda_attention_kind *kind, const step *batch,
                         int32_t blocks, cuda_attention_task *tasks) {
    const task_walk start = {kind, batch, false, SHORT_QUERIES, blocks};
    int32_t most_chunks = split_chunks(device, start), count = 0;
    for (int pass = 0; pass < 2; pass++) { /* those that are split, and then the others */
        task_walk walk = start;
        for (cuda_attention_task task; next_task(&walk, &task);) {
            int32_t chunks = task.end_chunk - task.first_chunk;
            int32_t splits = chunks <= WHOLE_CHUNKS ? 1 : DIV_UP(chunks, most_chunks);
            if ((splits == 1) == pass) {
                split_task(task, splits, tasks + count);
                count += splits;
            }
        }
    }
    return count;
}
