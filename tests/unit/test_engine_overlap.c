/* Answers whose text decides how they go on are the same with two steps in flight as with one. */
#include "engine/cursor.h"
#include "pieces.h"
#include "rig.h"

enum { REQUESTS = 60, KINDS = 10, SMALL_CONTEXT = 200 };

/* Three special tokens, every byte, and then pairs of letters and JSON's marks. */
static tokenizer *make_vocabulary(void) {
    static const char letters[] = "abcdefghijklmnopqrstuvwx{}:,";
    const int count = sizeof letters - 1;
    buffer json = {0};
    for (int i = 0; i < FAKE_VOCABULARY - FIRST_PIECE; i++)
        buffer_add_format(&json, ", '%c%c': %d", letters[i / count], letters[i % count],
                          FIRST_PIECE + i);
    tokenizer *vocabulary = vocabulary_with(&json);
    buffer_free(&json);
    return vocabulary;
}

static ingle_request_options options_for(int32_t index) {
    static const char *const stops[] = {"qa", "b{", "xx"}, *const bad_words[] = {"ab"};
    static const int32_t stop_tokens[] = {9, 300, 301, 302, 303, 304, 305, 306, 307, 308};
    ingle_request_options options = {.max_tokens = 40 + index, .logprobs = true};
    options.sampling.top_k = index / KINDS % 2 ? 90 : 0; /* the rig's order */
    switch (index % KINDS) {
    case 0:
        options.max_tokens = index / KINDS;
        options.prompt_logprobs = true;
        break;
    case 1:
        options.max_tokens = -1;
        options.stop = stops;
        options.stop_count = COUNT_OF(stops);
        break;
    case 2:
    case 3:
        options.min_tokens = index % KINDS == 3 ? 30 : 0;
        options.stop_tokens = stop_tokens;
        options.stop_token_count = COUNT_OF(stop_tokens);
        break;
    case 4:
        options.no_repeat_ngram_size = 2;
        options.bad_words = bad_words;
        options.bad_word_count = COUNT_OF(bad_words);
        break;
    case 5:
        options.thinking_budget = 5 + index / 2;
        break;
    case 6:
        options.thinking_budget = 3;
        options.regex = "[a-f]{20}x";
        break;
    case 7:
    case 8:
        options.json_schema = "{\"type\": \"array\", \"minItems\": 6, \"maxItems\": 8, "
                              "\"items\": {\"enum\": [\"abcd\", \"abef\", 12, null]}}";
        break;
    default:
        options.max_tokens = -1;
        options.ignore_eos = true;
    }
    return options;
}

typedef struct transcripts {
    buffer events[REQUESTS];
    int32_t finishes[INGLE_FINISH_CALLS + 1], forced_tokens;
    ingle_stats stats;
    int32_t overlapped_steps;
} transcripts;

static void transcribe(ingle_request *request, transcripts *all, buffer *text) {
    ingle_event event;
    while (ingle_request_next(request, -1, &event)) {
        buffer_add_format(text, "%d %d %g %d %d %.*s\n", event.kind, event.token,
                          (double)event.logprob, event.finish, event.stop_index,
                          (int)event.text_size, event.text ? event.text : "");
        all->finishes[event.finish]++;
        all->forced_tokens += event.kind == INGLE_EVENT_TOKEN && event.token == 1;
    }
    ingle_request_free(request);
}

static transcripts answer_all(step_limits limits, bool overlaps, const rig_drafting *drafting) {
    rig_overlaps = overlaps;
    rig *self = rig_start(limits, 0, drafting);
    request_rules rules = {
        make_vocabulary(), {mem_copy(&(int32_t){END}, 1, sizeof(int32_t)), 1}, .can_think = true};
    assert_true(syntax_choose("mistral", NULL, "", &rules.syntax, NULL));
    ingle_request *requests[REQUESTS];
    for (int32_t i = 0; i < REQUESTS; i++) {
        int32_t tokens[SMALL_CONTEXT];
        fake_prompt(tokens, 20 + i, i % 3, 20 + i, NULL);
        ingle_request_options options = options_for(i);
        bool thinks = options.thinking_budget > 0;
        ingle_prompt prompt = {tokens, 20 + (size_t)i, .is_chat = thinks, .in_reasoning = thinks};
        ingle_error error;
        if (!(requests[i] = request_submit(self->core, &rules, &prompt, &options, i % 2, &error)))
            fail_msg("%s", error.message);
        allow(self, 0);
    }
    allow(self, UNLIMITED);
    transcripts all = {0};
    for (int32_t i = 0; i < REQUESTS; i++)
        transcribe(requests[i], &all, &all.events[i]);
    all.stats = stats_of(self);
    all.overlapped_steps = self->overlapped_steps;
    rig_free(self);
    request_rules_free(&rules);
    return all;
}

