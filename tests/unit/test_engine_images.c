/* Prompts with images, over a fake model and a fake encoder. */
#include "seer.h"

enum { PLENTY = 1 << 20, IMAGE_BYTES = 10 * 5 * sizeof(float) };

static viewer first, second, queued[12];
static client talker;

/* Twenty tokens, an image of fifty rows, and thirty more. */
static void show(rig *self, viewer *who, uint8_t colour, ingle_request_options options) {
    viewer_add_text(viewer_clear(who), 20, 0);
    viewer_add_image(who, 10, 5, colour);
    viewer_add_text(who, 30, 1);
    options.max_tokens = options.max_tokens ? options.max_tokens : 3;
    assert_true(viewer_submit(self, who, options, NULL));
}

static int32_t cached_of(rig *self, uint8_t colour, uint64_t scope) {
    show(self, &first, colour, (ingle_request_options){.cache_scope = scope});
    return viewer_finish(&first);
}

static void wait_for(const _Atomic int32_t *count, int32_t least) {
    while (*count < least)
        nap(1);
}

TEST(pages_are_shared_only_by_the_same_image) {
    rig *self = rig_new(seer_start(SEER_GRID, 0, roomy), UNLIMITED);
    assert_int_equal(cached_of(self, 1, 0), 0);
    assert_int_equal(cached_of(self, 2, 0), 16);
    assert_int_equal(cached_of(self, 1, 0), 96);
    assert_int_equal(seer.begun, 2); /* though only the last image's features are kept */

    viewer_clear(&second);
    for (int32_t i = 0; i < 100; i++)
        viewer_add_token(&second, first.tokens[i]);
    assert_true(viewer_submit(self, &second, (ingle_request_options){.max_tokens = 3}, NULL));
    assert_int_equal(viewer_finish(&second), 16);
    assert_int_equal(stats_of(self).encoded_images, 2);
    rig_free(self);
}

TEST(an_image_is_encoded_once_in_each_scope) {
    rig *self = rig_new(seer_start(SEER_PLAIN, PLENTY, roomy), UNLIMITED);
    for (size_t i = 0; i < COUNT_OF(queued); i++)
        show(self, &queued[i], 1, (ingle_request_options){.prompt_logprobs = i % 2});
    for (size_t i = 0; i < COUNT_OF(queued); i++)
        assert_int_equal(viewer_finish(&queued[i]) == 0, i == 0 || i % 2);
    assert_int_equal(seer.begun, 1);
    assert_int_equal(cached_of(self, 1, 5), 0);
    assert_int_equal(seer.begun, 2);
    rig_free(self);
}

TEST(an_encoding_holds_nobody_up_and_is_abandoned_with_its_last_request) {
    step_limits limits = roomy;
    limits.sequences = 1;
    rig *self = rig_new(seer_start(SEER_GRID, PLENTY, limits), UNLIMITED);
    seer.is_held = true;
    show(self, &first, 1, (ingle_request_options){0});
    show(self, &second, 1, (ingle_request_options){0});
    wait_for(&seer.begun, 1);
    ask(self, &talker, 10, 0, 2);
    expect_finish(&talker, INGLE_FINISH_LENGTH, 2);
    assert_int_equal(stats_of(self).waiting, 2);
    ingle_request_free(first.request);
    ask(self, &talker, 10, 0, 1);
    expect_finish(&talker, INGLE_FINISH_LENGTH, 1);
    assert_int_equal(seer.abandoned, 0);
    ingle_request_cancel(second.request);
    wait_for(&seer.abandoned, 1);
    ingle_request_free(second.request);
    seer.is_held = false;
    assert_int_equal(cached_of(self, 1, 0), 0);
    assert_int_equal(stats_of(self).encoded_images, 1);
    rig_free(self);
}

TEST(an_encoders_failure_fails_its_requests_alone) {
    rig *self = rig_new(seer_start(SEER_GRID, PLENTY, roomy), UNLIMITED);
    show(self, &second, BAD_COLOUR, (ingle_request_options){0});
    assert_int_equal(cached_of(self, 1, 0), 0);
    assert_false(viewer_read(&second));
    assert_contains(second.last.error->message, "dazzled");
    ingle_request_free(second.request);
    assert_true(stats_of(self).healthy);
    rig_free(self);
}

static int32_t count_of(rig *self, job_state state) {
    pthread_mutex_lock(&self->core->lock);
    int32_t count = self->core->schedule.counts[state];
    pthread_mutex_unlock(&self->core->lock);
    return count;
}

