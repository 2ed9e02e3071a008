/* Which experts a GPU's slots hold. */
#include "unit.h"

#include "backend/offload/cache.h"
#include "backend/simulated_routing.h"
#include "base/memory.h"

enum { LAYERS = 12, EXPERTS = 128, CHOSEN = 8, ENTRIES = LAYERS * (EXPERTS + 1) };

/* A cache whose moves land at once, and the table that its changes give. */
typedef struct rig {
    cache_layer layers[LAYERS];
    expert_cache cache;
    int32_t table[ENTRIES];
} rig;

static void apply_changes(rig *self) {
    slot_change changes[ENTRIES];
    bool is_named[ENTRIES] = {0};
    for (int32_t i = expert_cache_take_changes(&self->cache, changes); i-- > 0;) {
        assert_false(is_named[changes[i].entry]);
        is_named[changes[i].entry] = true;
        self->table[changes[i].entry] = changes[i].slot;
    }
}

static int32_t slot_of(const rig *self, int32_t layer, int32_t expert) {
    return self->table[self->layers[layer].first + expert];
}

/* Layer i is in pool i % pools. */
static void set_up(rig *self, int32_t layers, bool has_shared, int32_t pools, int32_t slots) {
    expert_move moves[ENTRIES];
    for (int32_t i = 0; i < layers; i++)
        self->layers[i] = (cache_layer){EXPERTS, has_shared, i % pools, i * (EXPERTS + has_shared)};
    memset(self->table, -1, sizeof self->table);
    assert_true(expert_cache_init(&self->cache, self->layers, layers));
    for (int32_t pool = 0; pool < pools; pool++) {
        expert_cache_fill(&self->cache, pool, slots, moves);
        for (int32_t i = 0; i < slots; i++)
            expert_cache_land(&self->cache, moves[i]);
    }
    apply_changes(self);
}

static void visit(rig *self, int32_t layer, const int32_t *picks, int32_t count) {
    int32_t tally[EXPERTS] = {0};
    for (int32_t i = 0; i < count; i++)
        tally[picks[i]]++;
    expert_cache_visit(&self->cache, layer, tally);
}

/* Returns how many of the picks were held. */
static int32_t run_op(rig *self, int32_t layer, const int32_t *picks, int32_t count) {
    int32_t hits = 0;
    visit(self, layer, picks, count);
    for (int32_t i = 0; i < count; i++) {
        expert_move move;
        if (slot_of(self, layer, picks[i]) >= 0)
            hits++;
        else if (expert_cache_admit(&self->cache, layer, picks[i], &move))
            expert_cache_land(&self->cache, move);
    }
    apply_changes(self);
    return hits;
}

TEST(the_expert_that_was_used_longest_ago_makes_way) {
    rig self;
    set_up(&self, 1, false, 1, 3);
    for (const int32_t *pick = (const int32_t[]){1, 0, 2, 1, -1}; *pick >= 0; pick++)
        assert_int_equal(run_op(&self, 0, pick, 1), 1);
    assert_int_equal(run_op(&self, 0, &(int32_t){9}, 1), 0);
    assert_int_equal(slot_of(&self, 0, 0), -1);
    assert_int_equal(slot_of(&self, 0, 9), 0);
    run_op(&self, 0, &(int32_t){7}, 1);
    assert_int_equal(slot_of(&self, 0, 7), 2);
    expert_cache_free(&self.cache);
}

TEST(what_is_loading_or_running_keeps_its_slot) {
    rig self;
    expert_move move, other;
    set_up(&self, 1, false, 1, 2);
    visit(&self, 0, &(int32_t){0}, 1);
    assert_true(expert_cache_admit(&self.cache, 0, 5, &move));
    assert_false(expert_cache_admit(&self.cache, 0, 6, &other));
    apply_changes(&self);
    assert_int_equal(slot_of(&self, 0, 1), -1);
    assert_int_equal(slot_of(&self, 0, 5), -1);
    visit(&self, 0, NULL, 0);
    assert_true(expert_cache_admit(&self.cache, 0, 6, &other));
    visit(&self, 0, NULL, 0);
    assert_false(expert_cache_admit(&self.cache, 0, 7, &other));
    expert_cache_land(&self.cache, move);
    apply_changes(&self);
    assert_int_equal(slot_of(&self, 0, 5), 1);
    expert_cache_free(&self.cache);
}