static void free_transcripts(transcripts *all) {
    for (int32_t i = 0; i < REQUESTS; i++)
        buffer_free(&all->events[i]);
}

TEST(every_kind_of_answer_has_the_same_events) {
    step_limits plain = {64, 8, 12, .context = SMALL_CONTEXT, .page_size = 16, .pages = 24};
    step_limits hybrid = plain;
    hybrid.sliding_window = 20;
    hybrid.swa_pages = hybrid.state_slots = 16;
    transcripts wanted = answer_all(plain, false, NULL);
    assert_true(wanted.finishes[INGLE_FINISH_STOP] >= 2 && wanted.finishes[INGLE_FINISH_END] > 15 &&
                wanted.finishes[INGLE_FINISH_LENGTH] > 15 && wanted.forced_tokens >= 10);
    assert_int_equal(wanted.finishes[INGLE_FINISH_ERROR], 0);
    const rig_drafting *sources[] = {NULL, &(rig_drafting){0.02, .host_cost = 0.3},
                                     &(rig_drafting){0.02, 0.05, 20, .draft_context = 80}};
    for (size_t run = 0; run < 2 * COUNT_OF(sources); run++) {
        const rig_drafting *drafting = sources[run / 2];
        transcripts got = answer_all(run % 2 ? hybrid : plain, true, drafting);
        for (int32_t i = 0; i < REQUESTS; i++)
            assert_string_equal(got.events[i].data, wanted.events[i].data);
        assert_true(got.stats.preemptions > 0 && got.stats.cached_tokens > 0);
        assert_int_equal(got.stats.generated_tokens, wanted.stats.generated_tokens);
        assert_int_equal(got.stats.accepted_tokens > 0, drafting != NULL);
        assert_true(got.overlapped_steps > (drafting ? 0.1 : 0.95) * (double)got.stats.steps);
        free_transcripts(&got);
    }
    free_transcripts(&wanted);
}

TEST(an_answer_of_known_length_wastes_no_step_and_no_place) {
    static client clients[3];
    step_limits limits = roomy;
    limits.sequences = 1;
    rig *self = rig_new(limits, 0);
    for (int32_t i = 0; i < 3; i++)
        ask(self, &clients[i], 10, i, 1 + i);
    allow(self, UNLIMITED);
    for (int32_t i = 0; i < 3; i++)
        expect_finish(&clients[i], INGLE_FINISH_LENGTH, 1 + i);
    assert_int_equal(stats_of(self).steps, 6);
    assert_in_range(self->overlapped_steps, 4, 5); /* the second request may come late */
    rig_free(self);
}

TEST(an_answer_that_is_ending_gives_up_its_pages_before_an_idle_sequence) {
    static client idle, first, second;
    step_limits limits = {256, 1, 8, .context = SMALL_CONTEXT, .page_size = 16, .pages = 24};
    rig *self = rig_new(limits, UNLIMITED);
    cursor *reader = cursor_new(self->core, 0, NULL);
    write_prompt(&idle, 150, 0);
    assert_true(cursor_read(reader, idle.tokens, idle.count, &(float){0}, NULL));
    pthread_mutex_lock(&self->lock);
    self->allowed = self->begun;
    pthread_mutex_unlock(&self->lock);
    ask(self, &first, 150, 1, 4);
    ask(self, &second, 150, 2, 4);
    allow(self, UNLIMITED);
    expect_finish(&first, INGLE_FINISH_LENGTH, 4);
    expect_finish(&second, INGLE_FINISH_LENGTH, 4);
    assert_int_equal(stats_of(self).preemptions, 0);
    cursor_free(reader);
    rig_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_OVERLAP(every_kind_of_answer_has_the_same_events),
        WITH_OVERLAP(an_answer_of_known_length_wastes_no_step_and_no_place),
        BOTH_WAYS(an_answer_that_is_ending_gives_up_its_pages_before_an_idle_sequence),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
