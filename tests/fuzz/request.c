/* The input is a line and then a request's body. The line holds a path and, after tabs, the headers
 * Host, Origin and Authorization. A tiny model answers, and the reply must be valid JSON. */
#include "base/hash.h"
#include "base/memory.h"
#include "server/gate.h"
#include "server/messages.h"
#include "server/openai.h"
#include "server/responses.h"

#include <assert.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { WIDTH = 4, VOCABULARY = 264, CONTEXT = 256, HANG_UP_TOKENS = 48 };

static const char *const files[] = {"config.json", "model.safetensors", "tokenizer.json",
                                    "chat_template.jinja"};
static char folder[] = "/tmp/ingle-fuzz-XXXXXX";
static served_model served = {.name = "fuzz"};
static gate entrance = {.own_host = "127.0.0.1", .is_loopback = true};

/* ---- The model ------------------------------------------------------------------------------- */

static void make_config(buffer *out) {
    buffer_add_format(out,
                      "{\"model_type\":\"llama\",\"vocab_size\":%d,\"hidden_size\":%d,"
                      "\"intermediate_size\":%d,\"num_hidden_layers\":1,\"num_attention_heads\":1,"
                      "\"max_position_embeddings\":%d,\"tie_word_embeddings\":true,"
                      "\"eos_token_id\":257}",
                      VOCABULARY, WIDTH, WIDTH, CONTEXT);
}

static void make_weights(buffer *out) {
    static const char *const names[] = {
        "embed_tokens",
        "norm",
        "layers.0.input_layernorm",
        "layers.0.post_attention_layernorm",
        "layers.0.self_attn.q_proj",
        "layers.0.self_attn.k_proj",
        "layers.0.self_attn.v_proj",
        "layers.0.self_attn.o_proj",
        "layers.0.mlp.gate_proj",
        "layers.0.mlp.up_proj",
        "layers.0.mlp.down_proj",
    };
    buffer header = {0};
    size_t end = 0;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        size_t rows = i == 0 ? VOCABULARY : strstr(names[i], "norm") ? 1 : WIDTH, start = end;
        end += rows * WIDTH * sizeof(float);
        buffer_add_format(&header, "%c\"%s.weight\":{\"dtype\":\"F32\",\"shape\":[", i ? ',' : '{',
                          names[i]);
        if (rows > 1)
            buffer_add_format(&header, "%zu,", rows);
        buffer_add_format(&header, "%d],\"data_offsets\":[%zu,%zu]}", WIDTH, start, end);
    }
    buffer_add_byte(&header, '}');
    buffer_add(out, &(uint64_t){header.size}, sizeof(uint64_t));
    buffer_add(out, header.data, header.size);
    buffer_free(&header);
    for (uint64_t at = 0, dice = 0; at < end; at += sizeof(float))
        buffer_add(out, &(float){random_signed(&dice)}, sizeof(float));
}

/* It adds BOS and a space, which a prompt's text lacks, and has fewer tokens than the model. */
static void make_tokenizer(buffer *out) {
    buffer_add_string(
        out, "{\"added_tokens\":[{\"id\":256,\"content\":\"<s>\",\"special\":true},"
             "{\"id\":257,\"content\":\"</s>\",\"special\":true},"
             "{\"id\":258,\"content\":\"<think>\"},{\"id\":259,\"content\":\"</think>\"}],"
             "\"post_processor\":{\"type\":\"TemplateProcessing\",\"single\":["
             "{\"SpecialToken\":{\"id\":\"s\"}},{\"Sequence\":{\"id\":\"A\"}}],"
             "\"special_tokens\":{\"s\":{\"ids\":[256]}}},"
             "\"normalizer\":{\"type\":\"Prepend\",\"prepend\":\" \"},"
             "\"decoder\":{\"type\":\"ByteFallback\"},"
             "\"model\":{\"type\":\"BPE\",\"byte_fallback\":true,\"merges\":[],\"vocab\":");
    for (int byte = 0; byte < 256; byte++)
        buffer_add_format(out, "%c\"<0x%02X>\":%d", byte ? ',' : '{', byte, byte);
    buffer_add_string(out, "}}}");
}

static void make_template(buffer *out) {
    buffer_add_string(out, "{{ tools | tojson if tools }}{% for m in messages %}"
                           "<s>{{ m.role[0] }}{{ m.content }}{% for call in m.tool_calls %}"
                           "{{ call.function.arguments | tojson }}{% endfor %}</s>{% endfor %}"
                           "{% if enable_thinking %}<think>{% endif %}");
}

static const char *path_of(size_t file) {
    static char path[sizeof folder + 32];
    snprintf(path, sizeof path, "%s/%s", folder, files[file]);
    return path;
}

int LLVMFuzzerInitialize(int *count, char ***words) {
    static void (*const makers[])(buffer *) = {make_config, make_weights, make_tokenizer,
                                               make_template};
    (void)count, (void)words;
    if (!mkdtemp(folder))
        abort();
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        buffer content = {0};
        makers[i](&content);
        FILE *file = fopen(path_of(i), "wb");
        assert(file);
        fwrite(content.data, 1, content.size, file);
        fclose(file);
        buffer_free(&content);
    }
    ingle_error error;
    served.model = ingle_model_load(folder, &(ingle_model_options){.threads = 1}, &error);
    for (size_t i = 0; i < COUNT_OF(files); i++)
        unlink(path_of(i));
    rmdir(folder);
    served.store = store_new(4 * (size_t)STORE_MIN_ENTRY_BYTES);
    if (served.model && served.store && keys_add(&entrance.keys, "name", "key", &error))
        return 0;
    fprintf(stderr, "%s\n", error.message);
    abort();
}

