/* A draft head made of hashes, which is right only if every row before it was filled, recalled and
 * placed as program/draft_head.h says. The device works as it is told, and shows results late. */
#include "rig.h"

#include <math.h>

enum { ROWS = 256, CLIENTS = 6 };

static struct {
    draft_head_traits traits;
    int32_t depth;
    double fill_cost;

    uint64_t carried[ROWS], states[ROWS];
    int32_t results[ROWS];
    const step *flying[2];
    double busy_until, ends[2]; /* by the rig's clock */
    int32_t in_flight, idle_submits;
} head;

static int32_t sequence_of(const step *batch, int32_t row) {
    int32_t index = 0;
    while (row >= batch->sequences[index].first_row + batch->sequences[index].row_count)
        index++;
    return index;
}

/* A chain's slot for a position holds what the model's will for the next. */
static void run_chain(rig *self, const step *batch, uint64_t *states) {
    uint64_t recalled[ROWS] = {0};
    for (int32_t row = 0; row < batch->token_count; row++)
        recalled[row] = head.carried[batch->recalled[row]];
    for (int32_t row = 0; row < batch->token_count; row++) {
        const step_sequence *rows = &batch->sequences[sequence_of(batch, row)];
        int32_t position = rows->position + row - rows->first_row;
        uint64_t hash = hash_add(recalled[row], (uint64_t)batch->tokens[row]);
        *fake_slot(&self->draft_cache, rows->pages, position) = hash;
        if (batch->part == PART_DRAFT)
            head.carried[row] = hash;
        states[row] = *fake_slot(&self->cache, rows->pages, 0) +
                      fake_attend(&self->draft_cache, rows->pages, position);
    }
}

/* A block's slots hold the model's, and it foresees the text. */
static void run_blocks(rig *self, step *batch, uint64_t *states) {
    for (const step_sequence *rows = batch->sequences;
         rows < batch->sequences + batch->sequence_count; rows++)
        for (int32_t row = rows->first_row, at = rows->position;
             at < rows->position + rows->row_count; row++, at++) {
            uint64_t *slot = fake_slot(&self->draft_cache, rows->pages, at);
            if (batch->part == PART_FILL) {
                *slot = head.carried[batch->recalled[row]];
                continue;
            }
            states[row] = fake_attend(&self->draft_cache, rows->pages, at - 1);
            int32_t token = at == rows->position ? batch->tokens[row] : fake_token(states[row]);
            assert_true(at == rows->position || batch->tokens[row] == head.traits.mask_token);
            *slot = hash_add(*fake_slot(&self->draft_cache, rows->pages, at - 1), (uint64_t)token);
        }
}

static void submit_part(void *argument, step *given) {
    rig *self = argument;
    step batch = *given;
    int32_t tokens[ROWS] = {0};
    uint64_t states[ROWS] = {0};
    for (int32_t row = 0; row < batch.token_count; row++) {
        assert_true(given->tokens[row] >= 0 || head.in_flight == 1);
        tokens[row] = given->tokens[row] >= 0 ? given->tokens[row]
                                              : MAX(head.results[~given->tokens[row]], 0);
    }
    batch.tokens = tokens;
    head.idle_submits += head.in_flight == 0;
    double cost = batch.part == PART_MODEL   ? 1
                  : batch.part == PART_DRAFT ? head.traits.cost_estimate
                                             : head.fill_cost;
    head.busy_until = MAX(head.busy_until, rig_time) +
                      1e-3 * cost * (1 + self->drafting.row_cost * (batch.token_count - 1)) *
                          (1 + self->drafting.jitter * random_below(&self->random, 100) / 100);
    if (batch.part == PART_MODEL)
        fake_run(&self->cache, &batch);
    else if (head.traits.block)
        run_blocks(self, &batch, states);
    else
        run_chain(self, &batch, states);
    for (int32_t row = 0; batch.part == PART_MODEL && row < batch.token_count; row++) {
        const step_sequence *rows = &batch.sequences[sequence_of(&batch, row)];
        int32_t position = rows->position + row - rows->first_row;
        head.carried[row] = *fake_slot(&self->cache, rows->pages, position);
        states[row] = fake_attend(&self->cache, rows->pages, position);
    }
    if (batch.part == PART_FILL)
        return;
    assert_true(head.in_flight < 1 + rig_overlaps);
    head.ends[head.in_flight] = head.busy_until;
    head.flying[head.in_flight++] = given;
    for (int32_t i = 0; i < batch.output_count; i++)
        head.states[i] = states[batch.outputs[i].row];
}

