/* A shape's speed says something only if its tokens spread over the experts, as real ones do. */
#include "backend/reference/reference.h"
#include "backend/routing.h"
#include "base/hash.h"
#include "base/memory.h"
#include "models/families.h"
#include "unit.h"

enum { TOKENS = 64, EXPERTS = 16 };

/* As deep as the real ones, since the tokens grow more alike with each layer. */
static const char settings[] =
    "{\"vocab_size\": 4096, \"hidden_size\": 128, \"intermediate_size\": 32, \"head_dim\": 32,"
    "\"num_hidden_layers\": 48, \"num_attention_heads\": 2, \"num_key_value_heads\": 1,"
    "\"num_local_experts\": 16, \"num_experts_per_tok\": 2, \"moe_intermediate_size\": 32,"
    "\"norm_topk_prob\": true, \"q_lora_rank\": 32, \"kv_lora_rank\": 32, \"v_head_dim\": 32,"
    "\"qk_nope_head_dim\": 32}";

/* The share of the tokens that take the busiest expert. If they chose evenly it would be about
 * 0.22, and if all alike, 1. */
static double busiest_share(const reference_job *work) {
    int32_t counts[EXPERTS + 1] = {0}, most = 0;
    const op_router *router = &work->action->experts.router;
    for (int32_t row = 0; row < TOKENS; row++) {
        expert_pick picks[ROUTER_MAX_CHOSEN + 1];
        routing_choose(router, reference_row(work, work->action->extra, row), picks);
        for (int32_t i = 0; i < router->chosen; i++)
            counts[picks[i].expert]++;
    }
    for (int32_t i = 0; i < EXPERTS; i++)
        most = MAX(most, counts[i]);
    return (double)most / TOKENS;
}

static void check_spread(const program *code) {
    static step_output outputs[TOKENS];
    int32_t tokens[TOKENS], pages[] = {0, 1, 2, 3}, layers = 0;
    uint64_t random = 1;
    for (int32_t i = 0; i < TOKENS; i++) {
        tokens[i] = random_below(&random, 4096);
        outputs[i].row = i;
    }
    step batch = {TOKENS, tokens, 1, &(step_sequence){0, TOKENS, 0, pages}, TOKENS, 0, outputs};
    step_limits limits = {TOKENS, 1, 1, TOKENS, 16, COUNT_OF(pages)};
    backend *device = backend_open("reference", &(backend_options){.threads = 1}, NULL);
    assert_true(device && device->type->compile(device, code, &limits, NULL));
    double sum = 0;
    for (const op *action = code->ops; action < code->ops + code->op_count; action++) {
        if (action->kind == OP_EXPERTS) {
            sum += busiest_share(&(reference_job){(reference *)device, action, &batch});
            layers++;
        }
        reference_run_op((reference *)device, action, &batch);
    }
    print_message("the busiest expert takes %.2f of the tokens\n", sum / layers);
    assert_true(layers > 40 && sum / layers < 0.3);
    backend_close(device);
}

TEST(tokens_spread_over_the_experts) {
    void (*const families[])(builder *) = {qwen3_moe_build, glm4_moe_lite_build, gpt_oss_build};
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        json_object *json;
        assert_true(json_parse(settings, strlen(settings), JSON_STRICT, &json, NULL));
        checkpoint *source = checkpoint_new(json);
        program code = {0};
        checkpoint_open_weights(source, NULL, NULL);
        families[i](&(builder){source, source->text, &code, .layer = -1});
        assert_true(checkpoint_ok(source) && program_check(&code, NULL));
        check_spread(&code);
        program_free(&code);
        checkpoint_free(source);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(tokens_spread_over_the_experts)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
