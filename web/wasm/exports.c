/* What the worker calls: one model, and one request at a time. Each call takes a JSON object and
 * returns one, which is {"error": {"status", "message"}} after a failure, and is valid until
 * the next call. */
#include "base/gguf.h"
#include "base/gguf_names.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/system.h"

#include <string.h>

char *web_allocate(size_t bytes);
const char *web_call(const char *message);
void *web_stack_room(void);

static ingle_model *model;
static ingle_request *request;

static double number(const json_object *input, const char *key, double usual) {
    json_object *value = json_get(input, key);
    return value ? json_object_get_double(value) : usual;
}

static bool flag(const json_object *input, const char *key) {
    return json_object_get_boolean(json_get(input, key));
}

/* A member as JSON, or NULL. */
static const char *spelling(const json_object *input, const char *key) {
    json_object *value = json_get(input, key);
    return value ? json_object_to_json_string_ext(value, JSON_C_TO_STRING_PLAIN) : NULL;
}

static bool put_error(json_object *output, const ingle_error *error) {
#define STATUS_NAME(name, text) #name,
    static const char *const names[] = {INGLE_STATUS_LIST(STATUS_NAME)};
    json_object *fault = json_object_new_object();
    return json_put(output, "error", fault) &&
           json_put_string(fault, "status", names[error->status]) &&
           json_put_string(fault, "message", error->message);
}

/* ---- GGUF files ------------------------------------------------------------------------------ */

static uint64_t measure(void *sizes, const char *name) {
    gguf_name read;
    gguf_name_read(name, &read);
    uint64_t bytes = 0;
    for (int i = 1; i <= read.parts; i++) {
        char *part = gguf_name_of_part(name, i);
        bytes += part ? (uint64_t)json_object_get_int64(json_get(sizes, part)) : 0;
        free(part);
    }
    return bytes;
}

static bool put_parts(json_object *output, const char *first) {
    gguf_name read = {0};
    if (first)
        gguf_name_read(first, &read);
    bool ok = json_put(output, "parts", json_object_new_array());
    for (int i = 1; ok && i <= read.parts; i++) {
        char *part = gguf_name_of_part(first, i);
        ok = part && json_append(json_get(output, "parts"), json_object_new_string(part));
        free(part);
    }
    return ok;
}

/* From the files' sizes by name, to the parts that a tag stands for; none if there is no model. */
static bool choose(const json_object *input, json_object *output, ingle_error *error) {
    json_object *sizes = json_get(input, "sizes");
    const char *tag = json_get_string(input, "tag");
    file_list models = {mem_array((size_t)json_object_object_length(sizes), sizeof(char *))};
    bool ok = models.names != NULL;
    json_object_iter file;
    json_object_object_foreachC(sizes, file) {
        ok = ok && (models.names[models.count] = mem_string(file.key));
        models.count += ok;
    }
    gguf_names_keep_models(&models);
    file_list_sort(&models);
    gguf_choice choice = gguf_names_choose(&models, tag);
    if (ok && models.count && !choice.match)
        ok = gguf_names_refuse(&models, tag, json_get_string(input, "holder"), measure, sizes,
                               error);
    else
        ok = (ok && put_parts(output, choice.match ? models.names[choice.index] : NULL)) ||
             error_memory(error);
    file_list_close(&models);
    return ok;
}

/* Whether a file's first bytes end within its header. */
static bool probe(const json_object *input, json_object *output, ingle_error *error) {
    gguf_file file;
    bool is_whole = gguf_open(json_get_string(input, "path"), &file, error);
    if (is_whole)
        gguf_close(&file);
    return (is_whole || file.is_cut) &&
           (json_put(output, "isCut", json_object_new_boolean(!is_whole)) || error_memory(error));
}

/* ---- The model ------------------------------------------------------------------------------- */

static ingle_model_options read_model_options(const json_object *input) {
    return (ingle_model_options){
        .device = json_get_string(input, "device"),
        .quantize = json_get_string(input, "quantize"),
        .max_model_len = (int32_t)number(input, "context", 0),
        .no_speculation = !number(input, "speculate", true),
        .max_num_seqs = 1,
        .small_cache = true,
    };
}