static void sample_part(void *argument, step *batch) {
    const rig *self = argument;
    assert_true(batch->part == PART_FILL || (head.in_flight == 1 && head.flying[0] == batch));
    for (int32_t i = 0; i < batch->output_count; i++) {
        step_output *output = &batch->outputs[i];
        bool is_draft = batch->part == PART_DRAFT;
        bool errs =
            is_draft && (int32_t)(hash_add(head.states[i], 1) % 100) < self->drafting.draft_errors;
        output->logprob = (float)fake_token(head.states[i]);
        head.results[i] = is_draft && self->draft_gives_nan ? -1
                          : output->sampling                ? fake_token(head.states[i] + errs)
                                                            : output->token;
        if (!is_draft && output->sampling)
            assert_true(head.states[i] == fake_expected(output->history, output->history_count));
    }
}

static bool wait_for_part(void *argument, step *batch, ingle_error *error) {
    rig *self = argument;
    rig_time = batch->part == PART_FILL ? head.busy_until : head.ends[0];
    if (batch->part == PART_FILL)
        return true;
    head.ends[0] = head.ends[1];
    assert_ptr_equal(head.flying[0], batch);
    head.flying[0] = head.flying[1];
    head.in_flight--;
    wait_for_leave(self);
    for (int32_t i = 0; i < batch->output_count; i++)
        batch->outputs[i].token = head.results[i];
    return !(batch->part == PART_DRAFT && self->draft_is_broken) ||
           error_set(error, INGLE_ERROR_DEVICE, "unplugged");
}

static void attach(engine_options *options) {
    options->runner = (step_runner){submit_part, wait_for_part, options->runner.self, sample_part,
                                    options->runner.overlaps};
    options->head = head.traits;
    options->fixed_depth = head.depth;
}

static rig *start(step_limits limits, int32_t block, int32_t depth, rig_drafting drafting) {
    memset(&head, 0, sizeof head);
    head.traits = (draft_head_traits){"fake", true, .block = block, .mask_token = 7, 0.12};
    head.depth = depth;
    head.fill_cost = 0.01;
    rig_amend = attach;
    return rig_start(limits, 0, &drafting);
}

static const step_limits wide = {ROWS, 32, ROWS, CONTEXT, 16, .pages = 2 * CONTEXT / 16};

/* The head's last step may still be running when this returns. */
static void answer(rig *self, int32_t count, int32_t tokens) {
    static client clients[32];
    for (int32_t i = 0; i < count; i++) {
        ask(self, &clients[i], 20 + 7 * (i % CLIENTS), i, tokens);
        allow(self, 0);
    }
    allow(self, UNLIMITED);
    for (int32_t i = 0; i < count; i++)
        expect_finish(&clients[i], INGLE_FINISH_LENGTH, tokens);
}

TEST(a_head_that_never_errs_is_always_right) {
    step_limits tight = {24, 4, 16, .context = 160, .page_size = 16, .pages = 20}, hybrid = tight;
    hybrid.sliding_window = 20;
    hybrid.swa_pages = hybrid.state_slots = 20;
    const step_limits all[] = {wide, tight, hybrid};
    for (size_t run = 0; run < 2 * COUNT_OF(all); run++) {
        rig *self = start(all[run / 2], run % 2 ? 6 : 0, 3, (rig_drafting){0});
        answer(self, CLIENTS, 100);
        ingle_stats stats = stats_of(self);
        assert_true(stats.drafted_tokens > 200 && (stats.preemptions > 0) == (run > 1));
        assert_int_equal(stats.accepted_tokens, stats.drafted_tokens);
        rig_free(self);
    }
}

TEST(wrong_drafts_and_nans_change_no_answer) {
    for (int32_t run = 0; run < 4; run++) {
        rig *self = start(wide, run % 2 ? 6 : 0, 4, (rig_drafting){.draft_errors = 30});
        self->draft_gives_nan = run > 1;
        answer(self, CLIENTS, 200);
        ingle_stats stats = stats_of(self);
        double share = (double)stats.accepted_tokens / (double)stats.drafted_tokens;
        assert_float_equal(share, run > 1 ? 0 : (0.7 + 0.49 + 0.343 + 0.24) / 4, 0.05);
        rig_free(self);
    }
}

TEST(the_device_never_waits_for_a_chain) {
    rig *self = start(wide, 0, 4, (rig_drafting){.draft_errors = 30});
    answer(self, 1, 200);
    rig_free(self);
    assert_int_equal(head.idle_submits, 1);
}

TEST(a_head_that_fails_stops_the_engine) {
    static client one;
    rig *self = start(wide, 0, 3, (rig_drafting){0});
    self->draft_is_broken = true;
    ask(self, &one, 20, 0, 50);
    allow(self, UNLIMITED);
    read_events(&one);
    assert_int_equal(one.last.finish, INGLE_FINISH_ERROR);
    ingle_request_free(one.request);
    rig_free(self);
}

/* ---- Depths ---------------------------------------------------------------------------------- */

