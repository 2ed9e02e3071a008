#include "base/memory.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/ranges.h"

enum { SHORT_CHAT_TOKENS = 4096 };

typedef struct settings {
    bool as_json, checks_f16;
    const char *text_path;
} settings;

static const flag inspect_flags[] = {
    {"fp16", NULL, flag_switch, offsetof(settings, checks_f16),
     "Run a sample text, and show whether each layer's numbers fit in f16"},
    {"text", "FILE", flag_name, offsetof(settings, text_path), "With --fp16, the text to run"},
    {"json", NULL, flag_switch, offsetof(settings, as_json), "Print JSON"},
    {0},
};

/* For one sequence. */
static uint64_t needed_bytes(const ingle_model_info *info, int32_t tokens) {
    return info->weight_bytes - info->mapped_expert_bytes + info->scratch_bytes -
           info->state_bytes * (uint64_t)(info->sequences - 1) +
           info->cache_bytes_per_token * (uint64_t)tokens -
           info->window_bytes_per_token * (uint64_t)MAX(0, tokens - info->window_tokens);
}

/* The library gives no context window to a model that does not fit. */
static int32_t context_of(const ingle_model_info *info) {
    return info->context ? info->context : info->trained_context;
}

static void print_table(const char *name, const ingle_model_info *info) {
    bool billions = info->parameters >= 1000000000;
    int32_t short_chat = MIN(SHORT_CHAT_TOKENS, context_of(info));
    console_print(CONSOLE_OUT, "Model          %s\n", name);
    console_print(CONSOLE_OUT, "Family         %s\n", info->family);
    console_print(CONSOLE_OUT, "Parameters     %.3g %s\n",
                  (double)info->parameters / (billions ? 1e9 : 1e6),
                  billions ? "billion" : "million");
    console_print(CONSOLE_OUT, "Layers         %d, of width %d\n", info->layers, info->hidden_size);
    console_print(CONSOLE_OUT, "Heads          %d, and %d for keys and values, of size %d\n",
                  info->heads, info->kv_heads, info->head_size);
    console_print(CONSOLE_OUT, "Vocabulary     %d tokens\n", info->vocab_size);
    console_print(CONSOLE_OUT, "Context        %d tokens", context_of(info));
    if (context_of(info) != info->trained_context)
        console_print(CONSOLE_OUT, " (the model declares %d)", info->trained_context);
    console_print(CONSOLE_OUT, "\nChat template  %s%s\n", info->has_chat_template ? "yes" : "none",
                  info->can_think ? ", with thinking" : "");
    if (info->sees_images)
        console_print(CONSOLE_OUT, "Images         yes, in a further %s once the first comes\n",
                      string_bytes(info->vision_bytes).text);
    else
        console_print(CONSOLE_OUT, "Images         no\n");
    if (info->drafter[0])
        console_print(CONSOLE_OUT, "Drafter        %s\n", info->drafter);
    if (info->hears_audio)
        console_print(CONSOLE_OUT, "Audio          yes\n");
    console_print(CONSOLE_OUT, "Weights        %s, %s\n", string_bytes(info->weight_bytes).text,
                  info->format);
    if (info->mapped_expert_bytes)
        console_print(CONSOLE_OUT,
                      "Experts        %s of those, too many for memory: they stay on disk\n",
                      string_bytes(info->mapped_expert_bytes).text);
    console_print(CONSOLE_OUT, "Cache          %s a token",
                  string_bytes(info->cache_bytes_per_token).text);
    if (info->window_tokens)
        console_print(CONSOLE_OUT, ", and %s after the first %d",
                      string_bytes(info->cache_bytes_per_token - info->window_bytes_per_token).text,
                      info->window_tokens);
    if (info->state_bytes)
        console_print(CONSOLE_OUT, ", and a state of %s", string_bytes(info->state_bytes).text);
    console_print(CONSOLE_OUT, "\nMemory needed  %s for %d tokens",
                  string_bytes(needed_bytes(info, short_chat)).text, short_chat);
    if (short_chat < context_of(info))
        console_print(CONSOLE_OUT, ", %s for the whole context",
                      string_bytes(needed_bytes(info, context_of(info))).text);
    console_print(CONSOLE_OUT, "\nMemory here    %s%s\n", string_bytes(info->memory_bytes).text,
                  !info->context     ? ", which is too little"
                  : info->host_bytes ? " on the GPU, and main memory for the rest"
                                     : "");
    if (info->context)
        console_print(CONSOLE_OUT, "Placement      %s\n", info->placement);
}

