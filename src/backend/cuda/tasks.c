/* Cuts a step's attention into tasks. If there are too few queries to fill the card, their keys are
 * split as well. */
#include "backend/cuda/device.h"

#include "base/memory.h"

/* How one kernel's tasks are cut. All but the first are in chunks. */
typedef struct task_rules {
    int32_t queries;
    int32_t whole; /* so few take less time than merging the results of splits would */
    int32_t least;
    int32_t most; /* so that the last tasks to end are not long ones */
} task_rules;

static task_rules rules_of(const cuda *device, const cuda_attention_kind *kind, bool is_long) {
    int32_t queries = LONG_QUERIES(kind->size, cuda_long_on_hopper(device, kind->size));
    if (kind->size > MAX_NARROW_SIZE)
        return (task_rules){queries, 2, 2, INT32_MAX};
    if (is_long)
        return (task_rules){queries, 64, 32, INT32_MAX};
    return device->int8_cache ? (task_rules){INT8_QUERIES, 48, 16, 256}
                              : (task_rules){SHORT_QUERIES, 24, 8, 128};
}

/* The most tasks whose partial results have room. */
static int32_t most_split_tasks(const cuda_attention_kind *kind, int32_t queries) {
    size_t set_bytes = (size_t)queries * (size_t)(kind->size + PARTIAL_EXTRA) * sizeof(float);
    return (int32_t)(PARTIALS_BYTES / set_bytes) / kind->heads;
}

size_t cuda_tasks_capacity(const cuda *device, const cuda_attention_kind *kind) {
    int32_t queries = device->int8_cache ? INT8_QUERIES : SHORT_QUERIES;
    return (size_t)device->limits.tokens * (size_t)DIV_UP(kind->group, queries) +
           2 * (size_t)most_split_tasks(kind, queries);
}

/* Goes through the queries of the long runs or of the short ones, `queries` at a time. Within a
 * sequence it goes backwards, so that the tasks with the most keys start first. */
typedef struct task_walk {
    const cuda_attention_kind *kind;
    const step *batch;
    bool long_runs;
    int32_t queries;
    cuda_task_lists lists;
    int32_t sequence;
    int32_t taken; /* of the sequence's tasks */
} task_walk;

static bool next_task(task_walk *walk, cuda_attention_task *task) {
    const int32_t group = walk->kind->group;
    const op_attend attend = cuda_attend_of(walk->kind);
    for (; walk->sequence < walk->batch->sequence_count; walk->sequence++, walk->taken = 0) {
        const step_sequence *run = &walk->batch->sequences[walk->sequence];
        int32_t all = run->row_count * group;
        int32_t first = (DIV_UP(all, walk->queries) - ++walk->taken) * walk->queries;
        bool is_long = run->row_count > MAX_SHORT_TOKENS || walk->kind->size > MAX_NARROW_SIZE;
        if (first < 0 || is_long != walk->long_runs) {
            walk->lists.blocks += DIV_UP(run->position + run->row_count, CHUNK_KEYS) * 4;
            continue;
        }
        int32_t count = MIN(walk->queries, all - first);
        int32_t first_row = run->first_row + first / group;
        int32_t last_row = run->first_row + (first + count - 1) / group;
        int32_t begin = step_reach_of(walk->batch, &attend, run, first_row).first;
        int32_t keys = step_reach_of(walk->batch, &attend, run, last_row).last + 1;
        *task = (cuda_attention_task){.first_row = run->first_row,
                                      .position = run->position,
                                      .first_query = first,
                                      .query_count = count,
                                      .first_chunk = begin / CHUNK_KEYS,
                                      .end_chunk = DIV_UP(keys, CHUNK_KEYS),
                                      .keys = keys,
                                      .blocks = walk->lists.blocks,
                                      .splits = 1,
                                      .reaches = walk->lists.reaches};
        return true;
    }
    return false;
}

/* The most chunks that a task should have. */
static int32_t split_chunks(const cuda *device, task_rules rules, task_walk walk) {
    int64_t total = 0;
    for (cuda_attention_task task; next_task(&walk, &task);)
        total += task.end_chunk - task.first_chunk;
    int64_t filling = MAX(device->card.multiprocessors / walk.kind->heads, 1);
    int64_t best = MAX(MIN(DIV_UP(total, filling), rules.most), rules.least);
    /* A task that is split has on average over half as many as that. */
    return (int32_t)MAX(best,
                        DIV_UP(total, MAX(most_split_tasks(walk.kind, rules.queries) / 2, 1)));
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

int32_t cuda_tasks_write(const cuda *device, const cuda_attention_kind *kind, const step *batch,
                         bool is_long, cuda_task_lists lists, cuda_attention_task *tasks) {
    const task_rules rules = rules_of(device, kind, is_long);
    const task_walk start = {kind, batch, is_long, rules.queries, lists};
    int32_t most_chunks = split_chunks(device, rules, start), count = 0;
    for (int pass = 0; pass < 2; pass++) { /* those that are split, and then the others */
        task_walk walk = start;
        for (cuda_attention_task task; next_task(&walk, &task);) {
            int32_t chunks = task.end_chunk - task.first_chunk;
            int32_t splits = chunks <= rules.whole ? 1 : DIV_UP(chunks, most_chunks);
            if ((splits == 1) == pass) {
                split_task(task, splits, tasks + count);
                count += splits;
            }
        }
    }
    return count;
}
