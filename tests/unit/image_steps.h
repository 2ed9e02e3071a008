/* Runs programs on steps that hold images, and sets devices against the reference. */
#pragma once

#include "device.h"

enum { SCENE_STEPS = 4, SCENE_SEQUENCES = 2, SCENE_PAGE = 16, FEATURE_WIDTH = 700 };

/* Each sequence's rows in a step are two of text and then an image, over and over. */
typedef struct scene {
    int32_t rows[SCENE_STEPS][SCENE_SEQUENCES];
    int32_t span;   /* rows of an image, where the step has room for all */
    int32_t merged; /* rows for each output; 0 means 1 */
    bool int8_cache;
    bool ends_plain;     /* the last step has no step.rows */
    const float *inputs; /* of the port "in", for the first step */
    bool (*pause)(void *user);
    void *user;
} scene;

static inline int32_t scene_tokens(scene play) {
    int32_t tokens = 0;
    for (int32_t i = 0; i < SCENE_STEPS * SCENE_SEQUENCES; i++)
        tokens += play.rows[i / SCENE_SEQUENCES][i % SCENE_SEQUENCES];
    return tokens;
}

/* The features of every other image lie backwards, so that they are not one run. */
static inline void describe_rows(const step_sequence *run, int32_t span, const float *features,
                                 step_row *rows) {
    for (int32_t i = 0; i < run->row_count; i++) {
        int32_t position = run->position + i, within = i % (span + 2) - 2;
        int32_t first = position - within, turn = position - run->position / 2;
        rows[i] = (step_row){NULL, {turn, turn, turn}, position, position};
        if (within < 0)
            continue;
        int32_t feature = i / (span + 2) % 2 ? span - 1 - within : within;
        rows[i] = (step_row){features + (size_t)feature * FEATURE_WIDTH,
                             {first, first + within / 5, first + within % 5},
                             first,
                             MIN(first + span, run->position + run->row_count) - 1};
    }
}

/* What the last op exports or copies to the port "out", for all steps. */
typedef struct scene_results {
    float *values; /* free */
    size_t rows, width;
} scene_results;

static inline scene_results run_scene(program *code, const char *name, scene play) {
    int32_t total = scene_tokens(play), each = DIV_UP(total, SCENE_PAGE), most = 0;
    int32_t merged = MAX(play.merged, 1), lengths[SCENE_SEQUENCES] = {0};
    for (int32_t at = 0; at < SCENE_STEPS; at++)
        most = MAX(most, play.rows[at][0] + play.rows[at][1]);
    step_limits limits = {most,
                          SCENE_SEQUENCES,
                          1,
                          total,
                          SCENE_PAGE,
                          SCENE_SEQUENCES * each,
                          .outputs = most / merged};
    backend *device = open_device(name, (backend_options){1, play.int8_cache}, code, limits);
    scene_results results = {.width = (size_t)code->ops[code->op_count - 1].input.width};
    results.values = mem_array((size_t)total * results.width, sizeof(float));
    uint64_t seed = 5;
    const float *features = random_floats(code, (size_t)play.span * FEATURE_WIDTH, 2, &seed);
    int32_t *pages = constants(code, (size_t)limits.pages, sizeof *pages);
    int32_t *tokens = constants(code, (size_t)total, sizeof *tokens);
    step_row *rows = constants(code, (size_t)most, sizeof *rows);
    step_output *outputs = mem_array((size_t)most, sizeof *outputs);
    for (int32_t i = 0; i < limits.pages; i++)
        pages[i] = limits.pages - 1 - i;
    for (int32_t i = 0; i < total; i++)
        tokens[i] = i;
    for (int32_t at = 0, done = 0; done < total; at++) {
        float *out = results.values + results.rows * results.width;
        step_sequence runs[SCENE_SEQUENCES];
        step_port ports[] = {{"in", (float *)play.inputs}, {"out", out}};
        step batch = {0,
                      play.inputs ? NULL : tokens + done,
                      0,
                      runs,
                      .outputs = outputs,
                      .ports = ports,
                      COUNT_OF(ports),
                      rows,
                      play.pause,
                      play.user};
        for (int32_t i = 0; i < SCENE_SEQUENCES && play.rows[at][i]; i++) {
            runs[batch.sequence_count++] = (step_sequence){batch.token_count, play.rows[at][i],
                                                           lengths[i], pages + (size_t)i * each};
            describe_rows(&runs[i], play.span, features, rows + batch.token_count);
            batch.token_count += play.rows[at][i];
            lengths[i] += play.rows[at][i];
        }
        batch.output_count = batch.token_count / merged;
        for (int32_t i = 0; i < batch.output_count; i++) /* the last first */
            outputs[i] = (step_output){(batch.output_count - 1 - i) * merged,
                                       play.inputs ? NULL : out + (size_t)i * results.width};
        if ((done += batch.token_count) == total && play.ends_plain)
            batch.rows = NULL;
        run_step(device, &batch);
        results.rows += (size_t)batch.output_count;
    }
    free(outputs);
    backend_close(device);
    return results;
}

/* Each of `parts` equal runs of columns is judged by its own largest value. Frees the program. */
static inline void check_scene(const char *what, device_list *devices, program *code, scene play,
                               size_t parts, float tolerance) {
    scene unpaused = play;
    unpaused.pause = NULL;
    scene_results expected = run_scene(code, "reference", unpaused);
    size_t width = expected.width / parts, count = expected.rows * width;
    float *both = mem_array(2 * count, sizeof *both);
    device_name name;
    for (int32_t i = 0; devices(i, &name); i++) {
        scene_results got = run_scene(code, name.text, play);
        for (size_t part = 0; part < parts; part++) {
            for (size_t at = 0; at < count; at++) {
                size_t from = at / width * expected.width + part * width + at % width;
                both[at] = got.values[from];
                both[count + at] = expected.values[from];
            }
            char label[256];
            snprintf(label, sizeof label, "part %zu of %s on %s", part, what, name.text);
            assert_near(label, both, both + count, count, tolerance);
        }
        free(got.values);
    }
    free(both);
    free(expected.values);
    program_free(code);
}