static bool put_info(json_object *output, const ingle_model_info *info) {
    return json_put_string(output, "family", info->family) &&
           json_put_string(output, "format", info->format) &&
           json_put_string(output, "device", info->device) &&
           json_put_string(output, "deviceNote", info->device_note) &&
           json_put_integer(output, "context", info->context) &&
           json_put_integer(output, "parameters", (int64_t)info->parameters) &&
           json_put_integer(output, "weightBytes", (int64_t)info->weight_bytes) &&
           json_put_integer(output, "deviceBytes", (int64_t)info->memory_bytes) &&
           json_put_integer(output, "moduleBytes", (int64_t)system_peak_rss_bytes()) &&
           json_put(output, "hasChatTemplate", json_object_new_boolean(info->has_chat_template)) &&
           json_put(output, "canThink", json_object_new_boolean(info->can_think));
}

static bool inspect(const json_object *input, json_object *output, ingle_error *error) {
    ingle_model_options options = read_model_options(input);
    ingle_model_info info;
    return ingle_inspect(json_get_string(input, "path"), &options, &info, error) &&
           (put_info(output, &info) || error_memory(error));
}

static bool load(const json_object *input, json_object *output, ingle_error *error) {
    ingle_model_options options = read_model_options(input);
    return (model = ingle_model_load(json_get_string(input, "path"), &options, error)) &&
           (put_info(output, ingle_model_describe(model)) || error_memory(error));
}

/* ---- Requests -------------------------------------------------------------------------------- */

static void read_sampling(const json_object *input, ingle_sampling *sampling) {
    sampling->temperature = (float)number(input, "temperature", sampling->temperature);
    sampling->top_k = (int32_t)number(input, "topK", sampling->top_k);
    sampling->top_p = (float)number(input, "topP", sampling->top_p);
    sampling->min_p = (float)number(input, "minP", sampling->min_p);
    sampling->repetition_penalty =
        (float)number(input, "repetitionPenalty", sampling->repetition_penalty);
    sampling->presence_penalty =
        (float)number(input, "presencePenalty", sampling->presence_penalty);
    sampling->frequency_penalty =
        (float)number(input, "frequencyPenalty", sampling->frequency_penalty);
    double seed = number(input, "seed", -1);
    sampling->has_seed = seed != -1 && seed != UINT32_MAX;
    sampling->seed = (uint64_t)json_object_get_int64(json_get(input, "seed"));
}

static bool submit(const json_object *input, const ingle_prompt *prompt, ingle_error *error) {
    ingle_request_options options;
    ingle_request_defaults(model, &options);
    read_sampling(input, &options.sampling);
    options.max_tokens = (int32_t)number(input, "maxTokens", -1);
    options.ignore_eos = flag(input, "ignoreEos");
    options.json_schema = spelling(input, "jsonSchema");
    const char *stops[INGLE_MAX_STOPS + 1]; /* one too many is for the library to refuse */
    json_object *given = json_get(input, "stop");
    if (given) {
        options.stop = stops;
        options.stop_count = MIN(json_length(given), COUNT_OF(stops));
        for (size_t i = 0; i < options.stop_count; i++)
            stops[i] = json_object_get_string(json_object_array_get_idx(given, i));
    }
    return (request = ingle_submit(model, prompt, &options, error)) != NULL;
}

static bool chat(const json_object *input, json_object *output, ingle_error *error) {
    (void)output;
    ingle_conversation conversation = {.messages_json = spelling(input, "messages")};
    if (json_get(input, "thinking"))
        conversation.thinking = flag(input, "thinking") ? INGLE_THINKING_ON : INGLE_THINKING_OFF;
    ingle_prompt *prompt = ingle_apply_template(model, &conversation, error);
    bool ok = prompt && submit(input, prompt, error);
    ingle_prompt_free(prompt);
    return ok;
}

static bool generate(const json_object *input, json_object *output, ingle_error *error) {
    (void)output;
    json_object *text = json_get(input, "prompt");
    ingle_prompt prompt = {0};
    int32_t *tokens = ingle_tokenize(model, json_object_get_string(text),
                                     (size_t)json_object_get_string_len(text), INGLE_ADD_SPECIAL,
                                     &prompt.count, error);
    prompt.tokens = tokens;
    bool ok = tokens && submit(input, &prompt, error);
    ingle_free(tokens);
    return ok;
}

