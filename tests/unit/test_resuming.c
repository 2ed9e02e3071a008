/* What sliding-window and recurrent models keep, and where they can resume. */
#include "world.h"

enum { SLIDING_WINDOW = 100 };

static step_limits sliding(void) {
    step_limits limits = roomy;
    limits.sliding_window = SLIDING_WINDOW;
    limits.swa_pages = 400;
    return limits;
}

static step_limits recurrent(void) {
    step_limits limits = roomy;
    limits.state_slots = 40;
    return limits;
}

/* As small as `ingle run` makes them, or smaller. */
static step_limits cramped(bool has_swa) {
    step_limits limits = roomy;
    limits.sequences = 1;
    limits.sliding_window = SLIDING_WINDOW;
    limits.swa_pages = has_swa ? 4 * pools_swa_span(&limits) : 0;
    limits.state_slots = has_swa ? 0 : 6;
    return limits;
}

static int32_t cached_for(world *self, int32_t index, arrival what) {
    const client *who = arrive(self, index, what);
    run_to_the_end(self);
    return who->job.cached_tokens;
}

TEST(a_long_text_touches_no_more_swa_pages_than_a_shorter_one) {
    step_limits limits = sliding();
    limits.tokens = 64;
    world *self = world_new(limits, fast);
    const page_pool *pool = self->schedule.pools.swa_pages;
    int32_t span = pools_swa_span(&limits);
    arrive(self, 0, (arrival){.prompt = 3000, .answer = 1000});
    while (run_step(self))
        assert_true(limits.swa_pages - pool_available(pool) <= span);
    assert_true(pool_cached(pool) <= span + 4 + pools_swa_trail(&limits));
    assert_int_equal(self->rows, 3999);
    world_free(self);
}

TEST(the_least_swa_pool_serves_a_crowd_of_long_prompts) {
    step_limits limits = sliding();
    limits.swa_pages = pools_swa_span(&limits);
    world *self = world_new(limits, fast);
    for (int32_t i = 0; i < 8; i++)
        arrive(self, i, (arrival){.prompt = 1 + 150 * i, .answer = 200});
    run_to_the_end(self);
    for (int32_t i = 0; i < 8; i++)
        assert_int_equal(self->clients[i].text_count, 201 + 150 * i);
    world_free(self);
}

TEST(prompts_that_arrive_together_compute_their_prefix_once) {
    for (int kind = 0; kind < 2; kind++) {
        world *self = world_new(kind ? sliding() : recurrent(), fast);
        for (int32_t i = 0; i < 40; i++)
            arrive(self, i, (arrival){.prompt = 2010, .answer = 1, .shared = 2000});
        assert_int_equal(run_to_the_end(self), 2000 + 40 * 10);
        world_free(self);
    }
}

TEST(a_next_turn_resumes_before_the_generation_prompt_or_after_the_answer) {
    for (int kind = 0; kind < 4; kind++) {
        world *self = world_new(cramped(kind % 2), fast);
        self->drafting = kind / 2;
        cached_for(self, 0, (arrival){.prompt = 710, .answer = 2990, .mark = 680});
        arrival next = {.prompt = 3720, .answer = 1, .shared = 3700, .after = self->clients};
        assert_int_equal(cached_for(self, 1, next), 3696);
        next = (arrival){.prompt = 800, .answer = 1, .shared = 680, .after = self->clients};
        assert_int_equal(cached_for(self, 1, next), 672);
        next.scope = 1;
        assert_int_equal(cached_for(self, 1, next), 0);
        world_free(self);
    }
}

TEST(a_place_where_prompts_part_is_kept_from_the_second_on) {
    arrival what = {.prompt = 4000, .answer = 1, .shared = 1300};
    for (int kind = 0; kind < 2; kind++) {
        world *self = world_new(kind ? sliding() : recurrent(), fast);
        cached_for(self, 0, what);
        assert_int_equal(cached_for(self, 0, what), kind ? 0 : 1024); /* an interval */
        assert_int_equal(cached_for(self, 0, what), 1296);
        world_free(self);
    }
}

