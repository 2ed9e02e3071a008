/* Makes the calls of ingle.h that tests/library.py asks for. Each line of input is a JSON object
 * whose "call" names one, and each line of output is its result, or {"status", "error"}. */
#include "api/model.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/system.h"

#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

enum { MAX_ITEMS = 16384, MAX_REQUESTS = 256 };

static json_object *input, *output;
static ingle_error error;
static ingle_model *model;
static ingle_sequence *sequence;
static ingle_request *requests[MAX_REQUESTS];

/* ---- Arguments and results ------------------------------------------------------------------- */

static double number_of(const json_object *value) {
    return json_object_get_double(value);
}

static int32_t integer(const char *key) {
    return json_object_get_int(json_get(input, key));
}

static void read_number(const char *key, float *field) {
    *field = json_get(input, key) ? (float)number_of(json_get(input, key)) : *field;
}

static ingle_prompt read_prompt(void) {
    static int32_t tokens[MAX_ITEMS];
    json_object *list = json_get(input, "tokens");
    for (size_t i = 0; i < MIN(json_length(list), MAX_ITEMS); i++)
        tokens[i] = json_object_get_int(json_object_array_get_idx(list, i));
    return (ingle_prompt){tokens, MIN(json_length(list), MAX_ITEMS)};
}

/* From an object of names and paths. */
static size_t read_loras(ingle_lora *loras) {
    size_t count = 0;
    json_object_iter member;
    if (json_get(input, "loras")) {
        json_object_object_foreachC(json_get(input, "loras"), member) {
            if (count < MAX_ITEMS)
                loras[count++] = (ingle_lora){*member.key ? member.key : NULL,
                                              json_object_get_string(member.val)};
        }
    }
    return count;
}

static ingle_model_options read_model_options(void) {
    static ingle_lora loras[MAX_ITEMS];
    return (ingle_model_options){
        .loras = loras,
        .lora_count = read_loras(loras),
        .device = json_get_string(input, "device"),
        .threads = integer("threads"),
        .quantize_bits = integer("quantize_bits"),
        .max_model_len = integer("max_model_len"),
        .tokenizer = json_get_string(input, "tokenizer"),
        .chat_template = json_get_string(input, "chat_template"),
        .text_only = integer("text_only"),
        .max_num_seqs = integer("max_num_seqs"),
        .max_num_batched_tokens = integer("max_num_batched_tokens"),
        .page_size = integer("page_size"),
        .kv_cache_bytes = json_object_get_uint64(json_get(input, "kv_cache_bytes")),
        .memory_utilization = number_of(json_get(input, "memory_utilization")),
        .kv_cache_dtype = json_get_string(input, "kv_cache_dtype"),
        .no_speculation = integer("no_speculation"),
        .draft_model = json_get_string(input, "draft_model"),
        .disk_cache = json_get_string(input, "disk_cache"),
        .disk_cache_bytes = json_object_get_uint64(json_get(input, "disk_cache_bytes")),
    };
}

static void read_sampling(ingle_sampling *sampling) {
    static ingle_token_value biases[MAX_ITEMS];
    read_number("temperature", &sampling->temperature);
    read_number("top_p", &sampling->top_p);
    read_number("min_p", &sampling->min_p);
    read_number("repetition_penalty", &sampling->repetition_penalty);
    read_number("presence_penalty", &sampling->presence_penalty);
    read_number("frequency_penalty", &sampling->frequency_penalty);
    sampling->top_k = json_get(input, "top_k") ? integer("top_k") : sampling->top_k;
    sampling->has_seed = json_get(input, "seed") != NULL;
    sampling->seed = (uint64_t)integer("seed");
    json_object *pairs = json_get(input, "logit_bias");
    sampling->logit_bias = biases;
    sampling->logit_bias_count = MIN(json_length(pairs), MAX_ITEMS);
    for (size_t i = 0; i < sampling->logit_bias_count; i++) {
        json_object *pair = json_object_array_get_idx(pairs, i);
        biases[i] = (ingle_token_value){json_object_get_int(json_object_array_get_idx(pair, 0)),
                                        (float)number_of(json_object_array_get_idx(pair, 1))};
    }
}

