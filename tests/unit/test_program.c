/* The op list: what families emit, what the check refuses, and where buffers are placed. */
#include "base/buffer.h"
#include "base/hash.h"
#include "base/memory.h"
#include "models/model.h"
#include "program/slice.h"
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

static void assert_slice(const program *code, size_t first, size_t end, const char *expected,
                         size_t caches) {
    program slice;
    buffer got = {0};
    assert_true(program_slice(code, first, end, &slice, NULL));
    for (size_t i = 0; i < slice.op_count; i++) {
        const op *action = &slice.ops[i];
        buffer_add_format(&got, "%s ", op_name(action->kind));
        if (op_is_port(action))
            buffer_add_format(&got, "%d ", op_port_view(action).width);
    }
    assert_string_equal(buffer_string(&got), expected);
    assert_int_equal(slice.cache_count, caches);
    buffer_free(&got);
    program_free(&slice);
}

TEST(a_slice_has_only_the_ports_and_the_kv_caches_that_it_needs) {
    model_network *network = open_shape();
    const program *code = &network->code;
    assert_slice(code, 0, 3, "EMBED NORM MATMUL OUTPUT 1024 OUTPUT 4096 ", 0);
    assert_slice(code, 3, 4, "INPUT 2048 NORM OUTPUT 2048 ", 0);
    assert_slice(code, 6, 7, "", 0);
    assert_slice(code, 7, 8, "INPUT 4096 KV_WRITE ATTEND OUTPUT 2048 ", 1);
    assert_slice(code, 12, 23,
                 "INPUT 1024 NORM MATMUL NORM NORM ROPE KV_WRITE ATTEND MATMUL NORM MATMUL MATMUL "
                 "OUTPUT 1024 ",
                 1);
    model_close(network);
}

TEST(no_cut_parts_attention_from_keys_that_have_been_overwritten) {
    model_network *network = open_shape();
    op *ops = network->code.ops, rope = ops[5];
    ops[5] = ops[6];
    ops[6] = rope;
    program slice;
    ingle_error error;
    assert_false(program_slice(&network->code, 7, 8, &slice, &error));
    assert_contains(error.message, "op 6 overwrites keys");
    program_free(&slice);
    model_close(network);
}

TEST(inputs_come_first_and_outputs_last) {
    const op_kind orders[][3] = {{OP_INPUT, OP_OUTPUT, OP_OUTPUT},
                                 {OP_INPUT, OP_OUTPUT, OP_INPUT},
                                 {OP_INPUT, OP_INPUT, OP_OUTPUT}};
    for (size_t order = 0; order < COUNT_OF(orders); order++) {
        program code = {0};
        view rows = program_add_buffer(&code, ROWS_TOKENS, 4);
        for (const op_kind *kind = orders[order]; kind < orders[order] + 3; kind++)
            program_add(&code,
                        *kind == OP_INPUT ? (op){OP_INPUT, .output = rows} : (op){OP_OUTPUT, rows});
        assert_int_equal(program_check(&code, NULL), order == 0);
        program_free(&code);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_family_emits_the_patterns_that_back_ends_fuse),
        cmocka_unit_test(the_check_names_any_op_whose_views_are_wrong),
        cmocka_unit_test(layers_share_their_scratch_memory),
        cmocka_unit_test(buffers_that_are_alive_together_never_overlap),
        cmocka_unit_test(a_slice_has_only_the_ports_and_the_kv_caches_that_it_needs),
        cmocka_unit_test(no_cut_parts_attention_from_keys_that_have_been_overwritten),
        cmocka_unit_test(inputs_come_first_and_outputs_last),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
