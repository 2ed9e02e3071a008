/* The scheduler and the page pool, over a fake model and with no threads or clock. */
#include "world.h"

/* ---- Anything may happen --------------------------------------------------------------------- */

static step_limits random_limits(uint64_t *random) {
    step_limits limits = {.sequences = 1 + random_below(random, 12),
                          .context = 20 + random_below(random, 200),
                          .page_size = 16 << random_below(random, 2)};
    limits.logits = limits.sequences + random_below(random, 2) * random_below(random, 20);
    limits.tokens = limits.logits + random_below(random, 2) * random_below(random, 100);
    int32_t context_pages = DIV_UP(limits.context, limits.page_size);
    limits.pages =
        context_pages + random_below(random, 2) * random_below(random, 4 * context_pages);
    if (random_below(random, 2))
        limits.state_slots = 1 + random_below(random, 2) * random_below(random, 30);
    if (random_below(random, 2)) {
        limits.sliding_window = 1 + random_below(random, 70);
        limits.swa_pages =
            pools_swa_span(&limits) + random_below(random, 2) * random_below(random, 30);
    }
    return limits;
}

static void meddle(world *self, bool has_shares) {
    uint64_t *random = &self->random;
    int32_t index = random_below(random, MAX_CLIENTS), context = self->schedule.limits.context;
    client *who = &self->clients[index];
    if (!who->is_active) {
        arrival what = {.prompt = 1 + random_below(random, context - 1)};
        what.answer = 1 + random_below(random, context - what.prompt);
        what.family = random_below(random, 3);
        what.shared = random_below(random, context);
        what.scope = random_below(random, 8) == 0;
        what.every_row = random_below(random, 8) == 0;
        what.mark = random_below(random, what.prompt);
        if (has_shares)
            what.claim =
                (scheduler_claim){(uint64_t)random_below(random, 4), random_below(random, 3)};
        arrive(self, index, what);
    } else if (random_below(random, 3) == 0) {
        leave(self, who);
    } else if (who->job.state == JOB_PAUSED) {
        if (random_below(random, 2))
            kv_sequence_rewind(&who->job.sequence, random_below(random, who->job.sequence.count));
        scheduler_resume(&self->schedule, &who->job);
    } else if (who->job.state == JOB_RUNNING) {
        scheduler_pause(&self->schedule, &who->job);
    }
}

TEST(any_traffic_gets_the_right_rows_and_gives_every_page_back) {
    uint64_t preemptions = 0,
             cached[4] = {0}; /* by whether there are sliding windows, and states */
    for (uint64_t seed = 0; seed < 600; seed++) {
        uint64_t random = seed;
        world *self = world_new(random_limits(&random), (scheduler_pace){1e-3, 100});
        self->random = random;
        self->drafting = seed % 3 == 0;
        self->row_seconds = seed % 2 ? 1e-4 : 1e-2;
        for (int32_t turn = 0; turn < 300; turn++)
            if (random_below(&self->random, 2))
                meddle(self, seed % 5 < 2);
            else
                run_step(self);
        run_to_the_end(self);
        for (client *who = self->clients; who < self->clients + MAX_CLIENTS; who++) {
            assert_true(!who->is_active || who->job.state == JOB_PAUSED);
            cached[2 * !!self->cache.limits.sliding_window + !!self->cache.limits.state_slots] +=
                (uint64_t)who->job.cached_tokens;
        }
        preemptions += self->schedule.preemptions;
        world_free(self);
    }
    assert_true(preemptions > 1000);
    for (size_t kind = 0; kind < COUNT_OF(cached); kind++)
        assert_true(cached[kind] > 10000);
}

/* ---- The prefix cache ------------------------------------------------------------------------ */

TEST(prompts_that_arrive_together_compute_their_prefix_once) {
    world *self = world_new(roomy, fast);
    for (int32_t i = 0; i < 40; i++)
        arrive(self, i, (arrival){.prompt = 2010, .answer = 1, .shared = 2000});
    assert_int_equal(run_to_the_end(self), 2000 + 40 * 10);
    assert_int_equal(self->clients[39].job.cached_tokens, 2000);
    world_free(self);
}

TEST(a_follower_takes_over_from_a_leader_that_leaves) {
    world *self = world_new(roomy, fast);
    arrival same = {.prompt = 2000, .answer = 1, .shared = 2000};
    client *leader = arrive(self, 0, same);
    arrive(self, 1, same);
    run_step(self);
    leave(self, leader);
    assert_int_equal(run_to_the_end(self), 2000 - roomy.tokens);
    world_free(self);
}

TEST(the_cache_serves_only_its_own_scope_and_never_a_wanted_row) {
    world *self = world_new(roomy, fast);
    arrival what = {.prompt = 160, .answer = 1, .shared = 160};
    assert_int_equal(rows_for(self, what), 160);
    assert_int_equal(rows_for(self, what), 16);
    what.scope = 1;
    assert_int_equal(rows_for(self, what), 160);
    what.every_row = true;
    assert_int_equal(rows_for(self, what), 160);
    assert_int_equal(pool_cached(self->schedule.pools.pages), 20);
    world_free(self);
}

