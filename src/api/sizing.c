#include "api/sizing.h"

#include "api/sensing.h"
#include "api/shares.h"
#include "base/buffer.h"
#include "base/memory.h"
#include "program/slice.h"

#define DEFAULT_UTILIZATION 0.9

enum {
    DEFAULT_PAGE_TOKENS = 16,
    LEAST_LOGITS = 64,     /* rows in a step, so that prompt log-probabilities come in batches */
    LEAST_CONTEXT = 512,   /* unless a smaller context or KV cache was asked for */
    USUAL_CONTEXT = 32768, /* that a KV cache holds, if it can, although it shares a budget */
    LEAST_BESIDE_IMAGES = 8192, /* tokens of KV cache, which no encoder takes memory from */
    USUAL_IMAGE_ROWS = 2048,
};

static step_limits wanted_limits(backend_advice advice, const ingle_model_options *options,
                                 int32_t trained_context) {
    int32_t sequences = options->max_num_seqs ? options->max_num_seqs : advice.sequences;
    int32_t tokens = options->max_num_batched_tokens ? options->max_num_batched_tokens
                                                     : MAX(advice.tokens, sequences);
    return (step_limits){
        .tokens = tokens,
        .sequences = MIN(sequences, tokens),
        .logits = MIN(MAX(MAX(sequences, advice.sequences), LEAST_LOGITS), tokens),
        .context = options->max_model_len ? options->max_model_len : trained_context,
        .page_size = options->page_size ? options->page_size : DEFAULT_PAGE_TOKENS,
    };
}

/* A step packs whole prompts, and is larger only for one that is longer than that. Each row may be
 * pooled. */
static void read_whole(step_limits *limits) {
    limits->reads_whole = true;
    limits->span_tokens = MAX(limits->context - limits->tokens, 0);
    limits->logits = limits->tokens + limits->span_tokens;
}

/* The most that the devices' pools can have, whatever the memory. */
typedef struct ceilings {
    int32_t pages, slots;
} ceilings;

static bool measure(backend *device, const program *code, draft_model *draft,
                    const step_limits *limits, ingle_model_info *info, ceilings *most,
                    ingle_error *error) {
    backend_needs needs;
    step_limits own = program_limits(code, *limits);
    if (!device->type->measure(device, code, &own, &needs, error))
        return false;
    if (draft->network) {
        draft->limits = program_limits(&draft->network->code, *limits);
        draft->limits.context = MIN(limits->context, draft->network->info.trained_context);
        if (!draft->device->type->measure(draft->device, &draft->network->code, &draft->limits,
                                          &draft->needs, error))
            return error_prefix(error, "cannot use the draft model");
    }
    *most = (ceilings){backend_lower_ceiling(needs.most_tokens, draft->needs.most_tokens) /
                           limits->page_size,
                       backend_lower_ceiling(needs.most_slots, draft->needs.most_slots)};
    info->state_bytes = needs.state_bytes + draft->needs.state_bytes;
    info->scratch_bytes = needs.scratch_bytes + draft->needs.scratch_bytes +
                          info->state_bytes * (uint64_t)limits->sequences;
    info->cache_bytes_per_token = needs.cache_bytes_per_token + draft->needs.cache_bytes_per_token;
    info->window_bytes_per_token =
        info->window_tokens ? needs.swa_bytes_per_token + draft->needs.swa_bytes_per_token : 0;
    info->memory_bytes = device->memory_bytes;
    info->sequences = limits->sequences;
    return true;
}

/* What a cap or a limit on reserved memory leaves has had its headroom taken off already. */
static uint64_t budget_of(const ingle_model_options *options, const ingle_model_info *info) {
    double usual = info->memory_is_limited || info->memory_is_capped ? 1 : DEFAULT_UTILIZATION;
    double share = options->memory_utilization > 0 ? options->memory_utilization : usual;
    return options->memory_budget_bytes ? options->memory_budget_bytes
                                        : (uint64_t)(share * (double)info->memory_bytes);
}

static uint64_t allowed_bytes(const ingle_model_options *options, const ingle_model_info *info) {
    uint64_t budget = budget_of(options, info);
    return MIN(budget, info->memory_bytes);
}

uint64_t sizing_allowed_bytes(const ingle_model_options *options, uint64_t memory_bytes) {
    return allowed_bytes(options, &(ingle_model_info){.memory_bytes = memory_bytes});
}

