#include "cli/model_flags.h"

#include "base/arena.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/thread_pool.h"
#include "cli/console.h"
#include "cli/model_names.h"
#include "cli/progress.h"

#include <string.h>

#define OPTION(field) offsetof(model_settings, options.field)

static bool flag_rule(const flag *self, const char *value, void *field, ingle_error *error) {
    model_settings *settings = field;
    size_t *count = &settings->options.quantize_rule_count;
    if (*count == COUNT_OF(settings->rules))
        return error_set(error, INGLE_ERROR_ARGUMENT, "can be given at most %zu times", *count);
    settings->options.quantize_rules = settings->rules;
    return flag_name(self, value, (void *)&settings->rules[(*count)++], error);
}

/* The equals sign that ends an adapter's name, or NULL. A path may have one of its own. */
static const char *find_name_end(const char *value, bool picks_loras) {
    const char *sign = file_exists(value) ? NULL : strchr(value, '=');
    bool has_folder = sign && memchr(value, '/', (size_t)(sign - value));
    return has_folder && (!picks_loras || strchr("/.~", *value)) ? NULL : sign;
}

static bool flag_lora(const flag *self, const char *value, void *field, ingle_error *error) {
    static arena names; /* for as long as the program runs */
    model_settings *settings = field;
    size_t *count = &settings->options.lora_count,
           most = settings->picks_loras ? INGLE_MAX_LORAS : 1;
    if (*count == most)
        return most == 1
                   ? error_set(error, INGLE_ERROR_ARGUMENT,
                               "may be given once; only `ingle serve` takes several")
                   : error_set(error, INGLE_ERROR_ARGUMENT, "can be given at most %zu times", most);
    settings->options.loras = settings->loras;
    ingle_lora *lora = &settings->loras[(*count)++];
    const char *sign = find_name_end(value, settings->picks_loras);
    if (sign && settings->picks_loras &&
        !(lora->name = arena_string(&names, value, (size_t)(sign - value))))
        return error_memory(error);
    return flag_name(self, sign ? sign + 1 : value, (void *)&lora->path, error);
}

#define RULE_FLAG                                                                                  \
    {                                                                                              \
        "rule", "REGEX=FORMAT", flag_rule, 0,                                                      \
            "The format of the matrices whose paths match, or none for floats. Of several rules, " \
            "the "                                                                                 \
            "first that matches wins"                                                              \
    }
#define THREADS_FLAG                                                                    \
    {                                                                                   \
        "threads", "N", flag_integer, OPTION(threads), "Default: one for each core", 1, \
            THREAD_POOL_MAX_THREADS, 't'                                                \
    }

const flag model_flags[] = {
    {"model", "MODEL", flag_name, offsetof(model_settings, name),
     "A folder, a GGUF file, a name that `ingle list` shows, or a Hugging Face id with any "
     "quantization such as :Q4_K_M (default: " INGLE_DEFAULT_MODEL ")",
     .letter = 'm'},
    {0},
};

const flag weight_flags[] = {
    {"lora", "PATH", flag_lora, 0,
     "A LoRA adapter from PEFT or mlx-lm: a folder, its weights or a Hugging Face id. serve and "
     "batch also take any number as NAME=PATH, of which a request's model picks one"},
    {"quantize", "FORMAT", flag_name, OPTION(quantize),
     "Quantize float weights while loading: to 2, 3, 4, 5, 6 or 8 bits, to bits and a group size "
     "such as 4:32, or to fp8, mxfp4, mxfp8 or nvfp4"},
    RULE_FLAG,
    {"device", "NAME", flag_name, OPTION(device),
     "auto (the default), cuda, metal, webgpu, cpu or reference; or several that share the layers, "
     "such as cuda:0,cuda:1"},
    {"gpu-memory", "SIZE", flag_bytes, OPTION(gpu_memory_bytes),
     "The most to take of each GPU, such as 10GiB, with its driver's share. What does not fit runs "
     "from main memory",
     1e6, 1e15},
    THREADS_FLAG,
    {"max-model-len", "N", flag_integer, OPTION(max_model_len),
     "The context window, in tokens of prompt and answer (default: the model's own, or what memory "
     "allows)",
     2, 1 << 24},
    {"kv-cache-dtype", "TYPE", flag_name, OPTION(kv_cache_dtype),
     "auto (the default: 16-bit floats), or int8 for about half the size"},
    {0},
};