static bool print_json(const char *name, const ingle_model_info *info, ingle_error *error) {
    json_object *report = json_object_new_object();
    bool ok =
        json_put_string(report, "model", name) && json_put_string(report, "family", info->family) &&
        json_put_string(report, "format", info->format) &&
        json_put_integer(report, "parameters", (int64_t)info->parameters) &&
        json_put_integer(report, "layers", info->layers) &&
        json_put_integer(report, "hidden_size", info->hidden_size) &&
        json_put_integer(report, "heads", info->heads) &&
        json_put_integer(report, "kv_heads", info->kv_heads) &&
        json_put_integer(report, "head_size", info->head_size) &&
        json_put_integer(report, "vocab_size", info->vocab_size) &&
        json_put_integer(report, "trained_context", info->trained_context) &&
        json_put_integer(report, "context", info->context) &&
        json_put(report, "has_chat_template", json_object_new_boolean(info->has_chat_template)) &&
        json_put(report, "can_think", json_object_new_boolean(info->can_think)) &&
        json_put(report, "sees_images", json_object_new_boolean(info->sees_images)) &&
        json_put(report, "hears_audio", json_object_new_boolean(info->hears_audio)) &&
        json_put_string(report, "purpose", ingle_purpose_name(info->purpose)) &&
        json_put_integer(report, "vision_bytes", (int64_t)info->vision_bytes) &&
        json_put_integer(report, "weight_bytes", (int64_t)info->weight_bytes) &&
        json_put_integer(report, "mapped_expert_bytes", (int64_t)info->mapped_expert_bytes) &&
        json_put_integer(report, "scratch_bytes", (int64_t)info->scratch_bytes) &&
        json_put_integer(report, "cache_bytes_per_token", (int64_t)info->cache_bytes_per_token) &&
        json_put_integer(report, "window_bytes_per_token", (int64_t)info->window_bytes_per_token) &&
        json_put_integer(report, "window_tokens", info->window_tokens) &&
        json_put_integer(report, "state_bytes", (int64_t)info->state_bytes) &&
        json_put_integer(report, "needed_bytes", (int64_t)needed_bytes(info, context_of(info))) &&
        json_put_integer(report, "memory_bytes", (int64_t)info->memory_bytes) &&
        json_put_string(report, "drafter", info->drafter) &&
        json_put_string(report, "placement", info->placement) &&
        json_put_integer(report, "host_bytes", (int64_t)info->host_bytes) &&
        json_put_integer(report, "expert_cache_bytes", (int64_t)info->expert_cache_bytes);
    ok = ok ? console_print_json(report, error) : error_memory(error);
    json_object_put(report);
    return ok;
}

int command_inspect(int argc, char **argv) {
    model_settings model = {0};
    settings given = {0};
    command_line line = {
        .usage = "[MODEL] [FLAGS]",
        .about = "Shows a model's family, its sizes and the memory that it needs, without loading "
                 "its weights.",
        .groups = (flag_group[]){{"Flags", model_flags, &model},
                                 {NULL, weight_flags, &model},
                                 {NULL, inspect_flags, &given},
                                 {"Engine", engine_flags, &model},
                                 {0}},
    };
    if (!model_parse_command(&line, argc, argv, &model))
        return line.exit_code;
    if (given.text_path && !given.checks_f16)
        return flags_refuse(&line, "--text goes with --fp16");
    ingle_error error;
    if (given.checks_f16)
        return ranges_show(&model, given.text_path, given.as_json, &error) ? EXIT_SUCCESS
                                                                           : console_fail(&error);
    ingle_model_info info;
    bool ok = model_inspect(&model, &info, &error);
    if (ok && given.as_json)
        ok = print_json(model_name(&model), &info, &error);
    else if (ok)
        print_table(model_name(&model), &info);
    return ok ? EXIT_SUCCESS : console_fail(&error);
}