uint64_t sizing_room(const ingle_model_options *options, const backend *device) {
    bool is_limited = backend_is_host(device->type) && device->memory_is_free;
    return allowed_bytes(&(ingle_model_options){.memory_utilization = options->memory_utilization},
                         &(ingle_model_info){.memory_bytes = device->memory_bytes,
                                             .memory_is_capped = device->is_capped || is_limited});
}

static kv_prices prices_of(const ingle_model_info *info, const step_limits *limits) {
    uint64_t page = info->cache_bytes_per_token * (uint64_t)limits->page_size;
    uint64_t swa_page = info->window_bytes_per_token * (uint64_t)limits->page_size;
    return (kv_prices){page - swa_page, swa_page, info->state_bytes};
}

static bool refuse_model(const ingle_model_options *options, const ingle_model_info *info,
                         int32_t tokens, uint64_t cache_bytes, ingle_error *error) {
    uint64_t fixed = info->weight_bytes + info->scratch_bytes;
    uint64_t allowed = allowed_bytes(options, info);
    uint64_t further_states = info->state_bytes * (uint64_t)(info->sequences - 1);
    const char *remedy =
        fixed - further_states + cache_bytes <= allowed
            ? "lower --max-num-seqs, as each sequence has a state in the scratch space"
        : fixed - further_states < allowed
            ? "lower --max-model-len, or choose a smaller model"
            : "choose a smaller or quantized model, or try --quantize 4";
    return error_set(
        error, INGLE_ERROR_MEMORY,
        "the model needs %s of memory (%s of weights, %s of scratch space and %s of cache for %d "
        "tokens), but may use %s, which is %.3g%% of the device's %s; %s",
        string_bytes(fixed + cache_bytes).text, string_bytes(info->weight_bytes).text,
        string_bytes(info->scratch_bytes).text, string_bytes(cache_bytes).text, tokens,
        string_bytes(allowed).text, 100 * (double)allowed / (double)MAX(info->memory_bytes, 1),
        string_bytes(info->memory_bytes).text, remedy);
}

static bool refuse_cache(uint64_t given, int32_t tokens, uint64_t needed, ingle_error *error) {
    return error_set(
        error, INGLE_ERROR_ARGUMENT,
        "a cache of %s cannot hold a context window of %d tokens, which takes %s; raise "
        "--kv-cache-size, or lower --max-model-len",
        string_bytes(given).text, tokens, string_bytes(needed).text);
}

/* The fewest tokens that the KV cache must hold. */
static int32_t least_tokens(const ingle_model_options *options, const step_limits *limits) {
    if (options->max_model_len || limits->reads_whole)
        return limits->context;
    return MIN(limits->context, options->kv_cache_bytes ? limits->page_size : LEAST_CONTEXT);
}

/* That are worth caching. */
static int32_t conversations(const backend *device, const ingle_model_options *options,
                             const step_limits *limits) {
    return MAX(limits->sequences, options->small_cache ? 1 : device->advice.contexts);
}

/* Each running sequence has a state. By default those take a quarter at most of what is left once
 * one sequence can run. */
static void fit_sequences(const backend *device, const ingle_model_options *options,
                          const ingle_model_info *info, step_limits *limits) {
    uint64_t allowed = budget_of(options, info);
    if (info->state_bytes && !options->max_num_seqs) {
        uint64_t taken =
            info->weight_bytes + info->scratch_bytes -
            info->state_bytes * (uint64_t)limits->sequences +
            shares_least_bytes(prices_of(info, limits), limits, least_tokens(options, limits));
        uint64_t spare = allowed - MIN(allowed, taken), advised = device->advice.cache_bytes;
        uint64_t most = (advised ? advised : spare) / 4 / info->state_bytes;
        limits->sequences = (int32_t)MIN((uint64_t)limits->sequences, MAX(most, 1));
    }
    limits->state_slots = limits->sequences;
}

/* It depends on the budget, and not on what else is loaded, so a model's context is always the
 * same. */
static double wanted_beside_others(const ingle_model_options *options, const ingle_model_info *info,
                                   const step_limits *limits) {
    int64_t tokens = options->max_model_len ? limits->context : MIN(limits->context, USUAL_CONTEXT);
    int64_t whole_pages = ROUND_UP(tokens, limits->page_size);
    double spare =
        (double)(options->memory_budget_bytes - info->weight_bytes - info->scratch_bytes);
    double per_token = (double)info->cache_bytes_per_token;
    double snapshots = 2 * (double)info->state_bytes; /* where a conversation can resume */
    double useful = MAX(limits->sequences, 2) * (limits->context * per_token + snapshots);
    return MAX((double)whole_pages * per_token + snapshots, MIN(spare / 4, useful));
}

