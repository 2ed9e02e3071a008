/* Shares and priorities, in steps and rows of the fake model. */
#include "engine/fairness.h"
#include "world.h"

enum { FLOOD = 200, GUEST = FLOOD };

static arrival from(uint64_t share, int32_t prompt, int32_t answer) {
    return (arrival){prompt, answer, .claim = {share}};
}

static void flood(world *self, int32_t first, int32_t count, arrival what) {
    for (int32_t i = first; i < first + count; i++)
        if (!self->clients[i].is_active)
            arrive(self, i, what);
}

static void run_steps(world *self, int32_t count) {
    while (count-- > 0)
        assert_true(run_step(self));
}

/* What a client waits for its first token, and the most rows that one of those steps has. */
typedef struct delay {
    int64_t steps, rows, longest;
} delay;

static delay wait_for_token(world *self, arrival what) {
    const client *guest = arrive(self, GUEST, what);
    delay sum = {0};
    for (; guest->answer_left == what.answer; sum.steps++) {
        int64_t before = self->rows;
        assert_true(sum.steps < 10000 && run_step(self));
        sum.rows += self->rows - before;
        sum.longest = MAX(sum.longest, self->rows - before);
    }
    return sum;
}

/* The step that is running when a request comes is the first of the two that it may wait. */
TEST(a_short_request_is_served_at_once_behind_any_flood) {
    static const struct {
        int32_t prompt, answer, shared;
    } floods[] = {{2000, 1}, {20, 2000}, {1000, 1000}, {1500, 500, 1490}};
    static const scheduler_pace paces[] = {{1e-6, 1e9}, {4e-3, 1e9}};
    for (size_t variant = 0; variant < 96; variant++) {
        step_limits limits = roomy;
        limits.context = 2048;
        limits.sequences = variant / 4 % 3 == 0 ? 1 : 16;
        limits.pages = variant / 4 % 3 == 1 ? 128 : 1024;
        if (variant / 24 % 2) {
            limits.sliding_window = 40;
            limits.swa_pages = 60;
            limits.state_slots = limits.sequences + 4;
        }
        arrival many = from(1, floods[variant % 4].prompt, floods[variant % 4].answer);
        many.shared = floods[variant % 4].shared;
        arrival guest = from(2, variant / 48 ? 200 : 10, 5);
        world *self = world_new(limits, paces[variant / 12 % 2]);
        delay idle = wait_for_token(self, guest);
        run_to_the_end(self);
        for (int32_t round = 0; round < 3; round++) {
            flood(self, 0, FLOOD, many);
            run_steps(self, round ? 250 : 3);
            delay busy = wait_for_token(self, guest);
            assert_true(busy.rows <= 3 * idle.rows + busy.longest);
            assert_true(guest.prompt > 10 || busy.steps == 1);
            for (int32_t steps = 0; self->clients[GUEST].is_active; steps++)
                assert_true(steps < guest.answer && run_step(self));
        }
        world_free(self);
    }
}

TEST(a_displaced_job_keeps_its_pages_and_is_the_first_to_come_back) {
    world *self = world_new(roomy, fast);
    flood(self, 0, FLOOD, from(1, 21, 2000));
    run_steps(self, 10);
    const scheduler_job *last = &self->clients[roomy.sequences - 1].job;
    wait_for_token(self, from(2, 10, 2));
    assert_true(last->state == JOB_WAITING && last->sequence.computed == 30);
    run_steps(self, 2);
    assert_true(last->state == JOB_RUNNING && last->sequence.computed == 31);
    assert_int_equal(self->schedule.preemptions, 0);
    world_free(self);
}

/* Keeps three shares supplied with so many requests each, and adds up the rows that they get. */
static void compete(world *self, const arrival *kinds, const int32_t *counts, int32_t steps,
                    int64_t *rows) {
    while (steps-- > 0) {
        for (int32_t i = 0, first = 0; i < 3; first += 80, i++)
            flood(self, first, counts[i], kinds[i]);
        assert_true(run_step(self));
        for (int32_t i = 0; i < self->schedule.batch_count; i++)
            rows[((client *)self->schedule.batch[i] - self->clients) / 80] +=
                self->schedule.batch[i]->rows;
    }
}

static void assert_even(const int64_t *rows, int32_t count, int64_t within) {
    for (int32_t i = 0; i < count; i++) {
        assert_true(rows[i] > 3 * within);
        assert_in_range(rows[i], rows[0] - within, rows[0] + within);
    }
}

TEST(prompts_get_equal_rows_and_idleness_earns_none) {
    world *self = world_new(roomy, fast);
    arrival kinds[] = {from(1, 300, 1), from(2, 2000, 1), from(3, 900, 1)};
    int64_t alone[3] = {0}, rows[3] = {0};
    compete(self, kinds, (int32_t[]){80, 0, 0}, 100, alone);
    compete(self, kinds, (int32_t[]){80, 2, 10}, 60, rows);
    assert_even(rows, 3, 2 * (int64_t)roomy.tokens);
    world_free(self);
}