TEST(an_encoders_failure_reaches_a_request_that_has_paused) {
    rig *self = rig_new(seer_start(SEER_GRID, PLENTY, roomy), UNLIMITED);
    seer.is_held = true;
    show(self, &second, BAD_COLOUR, (ingle_request_options){0});
    wait_for(&seer.begun, 1);
    engine_task *task = request_task(second.request);
    engine_lock(task);
    engine_pause(task); /* as when the step that ends the image before fills its queue of events */
    engine_unlock(task);
    seer.is_held = false;
    assert_int_equal(cached_of(self, 1, 0), 0);
    assert_int_equal(count_of(self, JOB_PAUSED), 0);
    assert_false(viewer_read(&second));
    assert_contains(second.last.error->message, "dazzled");
    ingle_request_free(second.request);
    rig_free(self);
}

static void take_turns(size_t room) {
    rig *self = rig_new(seer_start(SEER_GRID, room, roomy), UNLIMITED);
    seer.is_held = true;
    for (uint8_t i = 0; i < 8; i++) { /* four of fifty rows, and another share's four of twenty */
        viewer_add_image(viewer_clear(&queued[i]), i < 4 ? 10 : 4, 5, i);
        ingle_request_options options = {.max_tokens = 1, .share = i / 4};
        assert_true(viewer_submit(self, &queued[i], options, NULL));
        wait_for(&seer.begun, 1);
    }
    write_prompt(&talker, 10, 0);
    assert_true(submit(self, &talker, (ingle_request_options){.max_tokens = 2, .share = 1}, NULL));
    expect_finish(&talker, INGLE_FINISH_LENGTH, 2);
    assert_int_equal(count_of(self, JOB_BLOCKED), 8);
    seer.is_held = false;
    for (size_t i = 0; i < 8; i++)
        viewer_finish(&queued[i]);
    static const uint8_t expected[] = {0, 4, 5, 1, 6, 7, 2, 3};
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        assert_int_equal(seer.colours[i], expected[i]);
    rig_free(self);
}

TEST(shares_take_turns_at_the_encoder_by_rows) {
    take_turns(PLENTY);
    take_turns(0);
}

static size_t feature_bytes(rig *self) {
    pthread_mutex_lock(&self->core->lock);
    size_t bytes = self->core->features.bytes;
    pthread_mutex_unlock(&self->core->lock);
    return bytes;
}

TEST(features_stay_within_their_bound) {
    step_limits limits = roomy;
    limits.sequences = 1;
    rig *self = rig_new(seer_start(SEER_GRID, 2 * (size_t)IMAGE_BYTES, limits), UNLIMITED);
    seer.is_held = true;
    for (size_t i = 0; i < COUNT_OF(queued); i++)
        show(self, &queued[i], (uint8_t)i, (ingle_request_options){.max_tokens = 300});
    seer.is_held = false;
    show(self, &first, 100, (ingle_request_options){.share = 1});
    viewer_finish(&first);
    for (size_t i = 0; i < COUNT_OF(queued); i++) {
        assert_true(feature_bytes(self) <= 2 * (size_t)IMAGE_BYTES);
        viewer_finish(&queued[i]);
    }
    rig_free(self);
}

TEST(a_full_context_goes_on_behind_another_prompt_with_images) {
    step_limits limits = roomy;
    limits.context = 110;
    rig *self = rig_new(seer_start(SEER_GRID, PLENTY, limits), UNLIMITED);
    show(self, &first, 1, (ingle_request_options){.max_tokens = 25, .pause_when_full = true});
    while (viewer_read(&first)) {
    }
    assert_true(first.last.kind == INGLE_EVENT_WINDOW_FULL && !first.is_wrong);
    viewer_add_image(viewer_clear(&second), 3, 7, 2);
    viewer_add_text(&second, 5, 0);
    ingle_prompt shorter = {second.tokens, 20, .images = &second.images};
    ingle_error error;
    assert_false(request_continue(first.request, &shorter, &error));
    assert_contains(error.message, "do not match");
    shorter.count = (size_t)second.count;
    assert_true(request_continue(first.request, &shorter, NULL));
    viewer_drop_images(&second);
    for (int32_t i = 100; i < 110; i++)
        viewer_add_token(&second, first.tokens[i]);
    second.request = first.request;
    viewer_finish(&second);
    assert_int_equal(second.count, 26 + 25);
    rig_free(self);
}