static double wanted_alone(const backend *device, const ingle_model_options *options,
                           const ingle_model_info *info, const step_limits *limits,
                           uint64_t spare) {
    double share = options->memory_utilization > 0 ? 1 : device->advice.cache_share;
    double useful = shares_useful_bytes(prices_of(info, limits), limits,
                                        conversations(device, options, limits));
    if (device->advice.cache_bytes)
        return MIN((double)device->advice.cache_bytes, useful);
    /* A context that was asked for must not crowd out the places where its next turn resumes. */
    double asked =
        options->max_model_len ? shares_useful_bytes(prices_of(info, limits), limits, 1) : 0;
    return MAX(asked, MIN(share * (double)spare, useful));
}

static bool choose_cache(const backend *device, const ingle_model_options *options,
                         const ingle_model_info *info, const step_limits *limits, uint64_t *bytes,
                         ingle_error *error) {
    int32_t tokens = least_tokens(options, limits);
    uint64_t least = shares_least_bytes(prices_of(info, limits), limits, tokens);
    uint64_t fixed = info->weight_bytes + info->scratch_bytes;
    if (options->kv_cache_bytes && options->kv_cache_bytes < least && !limits->reads_whole)
        return refuse_cache(options->kv_cache_bytes, tokens, least, error);
    if (fixed + least > allowed_bytes(options, info))
        return refuse_model(options, info, tokens, least, error);
    uint64_t spare = allowed_bytes(options, info) - fixed;
    if (limits->reads_whole) { /* nothing is cached, but prompts take pages before their turn */
        uint64_t held = 4 * (uint64_t)(limits->tokens - limits->span_tokens) +
                        (uint64_t)limits->sequences * (uint64_t)limits->page_size;
        *bytes = MIN(least + held * info->cache_bytes_per_token, spare);
        return true;
    }
    if (options->kv_cache_bytes) {
        *bytes = MIN(options->kv_cache_bytes, spare);
        return true;
    }
    double wanted = options->memory_budget_bytes
                        ? wanted_beside_others(options, info, limits)
                        : wanted_alone(device, options, info, limits, spare);
    *bytes = MAX(least, (uint64_t)MIN(wanted, (double)spare));
    return true;
}

/* Takes from the KV cache only what the device could not otherwise give to the encoder: enough for
 * the largest image if that costs little, and otherwise for a usual one. */
static void set_aside(backend *device, const senses *half, const ingle_model_options *options,
                      ingle_model_info *info, const step_limits *limits, uint64_t *cache_bytes) {
    uint64_t spare = allowed_bytes(options, info) - info->weight_bytes - info->scratch_bytes;
    uint64_t wanted = sensing_bytes(half, device, INT32_MAX);
    if (wanted > spare / 8)
        wanted = sensing_bytes(half, device, USUAL_IMAGE_ROWS);
    int32_t tokens = MAX(least_tokens(options, limits), MIN(limits->context, LEAST_BESIDE_IMAGES));
    uint64_t least = shares_least_bytes(prices_of(info, limits), limits, tokens);
    if (!options->kv_cache_bytes)
        *cache_bytes = MIN(*cache_bytes, MAX(least, spare - MIN(spare, wanted)));
    info->vision_bytes = MIN(wanted, spare - *cache_bytes);
}

static bool fit_context(const ingle_model_options *options, ceilings most, step_limits *limits,
                        ingle_error *error) {
    int32_t tokens = most.pages * limits->page_size;
    if (!tokens || options->max_model_len > tokens)
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "this GPU's buffers hold a cache of at most %d tokens; lower "
                         "--max-model-len",
                         tokens);
    limits->context = MIN(limits->context, tokens);
    return true;
}

/* Returns the bytes that the pools no longer take. */
static uint64_t cut_pools(kv_prices prices, ceilings most, step_limits *limits) {
    step_limits whole = *limits;
    limits->pages = MIN(whole.pages, most.pages);
    limits->swa_pages = MIN(whole.swa_pages, most.pages);
    limits->state_slots = MIN(whole.state_slots, most.slots);
    return (uint64_t)(whole.pages - limits->pages) * prices.page +
           (uint64_t)(whole.swa_pages - limits->swa_pages) * prices.swa_page +
           (uint64_t)(whole.state_slots - limits->state_slots) * prices.snapshot;
}

