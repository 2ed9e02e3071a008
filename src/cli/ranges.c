#include "cli/ranges.h"

#include "base/memory.h"
#include "cli/console.h"
#include "cli/input.h"
#include "cli/progress.h"

#include <math.h>

static const double F16_MAX = 65504, HEADROOM = 2; /* for texts that go higher than the sample */

typedef struct summary {
    const ingle_layer_range *ranges;
    size_t layers; /* and one more range, for the embedding and the head */
    ingle_layer_range whole;
    bool is_safe;
    double scale; /* the power of two that would make it safe; 0 if none would */
} summary;

static double scale_for(ingle_layer_range range) {
    double peak = MAX(range.peak_activation * HEADROOM, range.largest_weight);
    return peak <= F16_MAX ? 1 : exp2(floor(log2(F16_MAX / peak)));
}

static summary summarize(const ingle_layer_range *ranges, size_t count) {
    summary all = {ranges, count - 1, ranges[0]};
    for (const ingle_layer_range *at = ranges; at < ranges + count; at++)
        all.whole = (ingle_layer_range){MAX(all.whole.peak_activation, at->peak_activation),
                                        MIN(all.whole.least_weight, at->least_weight),
                                        MAX(all.whole.largest_weight, at->largest_weight)};
    all.scale = scale_for(all.whole);
    all.is_safe = all.scale == 1;
    return all;
}

static void print_table(const summary *all) {
    console_print(CONSOLE_OUT, "%-8s %16s %14s %14s\n", "Layer", "Peak activation", "Least weight",
                  "Largest weight");
    for (size_t i = 0; i <= all->layers; i++) {
        ingle_layer_range range = all->ranges[i];
        if (i < all->layers)
            console_print(CONSOLE_OUT, "%-8zu", i);
        else
            console_print(CONSOLE_OUT, "%-8s", "ends");
        console_print(CONSOLE_OUT, " %16.5g %14.3g %14.3g%s\n", range.peak_activation,
                      range.least_weight, range.largest_weight,
                      scale_for(range) < 1 ? "  unsafe" : "");
    }
    console_print(CONSOLE_OUT, "\n%s in f16, which ends at %g: activations peak at %.5g.\n",
                  all->is_safe ? "Safe" : "Not safe", F16_MAX, all->whole.peak_activation);
    if (!all->is_safe && all->scale > 0)
        console_print(CONSOLE_OUT, "Scaled by 1/%g, they would fit with twofold headroom.\n",
                      1 / all->scale);
}

static bool put_range(json_object *object, ingle_layer_range range) {
    return json_put_number(object, "peak_activation", range.peak_activation) &&
           json_put_number(object, "least_weight", range.least_weight) &&
           json_put_number(object, "largest_weight", range.largest_weight) &&
           json_put(object, "safe", json_object_new_boolean(scale_for(range) == 1));
}

static bool print_json(const char *name, const summary *all, ingle_error *error) {
    json_object *report = json_object_new_object();
    bool ok = json_put_string(report, "model", name) && put_range(report, all->whole) &&
              json_put(report, "scale", json_object_new_double(all->scale)) &&
              json_put(report, "ends", json_object_new_object()) &&
              put_range(json_get(report, "ends"), all->ranges[all->layers]) &&
              json_put(report, "layers", json_object_new_array());
    for (size_t i = 0; ok && i < all->layers; i++) {
        json_object *layer = json_object_new_object();
        ok = json_append(json_get(report, "layers"), layer) &&
             json_put_integer(layer, "layer", (int64_t)i) && put_range(layer, all->ranges[i]);
    }
    ok = ok ? console_print_json(report, error) : error_memory(error);
    json_object_put(report);
    return ok;
}

bool ranges_show(const model_settings *model, const char *path, bool as_json, ingle_error *error) {
    ingle_model_options options = model->options;
    options.progress = progress_show;
    options.on_notice = progress_notice;
    buffer text = {0};
    ingle_corpus corpus = {0};
    size_t count = 0;
    console_status("Running %s", model_name(model));
    ingle_layer_range *ranges =
        !path || input_read_corpus(path, &text, &corpus, error)
            ? ingle_measure_ranges(model->name, &options, corpus, &count, error)
            : NULL;
    buffer_free(&text);
    if (!ranges)
        return false;
    summary all = summarize(ranges, count);
    bool ok = !as_json || print_json(model_name(model), &all, error);
    if (!as_json)
        print_table(&all);
    ingle_free(ranges);
    return ok;
}