TEST(a_sliding_window_can_resume_anywhere_near_the_end) {
    world *self = world_new(sliding(), fast);
    arrival what = {.prompt = 4000, .answer = 1, .shared = 2500};
    cached_for(self, 0, what);
    assert_int_equal(cached_for(self, 0, what), 2496);
    world_free(self);
}

TEST(the_snapshot_unused_for_longest_goes_first) {
    world *self = world_new(cramped(false), fast);
    arrival what[6];
    for (int32_t i = 0; i < 6; i++) {
        what[i] = (arrival){.prompt = 70, .answer = 1, .family = i, .shared = 70, .mark = 69};
        assert_int_equal(cached_for(self, 0, what[i]), 0);
        assert_int_equal(cached_for(self, 0, what[0]), 64);
    }
    assert_int_equal(cached_for(self, 0, what[5]), 64);
    assert_int_equal(cached_for(self, 0, what[1]), 0);
    world_free(self);
}

TEST(going_back_or_being_preempted_loses_only_what_follows_a_snapshot) {
    step_limits limits = recurrent();
    limits.context = 320;
    limits.pages = 20;
    world *self = world_new(limits, fast);
    client *who = arrive(self, 1, (arrival){.prompt = 70, .answer = 200, .mark = 69});
    kv_sequence *sequence = &who->job.sequence;
    while (sequence->computed < 165)
        run_step(self);
    scheduler_pause(&self->schedule, &who->job);
    rows_for(self, (arrival){.prompt = 150, .answer = 1});
    assert_int_equal(self->schedule.preemptions, 1);
    scheduler_resume(&self->schedule, &who->job);
    run_step(self);
    assert_int_equal(who->job.rows, 166 - 160);
    kv_sequence_rewind(sequence, 159);
    assert_int_equal(sequence->computed, 144);
    kv_sequence_rewind(sequence, 100);
    assert_int_equal(sequence->computed, 64);
    run_to_the_end(self);
    world_free(self);
}

TEST(a_draft_model_resumes_where_the_other_does) {
    world *target = world_new(recurrent(), fast), *draft = world_new(recurrent(), fast);
    arrival what = {.prompt = 300, .answer = 1, .shared = 200, .mark = 200};
    const client *text = arrive(target, 0, what);
    scheduler_job *job = &arrive(draft, 0, (arrival){.prompt = 1, .answer = 1, .shared = 1})->job;
    assert_true(kv_sequence_catch_up(&job->sequence, &text->job.sequence));
    job->wanted_from = 299;
    draft->random = 1; /* for a second prompt that ends otherwise */
    run_to_the_end(draft);
    assert_int_equal(cached_for(draft, 0, what), 192);
    world_free(target);
    world_free(draft);
}

TEST(a_rejected_draft_costs_a_recurrent_model_no_row_but_its_own) {
    world *self = world_new(recurrent(), fast);
    self->drafting = true;
    arrive(self, 0, (arrival){.prompt = 10, .answer = 1000});
    int64_t drafted = 0;
    while (run_step(self))
        drafted += self->schedule.draft_rows;
    assert_in_range(self->accepted, 500, drafted - 10);
    assert_int_equal(self->rows - (drafted - self->accepted), 1009);
    world_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_long_text_touches_no_more_swa_pages_than_a_shorter_one),
        cmocka_unit_test(the_least_swa_pool_serves_a_crowd_of_long_prompts),
        cmocka_unit_test(prompts_that_arrive_together_compute_their_prefix_once),
        cmocka_unit_test(a_next_turn_resumes_before_the_generation_prompt_or_after_the_answer),
        cmocka_unit_test(a_place_where_prompts_part_is_kept_from_the_second_on),
        cmocka_unit_test(a_sliding_window_can_resume_anywhere_near_the_end),
        cmocka_unit_test(the_snapshot_unused_for_longest_goes_first),
        cmocka_unit_test(going_back_or_being_preempted_loses_only_what_follows_a_snapshot),
        cmocka_unit_test(a_draft_model_resumes_where_the_other_does),
        cmocka_unit_test(a_rejected_draft_costs_a_recurrent_model_no_row_but_its_own),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