TEST(asking_for_little_earns_little) {
    world *self = world_new(roomy, fast);
    arrival kinds[] = {from(1, 300, 1), from(2, 2000, 1), from(3, 1, 1)};
    int64_t before[3] = {0}, rows[3] = {0};
    arrive(self, 150, from(2, 1, 1000));
    compete(self, kinds, (int32_t[]){80, 0, 0}, 100, before);
    compete(self, kinds, (int32_t[]){80, 2, 0}, 40, rows);
    assert_even(rows, 2, 2 * (int64_t)roomy.tokens);
    world_free(self);
}

TEST(endless_answers_share_the_places_or_the_pages_or_take_turns) {
    static const struct {
        int32_t sequences, pages, prompt, steps;
    } cases[] = {
        {12, 4096, 10, 800}, {16, 300, 400, 1500}, {1, 1024, 10, 9000}, {2, 1024, 10, 5000}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        step_limits limits = roomy;
        limits.sequences = cases[i].sequences;
        limits.pages = cases[i].pages;
        world *self = world_new(limits, fast);
        arrival kinds[3];
        for (uint64_t share = 0; share < 3; share++)
            kinds[share] = from(share, cases[i].prompt, cases[i].prompt > 10 ? 200 : 1200);
        int64_t alone[3] = {0}, rows[3] = {0};
        compete(self, kinds, (int32_t[]){80, 0, 0}, 50, alone);
        compete(self, kinds, (int32_t[]){80, 6, 20}, cases[i].steps, rows);
        assert_even(rows, 3, MAX(rows[0] / 5, 3 * (int64_t)FAIRNESS_SLICE));
        world_free(self);
    }
}

TEST(a_stream_of_newcomers_starves_nobody) {
    for (int32_t sequences = 1; sequences <= 8; sequences *= 8) {
        step_limits limits = roomy;
        limits.sequences = sequences;
        limits.context = 2048;
        limits.pages = 128;
        limits.state_slots = sequences;
        world *self = world_new(limits, fast);
        const client *large = arrive(self, GUEST, from(0, 2000, 40));
        for (uint64_t steps = 1; large->is_active; steps++) {
            assert_true(steps < 5000);
            for (int32_t i = 0; i < 10; i++)
                flood(self, i, 1, from(10 * steps + (uint64_t)i, 30, 2 + i % 3));
            run_step(self);
        }
        world_free(self);
    }
}

static arrival urgent(uint64_t share, int32_t priority, int32_t prompt) {
    return (arrival){prompt, 1, .claim = {share, priority}};
}

TEST(priority_orders_a_shares_queue_and_prompts_and_gains_nothing_on_another) {
    step_limits limits = roomy;
    limits.sequences = 1;
    world *self = world_new(limits, fast);
    static const int32_t priorities[] = {5, 0, INT32_MIN, 0, INT32_MAX, -1},
                         order[] = {2, 5, 1, 3, 0, 4};
    for (int32_t i = 0; i < 6; i++)
        arrive(self, i, urgent(1, priorities[i], 10));
    for (int32_t i = 0; i < 6; i++) {
        run_step(self);
        assert_false(self->clients[order[i]].is_active);
    }
    flood(self, 0, FLOOD, urgent(1, -100, 10));
    run_step(self);
    assert_int_equal(wait_for_token(self, urgent(2, 100, 10)).steps, 1);
    world_free(self);

    self = world_new(roomy, fast);
    const client *idler = arrive(self, 0, urgent(1, 1, 1000)),
                 *hurried = arrive(self, 1, urgent(1, 0, 3000));
    run_step(self);
    assert_true(idler->job.rows == roomy.tokens / 4 && hurried->job.rows == roomy.tokens * 3 / 4);
    world_free(self);
}

TEST(urgent_requests_do_not_starve_the_others) {
    step_limits limits = roomy;
    limits.sequences = 1;
    world *self = world_new(limits, fast);
    const client *idler = arrive(self, GUEST, urgent(1, 1, 10));
    int32_t steps = 0;
    for (; idler->is_active && steps < 1000; steps++) {
        flood(self, 0, 3, urgent(1, 0, 10));
        run_step(self);
    }
    assert_int_equal(steps, SCHEDULER_MAX_PASSES + 2);
    world_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_short_request_is_served_at_once_behind_any_flood),
        cmocka_unit_test(a_displaced_job_keeps_its_pages_and_is_the_first_to_come_back),
        cmocka_unit_test(prompts_get_equal_rows_and_idleness_earns_none),
        cmocka_unit_test(asking_for_little_earns_little),
        cmocka_unit_test(endless_answers_share_the_places_or_the_pages_or_take_turns),
        cmocka_unit_test(a_stream_of_newcomers_starves_nobody),
        cmocka_unit_test(priority_orders_a_shares_queue_and_prompts_and_gains_nothing_on_another),
        cmocka_unit_test(urgent_requests_do_not_starve_the_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