/* ---- A request ------------------------------------------------------------------------------- */

/* A token that is NUL may be a key, which is good JSON although json_parse refuses it. */
static void check_json(char *text, size_t size) {
    for (char *nul = text; (nul = memmem(nul, size - (size_t)(nul - text), "\\u0000", 6));)
        nul[5] = '1';
    json_object *value;
    bool ok = json_parse(text, size, JSON_STRICT, &value, NULL);
    assert(ok && json_object_is_type(value, json_type_object));
    json_object_put(value);
}

static void check_failure(const failure *problem) {
    assert(problem->status >= 400 && problem->status < 500 && problem->error.message[0]);
    buffer reply = {0};
    openai_write_error(&reply, problem, false);
    check_json(reply.data, reply.size);
    buffer_truncate(&reply, 0);
    messages_write_error(&reply, problem, 0);
    check_json(reply.data, reply.size);
    buffer_free(&reply);
}

static void check_stream(char *text, bool is_whole) {
    while (*text && strcmp(text, "data: [DONE]\n\n") != 0) {
        size_t size = strcspn(text, "\r\n");
        assert(string_starts_with(text, "data: ") && string_starts_with(text + size, "\n\n"));
        check_json(text + strlen("data: "), size - strlen("data: "));
        text += size + 2;
    }
    assert(is_whole == (*text != 0));
}

/* Every input finds the store the same: with resp_0000000000000002 alone. */
static void remember(void) {
    buffer input = {0}, reply = {0};
    store_delete(served.store, 0, 1);
    store_delete(served.store, 0, 2);
    buffer_add_string(&input, "{\"input\":[{\"role\":\"user\",\"content\":\"a\"}]}");
    buffer_add_string(&reply, "{\"output\":[{\"id\":\"msg_00000000000000020000\","
                              "\"role\":\"assistant\",\"content\":\"b\"}]}");
    store_put(served.store, 0, 2, &input, &reply);
}

/* Each event has a name, which is also its type. */
static void check_named_stream(char *text, bool is_whole) {
    const char *last = "";
    while (*text) {
        assert(string_starts_with(text, "event: "));
        last = text + strlen("event: ");
        size_t name_size = strcspn(last, "\n");
        text = strchr(text, '\n') + 1;
        size_t size = strcspn(text, "\r\n");
        assert(string_starts_with(text, "data: {\"type\":\"") &&
               string_starts_with(text + size, "\n\n"));
        assert(strncmp(text + strlen("data: {\"type\":\""), last, name_size) == 0);
        check_json(text + strlen("data: "), size - strlen("data: "));
        text += size + 2;
    }
    assert(is_whole == (string_starts_with(last, "message_stop") ||
                        string_starts_with(last, "response.completed") ||
                        string_starts_with(last, "response.incomplete")));
}

static void check_lines(char *text, bool is_whole) {
    const char *last = "";
    for (size_t size; *text; text += size + 1) {
        size = strcspn(last = text, "\r\n");
        assert(text[size] == '\n');
        check_json(text, size);
    }
    assert(is_whole == (strstr(last, ",\"done\":true,\"done_reason\":") != NULL));
}

static bool peek(job *work, const char *body, size_t size) {
    json_object *fields = NULL;
    bool ok = !work->protocol->peek || (fields_parse(body, size, &fields, &work->problem) &&
                                        work->protocol->peek(work, fields));
    json_object_put(fields);
    return ok;
}

static void answer(const protocol *kind, const char *body, size_t size) {
    job work = {kind, &served, .id = 1};
    remember();
    bool ok = peek(&work, body, size);
    if (ok && work.errand != ERRAND_ANSWER)
        return;
    job_state state = ok && job_prepare(&work, body, size) ? JOB_READY : JOB_FAILED;
    while (state < JOB_DONE && work.usage.generated_tokens + work.finished < HANG_UP_TOKENS)
        if ((state = job_pump(&work, 0, SIZE_MAX)) == JOB_WAITING)
            sched_yield();
    if (state == JOB_FAILED)
        check_failure(&work.problem);
    else if (work.stream && work.output.size)
        (kind->streams_lines ? check_lines
         : kind->begin       ? check_named_stream
                             : check_stream)(work.output.data, state == JOB_DONE);
    else if (state == JOB_DONE)
        check_json(work.output.data, work.output.size);
    job_free(&work);
}

static void look_up(const route *found, const char *path) {
    static const caller nobody;
    server_view view = {served.store, .id = path + strcspn(found->path, "{"), &nobody};
    buffer reply = {0};
    failure problem;
    remember();
    if (found->answer(&view, &reply, &problem))
        check_json(reply.data, reply.size);
    else
        check_failure(&problem);
    buffer_free(&reply);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *text = (const char *)data, *end = memchr(text, '\n', size);
    if (!end)
        return 0;
    char *line = mem_string_sized(text, (size_t)(end - text)), *rest = line;
    const char *path = strsep(&rest, "\t");
    const route *found = route_find(size % 2 ? "GET" : "DELETE", path);
    gate_request headers = {.host = strsep(&rest, "\t")};
    headers.origin = strsep(&rest, "\t");
    headers.authorization = rest;
    headers.needs_key = rest != NULL;
    failure problem;
    if (!gate_admit(&entrance, &headers, &(gate_pass){0}, &problem))
        check_failure(&problem);
    else if (found && found->protocol)
        answer(found->protocol, end + 1, size - (size_t)(end + 1 - text));
    else if (found && string_starts_with(found->path, "/v1/responses"))
        look_up(found, path);
    free(line);
    return 0;
}
