#include "server/foreign.h"

#include "base/memory.h"

#include <math.h>
#include <string.h>

/* Settings that only tune one of these, such as mirostat_tau and dry_base, do nothing while it is
 * off. Nor does n_keep: no token is ever dropped from the context window. */
static const unsupported_field unsupported[] = {
    /* llama.cpp and Ollama */
    {"adaptive_target", "-1", -INFINITY, -0x1p-30},
    {"dry_multiplier", "0"},
    {"dynatemp_range", "0"},
    {"grammar"},
    {"lora"},
    {"min_keep", "0", 0, 1},
    {"mirostat", "0"},
    {"n_discard", "0"},
    {"n_indent", "0"},
    {"post_sampling_probs", "false"},
    {"reasoning_budget_message"},
    {"t_max_predict_ms", "0", -INFINITY, 0},
    {"tfs_z", "1", 1, INFINITY},
    {"top_n_sigma", "-1", -INFINITY, 0},
    {"typ_p", "1", 1, INFINITY},
    {"typical_p", "1", 1, INFINITY},
    {"xtc_probability", "0"},
    /* vLLM */
    {"guided_grammar"},
    {"guided_whitespace_pattern"},
    {"include_stop_str_in_output", "false"},
    {"length_penalty", "1"},
    {"logits_processors"},
    {"logprob_token_ids"},
    {"prompt_embeds"},
    {"prompt_logprobs"},
    {"repetition_detection"},
    {"skip_special_tokens", "true"},
    {"structural_tag"},
    {"truncate_prompt_tokens"},
    {"use_beam_search", "false"},
    {"vllm_xargs"},
    {"watermarking", "false"},
    /* transformers, and the servers that grew from it */
    {"epsilon_cutoff", "0"},
    {"eta_cutoff", "0"},
    {"guidance_scale", "1"},
    {"num_beams", "1"},
    {"penalty_alpha", "0"},
    {"smoothing_factor", "0"},
    {"top_a", "0"},
    {0},
};

/* llama.cpp's letter for a sampler that the engine has, or 0. */
static char letter_of(const char *name) {
    static const char *const letters[][2] = {
        {"penalties", "e"}, {"temperature", "t"}, {"temp", "t"},  {"top_k", "k"}, {"top-k", "k"},
        {"top_p", "p"},     {"top-p", "p"},       {"min_p", "m"}, {"min-p", "m"}};
    for (size_t i = 0; name && i < COUNT_OF(letters); i++)
        if (strcmp(name, letters[i][0]) == 0)
            return *letters[i][1];
    return 0;
}

/* Our order passes, and llama.cpp's default, which front ends send whether or not anyone chose it.
 * The other samplers in the list are off. */
static bool has_usual_order(json_object *samplers) {
    static const char *const usual[] = {"etkpm", "tkpm", "ekpmt", "kpmt"};
    bool is_text = json_object_is_type(samplers, json_type_string);
    const char *text = is_text ? json_object_get_string(samplers) : "";
    size_t count = is_text ? strlen(text) : json_length(samplers), size = 0;
    char order[8] = {0};
    for (size_t i = 0; i < count && size + 1 < sizeof order; i++) {
        char letter =
            is_text ? text[i]
                    : letter_of(json_object_get_string(json_object_array_get_idx(samplers, i)));
        if (letter && strchr(usual[0], letter))
            order[size++] = letter;
    }
    for (size_t i = 0; i < COUNT_OF(usual); i++)
        if (strcmp(order, usual[i]) == 0)
            return true;
    return count == 0;
}

static bool check_context(job *self, json_object *fields) {
    int32_t context = served_model_context(self->served), wanted = 0;
    return field_integer(fields, "num_ctx", -1, INT32_MAX, &wanted, &self->problem) &&
           (wanted <= 0 || wanted >= context ||
            failure_field(
                &self->problem, "unsupported_parameter", "num_ctx",
                "cannot shrink the context window of %d tokens; leave it out, or start the server "
                "with --max-model-len",
                context));
}

bool foreign_refuse(job *self, json_object *fields) {
    return fields_refuse(fields, unsupported, &self->problem) && check_context(self, fields) &&
           (has_usual_order(json_get(fields, "samplers")) ||
            failure_field(&self->problem, "unsupported_parameter", "samplers",
                          "cannot change the order, which is penalties, temperature, top_k, top_p, "
                          "min_p; leave it out"));
}