TEST(the_prefix_unused_for_longest_goes_first_and_from_its_end) {
    step_limits limits = roomy;
    limits.context = 161;
    limits.pages = 26;
    world *self = world_new(limits, fast);
    arrival what[3];
    for (int32_t i = 0; i < 3; i++)
        what[i] = (arrival){.prompt = 161, .answer = 1, .family = i, .shared = 161};
    rows_for(self, what[0]);
    rows_for(self, what[1]);
    assert_int_equal(rows_for(self, what[0]), 1);
    rows_for(self, what[2]);
    assert_int_equal(rows_for(self, what[0]), 1);
    assert_int_equal(rows_for(self, what[1]), 5 * 16 + 1);
    world_free(self);
}

/* ---- Time and fairness ----------------------------------------------------------------------- */

TEST(chunks_follow_the_measured_speed_and_shrink_beside_an_answer) {
    step_limits limits = roomy;
    limits.tokens = 2048;
    world *self = world_new(limits, (scheduler_pace){0.1, 1e9});
    self->row_seconds = 0.003;
    for (int32_t i = 0; i < 2; i++)
        arrive(self, i, (arrival){.prompt = 4000, .answer = 1});
    run_step(self);
    assert_true(self->schedule.prompt_rows <= 2 * SCHEDULER_MIN_CHUNK);
    for (int32_t i = 0; i < 12; i++)
        run_step(self);
    assert_in_range(self->schedule.prompt_rows, 480, SCHEDULER_ALONE_SECONDS / 0.003);

    client *talker = arrive(self, 2, (arrival){.prompt = 10, .answer = 21});
    run_step(self);
    for (int32_t left = 20; left > 0; left--) {
        assert_int_equal(talker->answer_left, left);
        run_step(self);
        assert_in_range(self->schedule.prompt_rows, 48, SCHEDULER_SHARED_SECONDS / 0.003);
    }
    world_free(self);
}

TEST(chunks_shrink_as_attention_grows) {
    world *self = world_new(roomy, (scheduler_pace){SCHEDULER_ALONE_SECONDS / 400, 1000});
    client *reader = arrive(self, 0, (arrival){.prompt = 4000, .answer = 1});
    run_step(self);
    assert_int_equal(self->schedule.prompt_rows, 336);
    while (reader->job.sequence.computed < 3000)
        run_step(self);
    run_step(self);
    assert_int_equal(self->schedule.prompt_rows, 96);
    world_free(self);
}

/* Counts the steps to a client's end, while short requests keep every other place taken. */
static int32_t steps_in_a_crowd(step_limits limits, arrival crowd, arrival large) {
    world *self = world_new(limits, fast);
    int32_t steps = -5;
    for (; steps <= 0 || self->clients[0].is_active; steps++) {
        assert_true(steps < 1000);
        if (steps == 0)
            arrive(self, 0, large);
        for (int32_t i = 1; i < 12; i++)
            if (!self->clients[i].is_active) {
                arrival next = crowd;
                next.answer += i % 3;
                arrive(self, i, next);
            }
        run_step(self);
    }
    world_free(self);
    return steps;
}

TEST(short_prompts_do_not_starve_a_long_one) {
    int32_t steps = steps_in_a_crowd(roomy, (arrival){.prompt = 300, .answer = 1},
                                     (arrival){.prompt = 4000, .answer = 1});
    assert_in_range(steps, 4000 / roomy.tokens, 4 * 4000 / roomy.tokens + 10);
}

TEST(small_requests_do_not_starve_one_that_needs_the_whole_cache) {
    step_limits limits = roomy;
    limits.pages = limits.context / limits.page_size;
    int32_t steps = steps_in_a_crowd(limits, (arrival){.prompt = 20, .answer = 5},
                                     (arrival){.prompt = 4090, .answer = 1});
    assert_in_range(steps, 4090 / roomy.tokens, 50);
}

TEST(a_paused_job_keeps_its_pages_until_they_are_needed) {
    step_limits limits = roomy;
    limits.context = 160;
    limits.pages = 10;
    world *self = world_new(limits, fast);
    client *sleeper = arrive(self, 1, (arrival){.prompt = 70, .answer = 10});
    run_step(self);
    scheduler_pause(&self->schedule, &sleeper->job);
    rows_for(self, (arrival){.prompt = 70, .answer = 5});
    assert_int_equal(sleeper->job.sequence.computed, 70);
    rows_for(self, (arrival){.prompt = 150, .answer = 5});
    assert_int_equal(self->schedule.preemptions, 1);
    scheduler_resume(&self->schedule, &sleeper->job);
    assert_int_equal(run_to_the_end(self), 79);
    world_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_traffic_gets_the_right_rows_and_gives_every_page_back),
        cmocka_unit_test(prompts_that_arrive_together_compute_their_prefix_once),
        cmocka_unit_test(a_follower_takes_over_from_a_leader_that_leaves),
        cmocka_unit_test(the_cache_serves_only_its_own_scope_and_never_a_wanted_row),
        cmocka_unit_test(the_prefix_unused_for_longest_goes_first_and_from_its_end),
        cmocka_unit_test(chunks_follow_the_measured_speed_and_shrink_beside_an_answer),
        cmocka_unit_test(chunks_shrink_as_attention_grows),
        cmocka_unit_test(short_prompts_do_not_starve_a_long_one),
        cmocka_unit_test(small_requests_do_not_starve_one_that_needs_the_whole_cache),
        cmocka_unit_test(a_paused_job_keeps_its_pages_until_they_are_needed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
