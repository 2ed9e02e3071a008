/* The step that CUDA's attention kernels read, which is known without a card. */
#include "heads.h"
#include "image_steps.h"

#include "backend/cuda/device.h"

enum { EARLIER = 2000, MOST_ROWS = 1500, PAGES = (EARLIER + MOST_ROWS) / SCENE_PAGE + 1 };

static const void *array_at(const cuda_step *header, int32_t offset) {
    return (const uint8_t *)header + offset;
}

/* As query_place::seen, within the chunks that the task goes through. */
static void count_keys(const cuda *device, const op_attend *attend, const step *batch,
                       cuda_attention_task task, int32_t *counts) {
    int32_t group = device->kinds[0].group;
    const step_sequence *run = &batch->sequences[task.first_row > 0];
    assert_in_range(task.keys, 1, run->position + run->row_count);
    for (int32_t query = task.first_query; query < task.first_query + task.query_count; query++) {
        int32_t row = task.first_row + query / group, position = task.position + query / group;
        step_reach seen = {attend_start(attend, position), position};
        if (task.reaches)
            seen = ((const step_reach *)array_at(device->pinned_step, task.reaches))[row];
        step_reach expected = step_reach_of(batch, attend, run, row);
        assert_memory_equal(&seen, &expected, sizeof seen);
        int32_t end = MIN(MIN(seen.last + 1, task.keys), task.end_chunk * CHUNK_KEYS);
        counts[row] += MAX(end - MAX(seen.first, task.first_chunk * CHUNK_KEYS), 0);
    }
}

/* Returns whether the tasks look up what their rows see. */
static bool check_step(cuda *device, const op_attend *attend, const step *batch) {
    int32_t counts[MOST_ROWS] = {0};
    cuda_describe(device, batch);
    const cuda_step *header = device->pinned_step;
    assert_in_range(header->bytes, 1, cuda_step_capacity(device));
    bool has_reaches = false;
    const cuda_list lists[] = {header->short_tasks[0], header->long_tasks[0]};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        const cuda_attention_task *tasks = array_at(header, lists[i].offset);
        for (int32_t at = 0; at < lists[i].count; at++) {
            count_keys(device, attend, batch, tasks[at], counts);
            has_reaches |= tasks[at].reaches != 0;
        }
    }
    for (int32_t row = 0; row < batch->token_count; row++) {
        const step_sequence *run = &batch->sequences[row >= batch->sequences[0].row_count];
        step_reach seen = step_reach_of(batch, attend, run, row);
        assert_int_equal(counts[row], (seen.last + 1 - seen.first) * device->kinds[0].group);
    }
    return has_reaches;
}

static void check_tasks(attention_case test, attend_mask mask, bool hopper) {
    static const int32_t counts[][2] = {{MOST_ROWS - 9, 9}, {70, 33}, {20, 31}, {1, 1}};
    static int32_t pages[PAGES];
    static step_row rows[MOST_ROWS];
    static const float features[300 * FEATURE_WIDTH];
    program code = attention_program(test);
    op_attend *attend = &code.ops[code.op_count - 3].attend;
    attend->mask = mask;
    cuda device = {{&backend_cuda}, {.multiprocessors = 132, .hopper = hopper}};
    device.int8_cache = !hopper;
    step_limits limits = {MOST_ROWS, 2, 1, EARLIER + MOST_ROWS, SCENE_PAGE, PAGES};
    assert_true(cuda_layout_plan(&device, &code, &limits, &(backend_needs){0}, NULL));
    device.pinned_step = mem_array(cuda_step_capacity(&device), 1);
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        step_sequence runs[] = {{0, counts[i][0], EARLIER, pages},
                                {counts[i][0], counts[i][1], 0, pages}};
        describe_rows(&runs[0], 300, features, rows);
        describe_rows(&runs[1], 7, features, rows + runs[1].first_row);
        step batch = {counts[i][0] + counts[i][1], NULL, 2, runs, .rows = rows};
        bool has_reaches = check_step(&device, attend, &batch);
        assert_false(has_reaches && mask == MASK_CAUSAL_AND_SPAN && counts[i][0] == 1);
    }
    free(device.pinned_step);
    cuda_layout_free(&device);
    program_free(&code);
}

TEST(each_query_meets_each_key_that_it_sees_once) {
    static const attention_case cases[] = {
        {1, 1, {2, 72, 72}}, {1, 5, {1, 256, 256, 40}, 40}, {1, 3, {1, 512, 512}}};
    for (attend_mask mask = MASK_CAUSAL; mask <= MASK_SEQUENCE; mask++)
        for (size_t i = 0; i < 2 * COUNT_OF(cases); i++)
            check_tasks(cases[i / 2], mask, i % 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_query_meets_each_key_that_it_sees_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