static bool choose_limits(backend *device, const program *code, const senses *half,
                          draft_model *draft, const ingle_model_options *options,
                          ingle_model_info *info, step_limits *limits, ingle_error *error) {
    if (options->max_model_len > info->trained_context)
        return error_set(
            error, INGLE_ERROR_ARGUMENT,
            "max_model_len is %d, but the model's own context window is %d tokens; lower it, "
            "or leave it out",
            options->max_model_len, info->trained_context);
    *limits = wanted_limits(device->advice, options, info->trained_context);
    if (half && senses_describe(half)->is_two_way)
        limits->span_tokens = MIN(senses_describe(half)->most_rows, limits->context);
    if (code->reads_whole)
        read_whole(limits);
    limits->tokens += limits->span_tokens;
    limits->sliding_window = program_longest_window(code);
    if (draft->network) {
        info->weight_bytes += draft->network->info.weight_bytes;
        limits->sliding_window =
            MAX(limits->sliding_window, program_longest_window(&draft->network->code));
    }
    info->window_tokens = shares_least_swa_pages(limits) * limits->page_size;
    ceilings most;
    if (!measure(device, code, draft, limits, info, &most, error) ||
        !fit_context(options, most, limits, error))
        return false;
    limits->sequences = MIN(limits->sequences, most.slots / 2);
    fit_sequences(device, options, info, limits);
    uint64_t bytes;
    if (!measure(device, code, draft, limits, info, &most, error) ||
        !choose_cache(device, options, info, limits, &bytes, error))
        return false;
    if (half)
        set_aside(device, half, options, info, limits, &bytes);
    /* In so small a KV cache, no sequence would be long enough to let SWA pages go. */
    if (bytes < (uint64_t)info->window_tokens * info->cache_bytes_per_token)
        info->window_bytes_per_token = info->window_tokens = 0;
    info->cache_bytes =
        shares_divide(prices_of(info, limits), bytes, conversations(device, options, limits),
                      least_tokens(options, limits), limits);
    info->cache_bytes -= cut_pools(prices_of(info, limits), most, limits);
    limits->context = (int32_t)MIN(limits->context, (int64_t)limits->pages * limits->page_size);
    info->context = limits->context;
    bool ok = measure(device, code, draft, limits, info, &most, error);
    *limits = program_limits(code, *limits);
    return ok;
}

bool sizing_choose(backend *device, const program *code, const senses *half, draft_model *draft,
                   const ingle_model_options *options, ingle_model_info *info, step_limits *limits,
                   ingle_error *error) {
    ingle_model_options fitted = *options;
    bool may_shorten = options->memory_budget_bytes && options->max_model_len;
    if (may_shorten && options->kv_cache_bytes) {
        ingle_model_info asked = *info;
        may_shorten = !choose_limits(device, code, half, draft, options, &asked, limits, NULL);
    }
    if (may_shorten) { /* find the longest that fits */
        ingle_model_options trial = *options;
        trial.max_model_len = 0;
        trial.kv_cache_bytes = options->kv_cache_bytes ? options->kv_cache_bytes : UINT64_MAX;
        ingle_model_info most = *info;
        int32_t longest = options->kv_cache_bytes ? 1 : MIN(LEAST_CONTEXT, info->trained_context);
        if (choose_limits(device, code, half, draft, &trial, &most, limits, NULL))
            longest = MAX(longest, most.context);
        fitted.max_model_len = MIN(options->max_model_len, longest);
    }
    return choose_limits(device, code, half, draft, &fitted, info, limits, error);
}

scheduler_pace sizing_pace(const backend *device, const ingle_model_info *info) {
    /* A prompt's rows skip the output head, and only look the embedding up. */
    double table = (double)info->vocab_size * info->hidden_size;
    double row_flops = 2 * MAX((double)info->parameters - table, 1);
    /* Attention works on floats, at about half the rate of the matrices. */
    double position_flops = 2 * 4.0 * info->layers * info->heads * info->head_size;
    return (scheduler_pace){row_flops / device->advice.flops, row_flops / position_flops};
}