TEST(running_out_of_memory_anywhere_fails_the_request_alone) {
    rig *self = rig_new(seer_start(SEER_GRID, 0, roomy), UNLIMITED);
    long count = 0;
    for (bool failed = true; failed; count++) {
        ingle_error error = {0};
        viewer_add_image(viewer_clear(&first), 3, 7, (uint8_t)count);
        mem_fail_after(count);
        if (viewer_submit(self, &first, (ingle_request_options){.max_tokens = 1}, &error)) {
            while (viewer_read(&first)) {
            }
            error = first.last.error ? *first.last.error : error;
        }
        ingle_request_free(first.request);
        failed = mem_fail_after(-1);
        assert_int_equal(error.status, failed ? INGLE_ERROR_MEMORY : INGLE_OK);
    }
    assert_true(count > 10 && !first.is_wrong);
    rig_free(self);
}

/* ---- Everything at once ---------------------------------------------------------------------- */

static void send_anything(rig *self, viewer *who, uint64_t *random) {
    viewer_clear(who)->order = 95 * random_below(random, 2);
    for (int32_t left = random_below(random, MOST_PICTURES + 1); left > 0; left--) {
        viewer_add_text(who, 9 * random_below(random, 3), 0);
        viewer_add_image(who, 1 + 3 * random_below(random, 4), 1 + 9 * random_below(random, 2),
                         (uint8_t)random_below(random, 2));
    }
    viewer_add_text(who, !who->count + random_below(random, 20), 1);
    ingle_request_options options = {.max_tokens = 1 + random_below(random, 40),
                                     .prompt_logprobs = random_below(random, 5) == 0,
                                     .share = (uint64_t)random_below(random, 3),
                                     .priority = random_below(random, 2)};
    assert_true(viewer_submit(self, who, options, NULL));
}

TEST(any_traffic_gets_the_right_rows) {
    ingle_stats sum = {0};
    for (uint64_t seed = 0; seed < 36; seed++) {
        uint64_t random = seed;
        step_limits limits = {4 << seed % 4,
                              4,
                              4,
                              .context = 448,
                              .page_size = 16,
                              .pages = 28,
                              .sliding_window = seed / 3 % 2 ? 20 : 0,
                              .state_slots = seed / 6 % 2 ? 8 : 0};
        rig_drafting drafting = {0.02, .draft_cost = seed / 12 == 2 ? 0.01 : 0,
                                 .draft_vocab_size = PLACEHOLDER};
        rig *self = rig_start(seer_start((seer_kind)(seed % SEER_KINDS), 600, limits), UNLIMITED,
                              seed < 12 ? NULL : &drafting);
        for (size_t turn = 0; turn < 4 * COUNT_OF(queued); turn++) {
            viewer *who = &queued[turn % COUNT_OF(queued)];
            if (turn >= COUNT_OF(queued) && random_below(&random, 6) == 0)
                ingle_request_free(who->request);
            else if (turn >= COUNT_OF(queued))
                viewer_finish(who);
            if (turn < 3 * COUNT_OF(queued))
                send_anything(self, who, &random);
        }
        ingle_stats stats = stats_of(self);
        sum.cached_tokens += stats.cached_tokens;
        sum.accepted_tokens += stats.accepted_tokens;
        rig_free(self);
    }
    assert_true(sum.cached_tokens > 0 && sum.accepted_tokens > 0);
}

TEST(a_draft_model_that_lacks_the_placeholder_goes_on_drafting) {
    rig_drafting drafting = {0.01, .draft_cost = 0.01, .draft_vocab_size = PLACEHOLDER};
    rig *self = rig_start(seer_start(SEER_GRID, PLENTY, roomy), UNLIMITED, &drafting);
    show(self, &first, 1, (ingle_request_options){.max_tokens = 50});
    viewer_finish(&first);
    assert_true(stats_of(self).draft_model_drafted > 0);
    rig_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        BOTH_WAYS(pages_are_shared_only_by_the_same_image),
        BOTH_WAYS(an_image_is_encoded_once_in_each_scope),
        BOTH_WAYS(an_encoding_holds_nobody_up_and_is_abandoned_with_its_last_request),
        BOTH_WAYS(an_encoders_failure_fails_its_requests_alone),
        BOTH_WAYS(an_encoders_failure_reaches_a_request_that_has_paused),
        BOTH_WAYS(shares_take_turns_at_the_encoder_by_rows),
        BOTH_WAYS(features_stay_within_their_bound),
        BOTH_WAYS(a_full_context_goes_on_behind_another_prompt_with_images),
        cmocka_unit_test(running_out_of_memory_anywhere_fails_the_request_alone),
        BOTH_WAYS(any_traffic_gets_the_right_rows),
        BOTH_WAYS(a_draft_model_that_lacks_the_placeholder_goes_on_drafting),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