static bool put_finish(json_object *item, const ingle_event *event) {
    static const char *const reasons[] = {
        [INGLE_FINISH_END] = "end",       [INGLE_FINISH_STOP] = "stop",
        [INGLE_FINISH_LENGTH] = "length", [INGLE_FINISH_CANCELLED] = "cancelled",
        [INGLE_FINISH_ERROR] = "error",   [INGLE_FINISH_CALLS] = "calls"};
    const ingle_usage *usage = &event->usage;
    return json_put_string(item, "type", "finish") &&
           json_put_string(item, "reason", reasons[event->finish]) &&
           json_put_integer(item, "promptTokens", usage->prompt_tokens) &&
           json_put_integer(item, "cachedTokens", usage->cached_tokens) &&
           json_put_integer(item, "generatedTokens", usage->generated_tokens) &&
           json_put_number(item, "firstTokenSeconds", usage->first_token_seconds) &&
           json_put_number(item, "decodeSeconds", usage->decode_seconds) &&
           (!event->error || put_error(item, event->error));
}

static bool append_event(json_object *events, const ingle_event *event) {
    json_object *item = json_object_new_object();
    if (!json_append(events, item))
        return false;
    if (event->kind == INGLE_EVENT_FINISH)
        return put_finish(item, event);
    if (event->kind == INGLE_EVENT_TOKEN)
        return json_put_string(item, "type", "token") &&
               json_put_integer(item, "token", event->token);
    return json_put_string(item, "type", event->kind == INGLE_EVENT_TEXT ? "text" : "reasoning") &&
           json_put(item, "text", json_object_new_string_len(event->text, (int)event->text_size));
}

/* Runs one step, and returns its events. */
static bool step(const json_object *input, json_object *output, ingle_error *error) {
    if (flag(input, "cancel"))
        ingle_request_cancel(request);
    json_object *events = json_object_new_array();
    bool ok = json_put(output, "events", events);
    ingle_event event;
    for (int timeout_ms = 1; ok && ingle_request_next(request, timeout_ms, &event); timeout_ms = 0)
        ok = append_event(events, &event);
    return ok || error_memory(error);
}

static bool release(const json_object *input, json_object *output, ingle_error *error) {
    (void)input, (void)output, (void)error;
    ingle_request_free(request);
    request = NULL;
    return true;
}

/* ---- Calls ----------------------------------------------------------------------------------- */

static bool dispatch(const json_object *input, json_object *output, ingle_error *error) {
    static const struct {
        const char *name;
        bool (*run)(const json_object *input, json_object *output, ingle_error *error);
    } calls[] = {{"choose", choose}, {"probe", probe},    {"inspect", inspect},
                 {"load", load},     {"chat", chat},      {"generate", generate},
                 {"step", step},     {"release", release}};
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        if (strcmp(calls[i].name, json_get_string(input, "call")) == 0)
            return calls[i].run(input, output, error);
    return error_set(error, INGLE_ERROR_ARGUMENT, "there is no such call");
}

/* Room for the next call's message, until this is called again. */
char *web_allocate(size_t bytes) {
    static char *room;
    free(room);
    return room = mem_array(bytes + 1, 1);
}

/* Where Asyncify keeps the stack during a wait, in the form that it wants. */
void *web_stack_room(void) {
    static struct {
        char *next, *end;
        char frames[1 << 16];
    } room;
    room.next = room.frames;
    room.end = room.frames + sizeof room.frames;
    return &room;
}

/* NULL if memory runs out. */
const char *web_call(const char *message) {
    static json_object *output;
    json_object_put(output);
    output = json_object_new_object();
    json_object *input = NULL;
    ingle_error error = {0};
    bool ok = json_parse(message, strlen(message), JSON_STRICT, &input, &error) &&
              dispatch(input, output, &error);
    json_object_put(input);
    if (!output || (!ok && !put_error(output, &error)))
        return NULL;
    return json_object_to_json_string_ext(output, JSON_C_TO_STRING_PLAIN);
}