typedef struct situation {
    int32_t sequences;
    double chance, row, draft;
} situation;

static double cycle_cost(situation at, int32_t depth) {
    return 1 + at.row * (at.sequences * (1 + depth) - 1) + at.draft * depth;
}

static double rate_of(situation at, int32_t depth) {
    return (1 - pow(at.chance, depth + 1)) / (1 - at.chance) / cycle_cost(at, depth);
}

/* The share of the best depth's rate that so many cycles get. One in forty stalls. */
static double simulate(depths *self, situation at, int32_t cycles, uint64_t *random) {
    double tokens = 0, cost = 0, best = 0;
    for (int32_t cycle = 0; cycle < cycles; cycle++) {
        int32_t depth = depths_choose(self, at.sequences, DEPTHS_MOST);
        for (int32_t i = 0; i < at.sequences; i++) {
            int32_t right = 0;
            while (right < depth && random_below(random, 1000) < 1000 * at.chance)
                right++;
            depths_score(self, depth, right);
        }
        double noise = random_below(random, 40) ? 1 + random_below(random, 50) / 1e3 : 5;
        depths_time(self, at.sequences, depth, cycle_cost(at, depth) * noise);
        tokens += rate_of(at, depth) * cycle_cost(at, depth);
        cost += cycle_cost(at, depth);
    }
    for (int32_t depth = 0; depth <= DEPTHS_MOST; depth++)
        best = MAX(best, rate_of(at, depth));
    return tokens / cost / best;
}

TEST(the_depth_settles_near_the_best) {
    const situation all[] = {{1, 0.8, 0.02, 0.12}, {1, 0.8, 0.3, 0.2},    {1, 0.95, 0.01, 0.05},
                             {1, 0, 0.02, 0.12},   {1, 0.5, 0.9, 0.2},    {1, 0.4, 0.02, 0.12},
                             {8, 0.8, 0.02, 0.12}, {128, 0.8, 0.5, 0.12}, {128, 0, 0.01, 0.12},
                             {1, 0.12, 0.05, 0.15}};
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        double first = 0, settled = 0;
        for (uint64_t seed = 0; seed < 10; seed++) {
            depths self = {0.15, 0.15};
            first += simulate(&self, all[i], 100, &(uint64_t){seed}) / 10;
            settled += simulate(&self, all[i], 1500, &(uint64_t){seed + 99}) / 10;
        }
        print_message("%zu: %.3f at first, and then %.3f\n", i, first, settled);
        assert_true(first > 0.85 && settled > 0.97);
    }
}

TEST(drafting_returns_with_easier_text) {
    double share = 0;
    for (uint64_t seed = 0, random; (random = seed) < 10; seed++) {
        depths self = {0.15, 0.15};
        simulate(&self, (situation){1, 0, 0.02, 0.12}, 1000, &random);
        simulate(&self, (situation){1, 0.8, 0.02, 0.12}, 300, &random);
        share += simulate(&self, (situation){1, 0.8, 0.02, 0.12}, 300, &random) / 10;
    }
    print_message("%.3f\n", share);
    assert_true(share > 0.93);
}

TEST(a_long_pause_does_not_fix_the_depth) {
    const situation at = {1, 0.5, 0.9, 0.2};
    depths self = {0.15, 0.15};
    depths_time(&self, 1, 0, 1e4);
    simulate(&self, at, 300, &(uint64_t){0});
    assert_true(simulate(&self, at, 300, &(uint64_t){1}) > 0.97);
}

TEST(the_engine_drafts_only_where_that_pays) {
    const struct {
        int32_t errors;
        double row_cost, least, most; /* of the time, as shares of that with no head */
    } cases[] = {{20, 0.02, 0.42, 0.53}, {100, 0.02, 1, 1.03}, {20, 1.5, 1, 1.04}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        rig *self =
            start(wide, 0, 0, (rig_drafting){cases[i].row_cost, .draft_errors = cases[i].errors});
        answer(self, 1, 2000);
        rig_free(self);
        double share = (rig_time * 1e3 - 19 * cases[i].row_cost) / 2000;
        print_message("%zu: %.3f\n", i, share);
        assert_true(share > cases[i].least && share < cases[i].most);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        BOTH_WAYS(a_head_that_never_errs_is_always_right),
        BOTH_WAYS(wrong_drafts_and_nans_change_no_answer),
        WITH_OVERLAP(the_device_never_waits_for_a_chain),
        BOTH_WAYS(a_head_that_fails_stops_the_engine),
        cmocka_unit_test(the_depth_settles_near_the_best),
        cmocka_unit_test(drafting_returns_with_easier_text),
        cmocka_unit_test(a_long_pause_does_not_fix_the_depth),
        BOTH_WAYS(the_engine_drafts_only_where_that_pays),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
