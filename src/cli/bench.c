#include "base/memory.h"
#include "base/system.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/workload.h"

#include <strings.h>

enum { MAX_REPEAT = 100, MAX_TOKENS = 1 << 22 };

/* The tokens a second of one phase. All are 0 if it is skipped. */
typedef struct phase_results {
    workload_timing timings[MAX_REPEAT];
    double median, lowest, highest;
    uint64_t expert_hits, expert_picks; /* 0 without a cache of experts */
    profile ops;
} phase_results;

typedef struct bench {
    model_settings model;
    workload_sizes sizes;
    int32_t repeat;
    bool as_json, speculates;
    phase_results prefill, decode;
} bench;

static const flag bench_flags[] = {
    {"prompt-tokens", "N", flag_integer, offsetof(bench, sizes.prompt_tokens),
     "Tokens to prefill in each sequence; 0 skips it (default: 512)", 0, MAX_TOKENS, 'p'},
    {"decode-tokens", "N", flag_integer, offsetof(bench, sizes.decode_tokens),
     "Tokens to decode in each sequence; 0 skips it (default: 128)", 0, MAX_TOKENS, 'n'},
    {"depth", "N", flag_integer, offsetof(bench, sizes.depth),
     "Tokens in each sequence beforehand, untimed (default: 0)", 0, MAX_TOKENS, 'd'},
    {"batch", "N", flag_integer, offsetof(bench, sizes.batch), "Sequences at once (default: 1)", 1,
     1024, 'b'},
    {"repeat", "N", flag_integer, offsetof(bench, repeat),
     "Repetitions, of which the median is given (default: 3)", 1, MAX_REPEAT, 'r'},
    {"layers", "N", flag_integer, offsetof(bench, model.options.layers),
     "Run only the model's first N layers, to time one that does not fit", 1, 1024},
    {"routing", "KIND", flag_text, offsetof(bench, model.options.routing),
     "How tokens pick experts: as the model does, or simulated as even or as sticky, which "
     "repeats recent picks like a trained model (default: model)"},
    {"speculation", NULL, flag_switch, offsetof(bench, speculates),
     "Decode with speculation, which is off here unless this or --draft-model is given"},
    {"forced-acceptance", "P", flag_number, offsetof(bench, model.options.forced_acceptance),
     "Speculate, and pay for every draft, but accept each with probability P", 0, 1},
    {"profile", NULL, flag_switch, offsetof(bench, model.options.profile),
     "Give the time, GB/s and operations a second of each kind of op"},
    {"json", NULL, flag_switch, offsetof(bench, as_json), "Print JSON, with every repetition"},
    {0},
};

static double rate_of(workload_timing timing) {
    return timing.tokens ? (double)timing.tokens / timing.seconds : 0;
}