static ingle_request_options read_request_options(void) {
    static const char *stops[MAX_ITEMS];
    static int32_t stop_tokens[MAX_ITEMS];
    ingle_request_options options;
    ingle_request_defaults(model, &options);
    read_sampling(&options.sampling);
    options.max_tokens = json_get(input, "max_tokens") ? integer("max_tokens") : options.max_tokens;
    json_object *given = json_get(input, "stop");
    if (given) {
        options.stop = stops;
        options.stop_count = MIN(json_length(given), MAX_ITEMS);
        for (size_t i = 0; i < options.stop_count; i++)
            stops[i] = json_object_get_string(json_object_array_get_idx(given, i));
    }
    given = json_get(input, "stop_tokens");
    options.stop_tokens = stop_tokens;
    options.stop_token_count = MIN(json_length(given), MAX_ITEMS);
    for (size_t i = 0; i < options.stop_token_count; i++)
        stop_tokens[i] = json_object_get_int(json_object_array_get_idx(given, i));
    options.min_tokens = json_get(input, "min_tokens") ? integer("min_tokens") : options.min_tokens;
    options.ignore_eos = integer("ignore_eos");
    options.logprobs = integer("logprobs");
    options.top_logprobs = integer("top_logprobs");
    options.prompt_logprobs = integer("prompt_logprobs");
    options.embed = integer("embed");
    options.pause_when_full = integer("pause_when_full");
    options.cache_scope = (uint64_t)integer("cache_scope");
    options.share = (uint64_t)integer("share");
    options.priority = integer("priority");
    options.lora = json_get_string(input, "lora");
    options.max_calls = integer("max_calls");
    options.thinking_budget = integer("thinking_budget");
    options.json_schema = json_get_string(input, "json_schema");
    options.regex = json_get_string(input, "regex");
    options.must_call = integer("must_call");
    options.called_tool = json_get_string(input, "called_tool");
    return options;
}

static ingle_conversation read_conversation(void) {
    return (ingle_conversation){.messages_json = json_get_string(input, "messages"),
                                .tools_json = json_get_string(input, "tools"),
                                .continue_final_message = integer("continue_final_message")};
}

static json_object *new_list(json_object *object, const char *key) {
    json_put(object, key, json_object_new_array());
    return json_get(object, key);
}

static void put_tokens(const int32_t *tokens, size_t count) {
    json_object *list = new_list(output, "tokens");
    for (size_t i = 0; i < count; i++)
        json_append(list, json_object_new_int(tokens[i]));
}

static void put_floats(json_object *object, const char *key, const float *values, int32_t count) {
    json_object *list = new_list(object, key);
    for (int32_t i = 0; values && i < count; i++)
        json_append(list, json_object_new_double(values[i]));
}