const flag quantizer_flags[] = {
    {"lora", "PATH", flag_lora, 0,
     "Merge this LoRA adapter first, even into a quantized model. With --format none, that is all"},
    RULE_FLAG,
    THREADS_FLAG,
    {0},
};

const flag tokenizer_flags[] = {
    {"tokenizer", "PATH", flag_name, OPTION(tokenizer),
     "Another tokenizer.json, or a GGUF file, folder or Hugging Face id that has a tokenizer"},
    {0},
};

const flag template_flags[] = {
    {"chat-template", "FILE", flag_name, OPTION(chat_template), "Another Jinja chat template"},
    {0},
};

const flag engine_flags[] = {
    {"max-num-seqs", "N", flag_integer, OPTION(max_num_seqs), "Requests that run at once", 1, 4096},
    {"max-num-batched-tokens", "N", flag_integer, OPTION(max_num_batched_tokens),
     "Tokens in one step of the engine", 1, 65536},
    {"page-size", "N", flag_integer, OPTION(page_size), "Tokens in a cache page, a multiple of 16",
     16, 4096},
    {"kv-cache-size", "SIZE", flag_bytes, OPTION(kv_cache_bytes),
     "The cache's upper size, such as 512MB or 2GiB", 1e3, 1e15},
    {"memory-utilization", "X", flag_number, OPTION(memory_utilization),
     "The share of memory that weights and cache may take", 0.01, 1},
    {"draft-model", "MODEL", flag_name, OPTION(draft_model),
     "A drafter that speeds up the same answers: an MTP file, an assistant, EAGLE-3, DFlash, or "
     "a much smaller model of the same vocabulary"},
    {"no-speculation", NULL, flag_switch, OPTION(no_speculation),
     "Decode one token a step, with no draft tokens from the prompt or an MTP layer"},
    {0},
};

bool model_parse_command(command_line *line, int argc, char **argv, model_settings *settings) {
    line->max_words = 1;
    if (!flags_parse(line, argc, argv))
        return false;
    if (line->word_count > 0 && settings->name) {
        line->exit_code = flags_refuse(line, "name the model once, with --model or without it");
        return false;
    }
    settings->name = model_names_complete(line->word_count ? line->words[0] : settings->name);
    return true;
}

const char *model_name(const model_settings *settings) {
    return settings->name ? settings->name : INGLE_DEFAULT_MODEL;
}

ingle_model *model_load(const model_settings *settings, ingle_error *error) {
    ingle_model_options options = settings->options;
    options.progress = progress_show;
    options.on_notice = progress_notice;
    console_status("Loading %s", model_name(settings));
    ingle_model *model = ingle_model_load(settings->name, &options, error);
    console_clear_status();
    if (!model)
        model_names_suggest(model_name(settings), error);
    const ingle_model_info *info = model ? ingle_model_describe(model) : NULL;
    if (info && info->device_note[0])
        console_note(STYLE_NOTICE, "Running on %s, because a GPU was passed over: %s", info->device,
                     info->device_note);
    if (info && info->is_split)
        console_note(STYLE_DIM, "Placement: %s", info->placement);
    if (info && info->drafter_note[0])
        console_note(STYLE_NOTICE, "The model's MTP layer is not used: %s", info->drafter_note);
    if (info && info->mapped_expert_bytes)
        console_note(STYLE_NOTICE,
                     "The experts (%s) do not fit in memory, so they run from their files, which "
                     "is slower.",
                     string_bytes(info->mapped_expert_bytes).text);
    if (info && info->quantize_note[0])
        console_note(STYLE_NOTICE, "Note: %s", info->quantize_note);
    return model;
}

bool model_inspect(const model_settings *settings, ingle_model_info *info, ingle_error *error) {
    ingle_model_options options = settings->options;
    options.progress = progress_show;
    options.on_notice = progress_notice;
    if (ingle_inspect(model_name(settings), &options, info, error))
        return true;
    model_names_suggest(model_name(settings), error);
    return false;
}
