/* The order in which a split hands steps to devices that only take notes. */
#include "backend/split.h"
#include "backend/waves.h"
#include "base/buffer.h"
#include "base/memory.h"
#include "models/model.h"
#include "unit.h"

enum { ROWS = 2 * LEAST_WAVE_ROWS, LAYER_OPS = 11 };

static buffer notes;

typedef struct scribe {
    backend base;
    char name;
    bool fails;
} scribe;

static bool measure(backend *self, const program *code, const step_limits *limits,
                    backend_needs *needs, ingle_error *error) {
    (void)self, (void)code, (void)limits, (void)error;
    *needs = (backend_needs){0};
    return true;
}

static bool compile(backend *self, const program *code, const step_limits *limits,
                    ingle_error *error) {
    return measure(self, code, limits, &(backend_needs){0}, error);
}

/* A capital and the first token. */
static void submit(void *self, step *batch) {
    buffer_add_format(&notes, "%c%d ", ((scribe *)self)->name - 'a' + 'A', batch->tokens[0]);
}

static void sample(void *self, step *batch) {
    (void)self, (void)batch;
}

/* A small letter. The token is a hundred more than the draw. */
static bool wait_for(void *self, step *batch, ingle_error *error) {
    const scribe *device = self;
    buffer_add_format(&notes, "%c ", device->name);
    batch->expert_hits++;
    for (int32_t i = 0; i < batch->logits_count; i++)
        batch->outputs[i].token = 100 + batch->outputs[i].draw;
    return !device->fails || error_set(error, INGLE_ERROR_DEVICE, "%c failed", device->name);
}

static void close_scribe(backend *self) {
    (void)self;
}

static const backend_type scribe_type = {"scribe", NULL,     measure,      compile,
                                         submit,   wait_for, close_scribe, .sample = sample};

typedef struct line {
    model_network *network;
    scribe devices[3];
    backend *split;
    step_runner runner;
} line;

static void open_line(line *self, int32_t count) {
    split_share shares[COUNT_OF(self->devices)];
    for (int32_t i = 0; i < count; i++) {
        self->devices[i] = (scribe){{&scribe_type}, (char)('a' + i)};
        shares[i] = (split_share){&self->devices[i].base, i ? 1 + (size_t)i * LAYER_OPS : 0};
    }
    assert_non_null(self->network = model_open("shape:qwen3-0.6b", NULL, NULL));
    assert_non_null(self->split = split_open(shares, count, NULL));
    step_limits limits = {ROWS, 2, 2, ROWS, 16, ROWS / 16};
    assert_true(self->split->type->compile(self->split, &self->network->code, &limits, NULL));
    self->runner = backend_runner(self->split);
    assert_true(self->runner.overlaps);
}

static void close_line(line *self, const char *expected) {
    assert_string_equal(buffer_string(&notes), expected);
    buffer_free(&notes);
    backend_close(self->split);
    model_close(self->network);
}

#define ONE_ROW(token, number)                                                   \
    (step) {                                                                     \
        1, (int32_t[]){token}, 1, &(step_sequence){0, 1}, 1, 1, &(step_output) { \
            .draw = (number)                                                     \
        }                                                                        \
    }

/* As the engine does it. */
static void run_overlapped(const line *self, step *first, step *second) {
    step_runner runner = self->runner;
    step_start(runner, first);
    runner.submit(runner.self, second);
    assert_true(runner.wait(runner.self, first, NULL));
    runner.sample(runner.self, second);
    assert_true(runner.wait(runner.self, second, NULL));
}

TEST(the_next_step_begins_while_the_last_device_works) {
    line self;
    open_line(&self, 2);
    step first = ONE_ROW(1, 7), second = ONE_ROW(2, 8);
    run_overlapped(&self, &first, &second);
    assert_int_equal(first.outputs->token, 107);
    assert_int_equal(second.outputs->token, 108);
    assert_int_equal(first.expert_hits, 2);
    close_line(&self, "A1 a B1 A2 a b B2 b ");
}

TEST(a_pending_token_is_waited_for) {
    line self;
    open_line(&self, 2);
    step first = ONE_ROW(1, 7), second = ONE_ROW(step_pending_token(0), 8);
    run_overlapped(&self, &first, &second);
    close_line(&self, "A1 a B1 b A107 a B107 b ");
}

TEST(a_draft_stays_on_the_last_device_and_its_token_is_waited_for) {
    line self;
    open_line(&self, 2);
    step_runner runner = self.runner;
    step first = ONE_ROW(1, 7), draft = ONE_ROW(step_pending_token(0), 8);
    step second = ONE_ROW(step_pending_token(0), 9);
    draft.part = PART_DRAFT;
    step_start(runner, &first);
    runner.submit(runner.self, &draft);
    assert_true(runner.wait(runner.self, &first, NULL));
    runner.sample(runner.self, &draft);
    runner.submit(runner.self, &second);
    assert_true(runner.wait(runner.self, &draft, NULL));
    runner.sample(runner.self, &second);
    assert_true(runner.wait(runner.self, &second, NULL));
    close_line(&self, "A1 a B1 B-1 b b A108 a B108 b ");
}

TEST(two_devices_work_on_a_long_step_at_once) {
    line self;
    open_line(&self, 3);
    int32_t tokens[ROWS] = {[0] = 1, [ROWS / 2] = 2};
    assert_true(step_run(self.runner, &(step){ROWS, tokens, 1, &(step_sequence){0, ROWS}}, NULL));
    close_line(&self, "A1 a B1 A2 a b B2 b C1 c ");
}

TEST(a_failure_stops_the_step_and_those_after_it) {
    line self;
    open_line(&self, 3);
    self.devices[1].fails = true;
    for (int i = 0; i < 2; i++) {
        ingle_error error = {0};
        assert_false(step_run(self.runner, &ONE_ROW(1, 0), &error));
        assert_string_equal(error.message, "b failed");
    }
    close_line(&self, "A1 a B1 b ");
}

TEST(no_wave_begins_in_a_span_or_where_no_slot_carries_a_state) {
    static step_row rows[ROWS];
    int32_t saves[ROWS], starts[MOST_WAVES + 1];
    memset(saves, -1, sizeof saves);
    step batch = {ROWS, NULL, 1, &(step_sequence){0, ROWS}, .saves = saves};
    assert_int_equal(waves_plan(&batch, false, starts), 2);
    assert_int_equal(waves_plan(&batch, true, starts), 1);
    saves[ROWS - 1] = 3;
    assert_int_equal(waves_plan(&batch, true, starts), 2);
    for (int32_t i = 0; i < ROWS; i++)
        rows[i] = step_plain_row(i);
    rows[ROWS / 2 - 1].span_last++;
    rows[ROWS / 2].span_first--;
    batch.rows = rows;
    assert_int_equal(waves_plan(&batch, true, starts), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_next_step_begins_while_the_last_device_works),
        cmocka_unit_test(a_pending_token_is_waited_for),
        cmocka_unit_test(a_draft_stays_on_the_last_device_and_its_token_is_waited_for),
        cmocka_unit_test(two_devices_work_on_a_long_step_at_once),
        cmocka_unit_test(a_failure_stops_the_step_and_those_after_it),
        cmocka_unit_test(no_wave_begins_in_a_span_or_where_no_slot_carries_a_state),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