#define PUT(object, owner, field) \
    json_put(object, #field, json_object_new_double((double)(owner)->field))

static void put_info(const ingle_model_info *info) {
    json_put_string(output, "family", info->family);
    json_put_string(output, "device", info->device);
    PUT(output, info, vocab_size);
    PUT(output, info, context);
    PUT(output, info, weight_bytes);
    PUT(output, info, mapped_expert_bytes);
    PUT(output, info, scratch_bytes);
    PUT(output, info, cache_bytes_per_token);
    PUT(output, info, window_bytes_per_token);
    PUT(output, info, window_tokens);
    PUT(output, info, state_bytes);
    PUT(output, info, cache_bytes);
    PUT(output, info, memory_bytes);
    PUT(output, info, has_chat_template);
    PUT(output, info, sees_images);
    PUT(output, info, vision_bytes);
    PUT(output, info, total_bytes);
}

/* Adds to a list, and cancels once it is "cancel_after" long. */
static bool put_event(void *list, const ingle_event *event) {
    json_object *item = json_object_new_object(), *top = new_list(item, "top");
    PUT(item, event, kind);
    PUT(item, event, seconds);
    PUT(item, event, token);
    PUT(item, event, logprob);
    PUT(item, event, finish);
    PUT(item, event, call_index);
    PUT(item, event, call_is_whole);
    json_put_string(item, "call_id", event->call_id);
    PUT(item, &event->usage, prompt_tokens);
    PUT(item, &event->usage, cached_tokens);
    PUT(item, &event->usage, generated_tokens);
    json_put(item, "text",
             json_object_new_string_len(event->text ? event->text : "", (int)event->text_size));
    json_put_string(item, "error", event->error ? event->error->message : "");
    for (int32_t i = 0; i < event->top_count; i++) {
        json_append(top, json_object_new_int(event->top[i].token));
        json_append(top, json_object_new_double(event->top[i].value));
    }
    put_floats(item, "embedding", event->embedding, ingle_model_describe(model)->hidden_size);
    json_append(list, item);
    return json_length(list) != (size_t)integer("cancel_after");
}

/* ---- Steps that do not depend on the machine ------------------------------------------------- */

/* The engine chooses drafts and chunks by the time that steps take, so it is told a made-up one. */
typedef struct paced_runner {
    step_runner inner;
    double first_row_seconds; /* each further row takes a tenth of that */
} paced_runner;

static double made_up_seconds;
static atomic_bool is_holding, has_held_a_step;

static double made_up_clock(void) {
    return made_up_seconds;
}

static void submit_paced(void *argument, step *batch) {
    const paced_runner *self = argument;
    for (; is_holding; poll(NULL, 0, 1))
        has_held_a_step = true;
    made_up_seconds += self->first_row_seconds * (1 + 0.1 * (batch->token_count - 1));
    step_start(self->inner, batch);
}

static bool wait_paced(void *argument, step *batch, ingle_error *fault) {
    const paced_runner *self = argument;
    return self->inner.wait(self->inner.self, batch, fault);
}

static void pace(engine *core) {
    static paced_runner runner, draft_runner;
    engine_options *options = &core->options;
    pthread_mutex_lock(&core->lock);
    runner = (paced_runner){options->runner, 1e-3};
    draft_runner = (paced_runner){options->draft.runner, 1e-4};
    options->runner = (step_runner){submit_paced, wait_paced, &runner};
    if (draft_runner.inner.submit)
        options->draft.runner = (step_runner){submit_paced, wait_paced, &draft_runner};
    options->clock = made_up_clock;
    pthread_mutex_unlock(&core->lock);
}

static bool is_idle(void) {
    ingle_stats now;
    ingle_model_stats(model, &now);
    return now.running + now.waiting == 0;
}

/* In a run of calls with "hold", the first request has one step alone and the rest join the next.
 */
static void set_holding(bool holds) {
    if (holds && !is_holding)
        has_held_a_step = false;
    while (holds && is_holding && !has_held_a_step && !is_idle())
        poll(NULL, 0, 1);
    is_holding = holds;
}

/* ---- The calls ------------------------------------------------------------------------------- */

static bool load(void) {
    ingle_model_options options = read_model_options();
    model = ingle_model_load(json_get_string(input, "name"), &options, &error);
    if (model)
        put_info(ingle_model_describe(model));
    if (model && model->core)
        pace(model->core);
    return model != NULL;
}

static bool inspect(void) {
    ingle_model_options options = read_model_options();
    ingle_model_info info;
    if (!ingle_inspect(json_get_string(input, "name"), &options, &info, &error))
        return false;
    put_info(&info);
    return true;
}

static bool stats(void) {
    ingle_stats now;
    ingle_model_stats(model, &now);
    PUT(output, &now, pages_used);
    PUT(output, &now, pages_total);
    json_put_integer(output, "window_pages", now.window_pages.total);
    json_put_integer(output, "window_pages_cached", now.window_pages.cached);
    json_put_integer(output, "state_slots", now.states.total);
    json_put_integer(output, "others_used", now.window_pages.used + now.states.used);
    PUT(output, &now, steps);
    PUT(output, &now, preemptions);
    PUT(output, &now, drafted_tokens);
    PUT(output, &now, accepted_tokens);
    PUT(output, &now, draft_model_drafted);
    PUT(output, &now, draft_model_accepted);
    PUT(output, &now, weights_changed);
    PUT(output, &now, encoded_images);
    PUT(output, &now, disk_cached_tokens);
    PUT(output, &now, disk_faults);
    return json_put_integer(output, "peak_rss_bytes", (int64_t)system_peak_rss_bytes());
}

static bool defaults(void) {
    ingle_request_options options;
    ingle_request_defaults(model, &options);
    PUT(output, &options.sampling, temperature);
    PUT(output, &options.sampling, top_k);
    PUT(output, &options.sampling, top_p);
    PUT(output, &options.sampling, min_p);
    PUT(output, &options.sampling, repetition_penalty);
    json_object *ends = new_list(output, "ends");
    for (int32_t token = 0; token < ingle_model_describe(model)->vocab_size; token++)
        if (ingle_token_ends(model, token))
            json_append(ends, json_object_new_int(token));
    return true;
}

static bool tokenize(void) {
    json_object *text = json_get(input, "text");
    size_t count, size = (size_t)json_object_get_string_len(text);
    int32_t *tokens = ingle_tokenize(model, json_object_get_string(text), size,
                                     (unsigned)integer("flags"), &count, &error);
    put_tokens(tokens, count);
    bool ok = tokens != NULL;
    ingle_free(tokens);
    return ok;
}

static bool detokenize(void) {
    ingle_prompt prompt = read_prompt();
    size_t size;
    char *text = ingle_detokenize(model, prompt.tokens, prompt.count, (unsigned)integer("flags"),
                                  &size, &error);
    bool ok = text && json_put(output, "text", json_object_new_string_len(text, (int)size));
    ingle_free(text);
    return ok;
}

static bool apply_template(void) {
    ingle_conversation conversation = read_conversation();
    ingle_prompt *prompt = ingle_apply_template(model, &conversation, &error);
    if (!prompt)
        return false;
    put_tokens(prompt->tokens, prompt->count);
    json_put_string(output, "text", prompt->text);
    PUT(output, prompt, stable_count);
    ingle_prompt_free(prompt);
    return true;
}

static bool generate(void) {
    ingle_request_options options = read_request_options();
    ingle_conversation conversation = read_conversation();
    const char *text = json_get_string(input, "text");
    json_object *events = new_list(output, "events");
    return text ? ingle_generate(model, text, &options, put_event, events, &error)
                : ingle_chat(model, &conversation, &options, put_event, events, &error);
}

static bool submit(void) {
    ingle_prompt prompt = read_prompt(), *made = NULL;
    ingle_request_options options = read_request_options();
    ingle_conversation conversation = read_conversation();
    if (conversation.messages_json && !(made = ingle_apply_template(model, &conversation, &error)))
        return false;
    requests[integer("slot")] = ingle_submit(model, made ? made : &prompt, &options, &error);
    ingle_prompt_free(made);
    return requests[integer("slot")] != NULL;
}

static bool resume(void) {
    ingle_prompt prompt = read_prompt();
    return ingle_request_continue(requests[integer("slot")], &prompt, &error);
}

/* Takes events up to a full context window, or the finish. */
static bool collect(void) {
    ingle_request **request = &requests[integer("slot")];
    json_object *events = new_list(output, "events");
    for (ingle_event event; ingle_request_next(*request, -1, &event);) {
        put_event(events, &event);
        if (event.kind == INGLE_EVENT_WINDOW_FULL)
            return true;
    }
    ingle_request_free(*request);
    *request = NULL;
    return true;
}

static bool begin(void) {
    ingle_sequence_free(sequence);
    return (sequence = ingle_sequence_new_with_lora(model, json_get_string(input, "lora"),
                                                    &error)) != NULL;
}

static bool feed(void) {
    ingle_prompt prompt = read_prompt();
    if (integer("itself"))
        prompt.tokens = ingle_sequence_tokens(sequence, &prompt.count);
    return ingle_sequence_feed(sequence, prompt.tokens, prompt.count, &error);
}

static bool logits(void) {
    const float *values = ingle_sequence_logits(sequence, &error);
    put_floats(output, "logits", values, ingle_model_describe(model)->vocab_size);
    return values != NULL;
}

static bool take_step(void) {
    ingle_request_options options = read_request_options();
    int32_t token;
    return ingle_sequence_step(sequence, &options.sampling, &token, &error) &&
           json_put_integer(output, "token", token);
}

static bool snapshot(void) {
    size_t count;
    const int32_t *tokens = ingle_sequence_tokens(sequence, &count);
    put_tokens(tokens, count);
    ingle_snapshot point = ingle_sequence_snapshot(sequence);
    return json_put_integer(output, "room", ingle_sequence_room(sequence)) &&
           json_put_integer(output, "length", point.length) &&
           json_put(output, "digest", json_object_new_uint64(point.digest));
}

static bool rollback(void) {
    ingle_snapshot point = {integer("length"), json_object_get_uint64(json_get(input, "digest"))};
    return ingle_sequence_rollback(sequence, point, &error);
}

static bool unload(void) {
    for (size_t i = 0; i < MAX_REQUESTS; i++) {
        ingle_request_free(requests[i]);
        requests[i] = NULL;
    }
    ingle_sequence_free(sequence);
    ingle_model_free(model);
    sequence = NULL;
    model = NULL;
    return true;
}

static bool evaluate(void) {
    ingle_model_options loading = read_model_options();
    const char *text = json_get_string(input, "text");
    ingle_evaluate_options options = {{text, strlen(text)}, json_get_string(input, "reference")};
    ingle_evaluation result;
    return ingle_evaluate(json_get_string(input, "name"), &loading, &options, &result, &error) &&
           PUT(output, &result, perplexity) && PUT(output, &result, kl);
}

#define CALL(name) \
    { #name, name }
static const struct {
    const char *name;
    bool (*make)(void);
} calls[] = {CALL(load),     CALL(inspect),    CALL(stats),         CALL(defaults),
             CALL(tokenize), CALL(generate),   CALL(submit),        CALL(apply_template),
             CALL(resume),   CALL(detokenize), CALL(collect),       CALL(begin),
             CALL(feed),     CALL(logits),     {"step", take_step}, CALL(snapshot),
             CALL(rollback), CALL(unload),     CALL(evaluate)};

/* With "fail_after", that many allocations succeed and the next fails. */
static void answer(void) {
    const char *name = json_get_string(input, "call");
    error_write(&error, INGLE_ERROR_NOT_FOUND, "the driver has no such call");
    set_holding(integer("hold"));
    mem_fail_after(json_get(input, "fail_after") ? integer("fail_after") : -1);
    bool ok = false;
    for (size_t i = 0; name && i < COUNT_OF(calls); i++)
        ok |= strcmp(name, calls[i].name) == 0 && calls[i].make();
    json_put_integer(output, "starved", mem_fail_after(-1));
    if (!ok) {
        json_put_string(output, "status", ingle_status_text(error.status));
        json_put_string(output, "error", error.message);
    }
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        json_parse(line, (size_t)size, JSON_PYTHON, &input, NULL);
        output = json_object_new_object();
        answer();
        puts(json_object_to_json_string_ext(output, JSON_C_TO_STRING_PLAIN));
        fflush(stdout);
        json_object_put(input);
        json_object_put(output);
    }
    free(line);
    set_holding(false);
    return !unload();
}