static double hit_rate(rig *self, int32_t layers, bool is_sticky) {
    enum { WARM_UP = 100, TOKENS = 300 };
    int32_t hits = 0;
    for (uint32_t time = 0; time < WARM_UP + TOKENS; time++)
        for (int32_t layer = 0; layer < layers; layer++) {
            int32_t picks[CHOSEN];
            for (int32_t i = 0; i < CHOSEN; i++)
                picks[i] = simulated_pick((simulated_token){layer, 0, time}, is_sticky, EXPERTS,
                                          CHOSEN, i);
            hits += run_op(self, layer, picks, CHOSEN) * (time >= WARM_UP);
        }
    return (double)hits / (TOKENS * layers * CHOSEN);
}

/* Even routing hits the share that is held, less the 2% that a layer has lost to the others since
 * it last ran. Sticky routing misses only in its last fifth. */
TEST(hit_rates_follow_from_the_routing) {
    for (int is_sticky = 0; is_sticky < 2; is_sticky++) {
        rig self;
        set_up(&self, LAYERS, false, 1, LAYERS * EXPERTS * 4 / 10);
        assert_float_equal(hit_rate(&self, LAYERS, is_sticky), is_sticky ? 0.8 + 0.2 * 0.4 : 0.38,
                           0.01);
        assert_int_equal(expert_cache_pays(&self.cache), is_sticky);
        expert_cache_free(&self.cache);
    }
}

/* Plain recency would hit nothing, as the layers come round in order. */
TEST(a_cache_smaller_than_one_token_s_experts_still_hits) {
    rig self;
    set_up(&self, LAYERS, false, 1, LAYERS * CHOSEN / 2);
    assert_true(hit_rate(&self, LAYERS, true) > 0.25);
    expert_cache_free(&self.cache);
}

TEST(shared_experts_stay_and_no_slot_has_two_experts) {
    enum { POOLS = 2, SLOTS = LAYERS / POOLS + 5 };
    rig self;
    set_up(&self, LAYERS, true, POOLS, SLOTS);
    hit_rate(&self, LAYERS, false);
    int32_t holders[POOLS][SLOTS] = {0};
    for (int32_t layer = 0; layer < LAYERS; layer++) {
        assert_int_equal(slot_of(&self, layer, EXPERTS), layer / POOLS);
        for (int32_t expert = 0; expert <= EXPERTS; expert++)
            if (slot_of(&self, layer, expert) >= 0)
                holders[layer % POOLS][slot_of(&self, layer, expert)]++;
    }
    for (int32_t i = 0; i < POOLS * SLOTS; i++)
        assert_int_equal(holders[i / SLOTS][i % SLOTS], 1);
    expert_cache_free(&self.cache);
}

TEST(streaming_spares_the_recent_experts) {
    enum { HELD = 96 }; /* of each layer */
    rig self;
    set_up(&self, LAYERS, false, 1, LAYERS * HELD);
    for (int32_t running = 0; running < LAYERS; running++) {
        for (int32_t layer = running; layer < MIN(running + 2, LAYERS); layer++)
            for (int32_t expert = 0; expert < EXPERTS; expert++) {
                expert_move move;
                if (expert_cache_entry(&self.cache, layer, expert)->state != EXPERT_ABSENT)
                    continue;
                assert_true(expert_cache_stream(&self.cache, layer, expert, running, &move));
                expert_cache_land(&self.cache, move);
            }
        apply_changes(&self);
        for (int32_t expert = 0; expert < EXPERTS; expert++)
            assert_true(slot_of(&self, running, expert) >= 0);
    }
    for (int32_t layer = 0; layer < LAYERS; layer++)
        for (int32_t expert = HELD / 4; expert < HELD; expert++)
            assert_true(slot_of(&self, layer, expert) >= 0);
    expert_cache_free(&self.cache);
}

TEST(simulated_picks_are_distinct_and_reach_every_expert) {
    enum { COUNT = 19, PICKS = 4 };
    int32_t last_time[COUNT] = {0};
    for (int32_t time = 1; time <= 500; time++)
        for (int32_t i = 0; i < PICKS; i++) {
            int32_t expert =
                simulated_pick((simulated_token){1, 2, (uint32_t)time}, true, COUNT, PICKS, i);
            assert_in_range(expert, 0, COUNT - 1);
            assert_int_not_equal(last_time[expert], time);
            last_time[expert] = time;
        }
    for (int32_t i = 0; i < COUNT; i++)
        assert_int_not_equal(last_time[i], 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_expert_that_was_used_longest_ago_makes_way),
        cmocka_unit_test(what_is_loading_or_running_keeps_its_slot),
        cmocka_unit_test(hit_rates_follow_from_the_routing),
        cmocka_unit_test(a_cache_smaller_than_one_token_s_experts_still_hits),
        cmocka_unit_test(shared_experts_stay_and_no_slot_has_two_experts),
        cmocka_unit_test(streaming_spares_the_recent_experts),
        cmocka_unit_test(simulated_picks_are_distinct_and_reach_every_expert),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
