/* The op list: what families emit, what the check refuses, and where buffers are placed. */
#include "base/buffer.h"
#include "base/hash.h"
#include "base/memory.h"
#include "models/model.h"
#include "unit.h"

static model_network *open_shape(void) {
    model_network *network = model_open("shape:qwen3-0.6b", NULL, NULL);
    assert_non_null(network);
    return network;
}

TEST(a_family_emits_the_patterns_that_back_ends_fuse) {
    model_network *network = open_shape();
    const program *code = &network->code;
    buffer got = {0}, expected = {0};
    for (size_t i = 0; i < code->op_count; i++)
        buffer_add_format(&got, "%s ", op_name(code->ops[i].kind));
    buffer_add_string(&expected, "EMBED ");
    for (int32_t left = network->info.layers; left > 0; left--)
        buffer_add_format(&expected,
                          "NORM MATMUL NORM NORM ROPE KV_WRITE ATTEND %sMATMUL NORM MATMUL MATMUL ",
                          left == 1 ? "GATHER GATHER " : "");
    buffer_add_string(&expected, "NORM EXPORT MATMUL SAMPLE ");
    assert_string_equal(got.data, expected.data);
    assert_ptr_equal(code->ops[0].embed.table,
                     code->ops[code->op_count - 2].matmul.parts[0].matrix);
    buffer_free(&got);
    buffer_free(&expected);
    model_close(network);
}

TEST(the_check_names_any_op_whose_views_are_wrong) {
    model_network *network = open_shape();
    program *code = &network->code;
    for (op *action = code->ops; action < code->ops + code->op_count; action++)
        for (int fault = 0; fault < 3; fault++) {
            op saved = *action;
            view *part = action->input.width ? &action->input : &action->output;
            if (fault == 0)
                part->buffer = (int32_t)code->buffer_count;
            else if (fault == 1)
                part->column = code->buffers[part->buffer].width - part->width + 1;
            else
                action->output.width = action->output.width ? action->output.width - 1 : 1;
            ingle_error error;
            assert_false(program_check(code, &error));
            assert_contains(error.message, op_name(action->kind));
            *action = saved;
        }
    assert_true(program_check(code, NULL));
    model_close(network);
}

TEST(layers_share_their_scratch_memory) {
    model_network *network = open_shape();
    buffer_place *places = mem_array(network->code.buffer_count, sizeof *places);
    size_t floats;
    assert_true(program_plan(&network->code, (int32_t[]){512, 512, 1}, places, &floats, NULL));
    assert_true(floats < (size_t)512 * 10 * (size_t)network->info.hidden_size);
    free(places);
    model_close(network);
}

TEST(buffers_that_are_alive_together_never_overlap) {
    enum { BUFFERS = 24 };
    const int32_t rows[] = {7, 5, 2};
    for (uint64_t seed = 0; seed < 300; seed++) {
        uint64_t random = seed;
        program code = {0};
        view views[BUFFERS];
        size_t last_use[BUFFERS], ends[BUFFERS], floats;
        for (int32_t i = 0; i < BUFFERS; i++) { /* op i writes buffer i */
            row_kind kind = (row_kind)random_below(&random, 3);
            views[i] = program_add_buffer(&code, kind, 1 + random_below(&random, 200));
            int32_t input = random_below(&random, i + 1);
            program_add(&code, (op){OP_GATHER, views[input], views[i]});
            last_use[i] = last_use[input] = (size_t)i;
        }
        buffer_place places[BUFFERS];
        assert_true(program_plan(&code, rows, places, &floats, NULL));
        for (size_t i = 0; i < BUFFERS; i++) {
            ends[i] = places[i].offset + places[i].stride * (size_t)rows[code.buffers[i].rows];
            assert_true(places[i].offset % 16 == 0 && places[i].stride % 32 == 16);
            assert_true(places[i].stride >= (size_t)views[i].width && ends[i] <= floats);
            for (size_t j = 0; j < i; j++)
                assert_true(last_use[j] < i || ends[j] <= places[i].offset ||
                            ends[i] <= places[j].offset);
        }
        program_free(&code);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_family_emits_the_patterns_that_back_ends_fuse),
        cmocka_unit_test(the_check_names_any_op_whose_views_are_wrong),
        cmocka_unit_test(layers_share_their_scratch_memory),
        cmocka_unit_test(buffers_that_are_alive_together_never_overlap),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