static int compare_rates(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static void summarize(phase_results *phase, int32_t count) {
    double rates[MAX_REPEAT] = {0};
    for (int32_t i = 0; i < count; i++) {
        rates[i] = rate_of(phase->timings[i]);
        phase->expert_hits += phase->timings[i].expert_hits;
        phase->expert_picks += phase->timings[i].expert_hits + phase->timings[i].expert_misses;
    }
    qsort(rates, (size_t)count, sizeof *rates, compare_rates);
    phase->median = (rates[(count - 1) / 2] + rates[count / 2]) / 2;
    phase->lowest = rates[0];
    phase->highest = rates[count - 1];
}

static bool measure(bench *self, workload *work, ingle_error *error) {
    for (int32_t i = 0; i < self->repeat; i++) {
        console_status("Measuring %d of %d", i + 1, self->repeat);
        if (self->sizes.prompt_tokens &&
            !workload_prefill(work, &self->prefill.timings[i], &self->prefill.ops, error))
            return false;
        if (self->sizes.decode_tokens &&
            !workload_decode(work, &self->decode.timings[i], &self->decode.ops, error))
            return false;
    }
    summarize(&self->prefill, self->repeat);
    summarize(&self->decode, self->repeat);
    return true;
}

static double hit_rate(const phase_results *phase) {
    return (double)phase->expert_hits / (double)phase->expert_picks;
}

static const char *routing_of(const bench *self) {
    return self->model.options.routing ? self->model.options.routing : "model";
}

static void print_phase(const char *name, int32_t tokens, const phase_results *phase) {
    if (tokens == 0)
        return;
    console_print(CONSOLE_OUT, "%-13s%.1f tokens/s over %d tokens (%.1f to %.1f)", name,
                  phase->median, tokens, phase->lowest, phase->highest);
    if (phase->expert_picks)
        console_print(CONSOLE_OUT, ", expert cache hit rate %.1f%%", 100 * hit_rate(phase));
    console_print(CONSOLE_OUT, "\n");
}

static void print_table(const bench *self, const workload *work) {
    const ingle_model_info *info = workload_model(work);
    console_print(CONSOLE_OUT, "Model        %s", model_name(&self->model));
    if (self->model.options.layers)
        console_print(CONSOLE_OUT, ", up to layer %d", info->layers);
    console_print(CONSOLE_OUT, "\n");
    console_print(CONSOLE_OUT, "Weights      %s, %s, loaded in %.2f s\n",
                  string_bytes(info->weight_bytes).text, info->format, workload_load_seconds(work));
    console_print(CONSOLE_OUT, "Device       %s\n", info->device);
    if (info->is_split)
        console_print(CONSOLE_OUT, "Placement    %s\n", info->placement);
    console_print(CONSOLE_OUT, "Settings     depth %d, batch %d, median of %d%s\n",
                  self->sizes.depth, self->sizes.batch, self->repeat,
                  self->model.options.no_speculation ? "" : ", with speculation");
    if (strcasecmp(routing_of(self), "model") != 0)
        console_print(CONSOLE_OUT, "Routing      %s, simulated\n", routing_of(self));
    print_phase("Prefill", self->sizes.prompt_tokens, &self->prefill);
    print_phase("Decode", self->sizes.decode_tokens, &self->decode);
    ingle_stats stats = workload_stats(work);
    if (stats.drafted_tokens)
        console_print(CONSOLE_OUT, "Drafts       %llu of %llu accepted%s\n",
                      (unsigned long long)stats.accepted_tokens,
                      (unsigned long long)stats.drafted_tokens,
                      self->model.options.forces_acceptance ? " (simulated)" : "");
    console_print(CONSOLE_OUT, "Peak memory  %s\n", string_bytes(system_peak_rss_bytes()).text);
    profile_print(&self->prefill.ops, "Prefill");
    profile_print(&self->decode.ops, "Decode");
}

static bool put_repetitions(const bench *self, json_object *report) {
    json_object *rows = json_object_new_array();
    bool ok = json_put(report, "repetitions", rows);
    for (int32_t i = 0; ok && i < self->repeat; i++) {
        workload_timing prefill = self->prefill.timings[i], decode = self->decode.timings[i];
        json_object *row = json_object_new_object();
        ok = json_append(rows, row) && json_put_number(row, "prefill_tps", rate_of(prefill)) &&
             json_put_integer(row, "prefill_tokens", prefill.tokens) &&
             json_put_number(row, "prefill_seconds", prefill.seconds) &&
             json_put_number(row, "decode_tps", rate_of(decode)) &&
             json_put_integer(row, "decode_tokens", decode.tokens) &&
             json_put_number(row, "decode_seconds", decode.seconds);
    }
    return ok;
}

static bool put_hit_rate(json_object *report, const char *key, const phase_results *phase) {
    return !phase->expert_picks || json_put_number(report, key, hit_rate(phase));
}

static bool print_json(const bench *self, const workload *work, ingle_error *error) {
    const ingle_model_info *info = workload_model(work);
    json_object *report = json_object_new_object();
    bool ok =
        json_put_string(report, "model", model_name(&self->model)) &&
        json_put_string(report, "device", info->device) &&
        json_put_string(report, "placement", info->placement) &&
        json_put_string(report, "format", info->format) &&
        json_put_integer(report, "layers", info->layers) &&
        json_put_integer(report, "weight_bytes", (int64_t)info->weight_bytes) &&
        json_put_integer(report, "cache_bytes_per_token", (int64_t)info->cache_bytes_per_token) &&
        json_put_integer(report, "prompt_tokens", self->sizes.prompt_tokens) &&
        json_put_integer(report, "decode_tokens", self->sizes.decode_tokens) &&
        json_put_integer(report, "depth", self->sizes.depth) &&
        json_put_integer(report, "batch", self->sizes.batch) &&
        json_put_integer(report, "repeat", self->repeat) &&
        json_put(report, "speculation",
                 json_object_new_boolean(!self->model.options.no_speculation)) &&
        json_put_string(report, "routing", routing_of(self)) &&
        json_put_string(report, "drafter", info->drafter) &&
        (!self->model.options.forces_acceptance ||
         json_put_number(report, "forced_acceptance", self->model.options.forced_acceptance)) &&
        json_put_integer(report, "drafted_tokens", (int64_t)workload_stats(work).drafted_tokens) &&
        json_put_integer(report, "accepted_tokens",
                         (int64_t)workload_stats(work).accepted_tokens) &&
        json_put_number(report, "load_seconds", workload_load_seconds(work)) &&
        json_put_number(report, "prefill_tps", self->prefill.median) &&
        json_put_number(report, "decode_tps", self->decode.median) &&
        put_hit_rate(report, "prefill_hit_rate", &self->prefill) &&
        put_hit_rate(report, "decode_hit_rate", &self->decode) &&
        json_put_integer(report, "peak_rss_bytes", (int64_t)system_peak_rss_bytes()) &&
        put_repetitions(self, report) &&
        (!self->model.options.profile ||
         (profile_put(&self->prefill.ops, report, "prefill_profile") &&
          profile_put(&self->decode.ops, report, "decode_profile")));
    ok = ok ? console_print_json(report, error) : error_memory(error);
    json_object_put(report);
    return ok;
}

int command_bench(int argc, char **argv) {
    bench self = {.sizes = {.prompt_tokens = 512, .decode_tokens = 128, .batch = 1}, .repeat = 3};
    self.model.options.forced_acceptance = -1;
    command_line line = {
        .usage = "[MODEL] [FLAGS]",
        .about = "Times the engine on random tokens. Prefill and decode are measured apart, each "
                 "from --depth, and summed over the batch. A model named shape:NAME has random "
                 "4-bit weights and needs no download. The names are qwen3-0.6b, qwen3-4b, "
                 "qwen3-8b, qwen3-30b-a3b, qwen3.5-4b, llama-3.2-1b, llama-3.1-8b, gemma3-4b, "
                 "glm-4.7-flash and gpt-oss-20b.",
        .groups = (flag_group[]){{"Flags", model_flags, &self.model},
                                 {NULL, bench_flags, &self},
                                 {"Loading", weight_flags, &self.model},
                                 {"Engine", engine_flags, &self.model},
                                 {0}},
    };
    if (!model_parse_command(&line, argc, argv, &self.model))
        return line.exit_code;
    if (self.sizes.prompt_tokens == 0 && self.sizes.decode_tokens == 0)
        return flags_refuse(&line, "--prompt-tokens and --decode-tokens cannot both be 0");
    ingle_model_options *options = &self.model.options;
    options->forces_acceptance = options->forced_acceptance >= 0;
    options->no_speculation |=
        !self.speculates && !options->draft_model && !options->forces_acceptance;
    ingle_error error;
    workload *work = workload_new(&self.model, self.sizes, &error);
    bool ok = work && measure(&self, work, &error);
    if (ok && self.as_json)
        ok = print_json(&self, work, &error);
    else if (ok)
        print_table(&self, work);
    workload_free(work);
    return ok ? EXIT_SUCCESS : console_fail(&error);
}
