/* ingle_quantize: from a float checkpoint to a quantized one. */
#include "api/checks.h"
#include "api/sizing.h"
#include "api/sources.h"
#include "base/buffer.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/model_files.h"
#include "base/system.h"
#include "checkpoint/block_fp8.h"
#include "checkpoint/quantization.h"
#include "models/senses.h"
#include "quantize/budget.h"
#include "quantize/folder.h"
#include "quantize/mirror.h"
#include "quantize/mtp.h"
#include "quantize/rotation.h"
#include "quantize/sensitivity.h"
#include "quantize/subject.h"

#include <stdio.h>

enum {
    USUAL_TOKENS = 32768,
    SURVEY_TOKENS = 8192, /* for the passes that come before the real one */
    PROBE_TOKENS = 512,
    PROBE_CHUNK = 128,
};

typedef struct job {
    ingle_model_options loading;
    ingle_quantize_options options;
    relay caller;
    reporter progress;
    weight_format usual;
    subject model;
    bool has_codes; /* of MLX's, as a base for an adapter may */
    new_folder folder;
    corpus text, survey;
    rounder tool;
    shard_writer output;
    kept_mtp mtp;
} job;

static bool is_calibrated(const ingle_quantize_options *options) {
    return options->calibration.text || options->calibrates_on_self || options->target_bits != 0;
}

static bool check_options(job *self, ingle_error *error) {
    const ingle_quantize_options *options = &self->options;
    if (!self->loading.quantize)
        self->loading.quantize = "4";
    if (!scheme_read_format(self->loading.quantize, QUANTIZATION_USUAL.group, &self->usual, error))
        return false;
    const char *fault =
        options->calibration.text && options->calibrates_on_self
            ? "give a calibration text or have the model write one, not both"
        : self->usual.id == FORMAT_FP8 && (is_calibrated(options) || options->rotates)
            ? "fp8 is rounded to nearest, which loses little; leave out calibration and rotation"
        : self->usual.id == FORMAT_FP8 && self->loading.lora_count
            ? "fp8 takes no adapter; merge it first, with --format none"
        : options->calibration_tokens < 0 ||
                options->calibration_tokens > INGLE_MAX_CALIBRATION_TOKENS
            ? "calibration takes at most 4194304 tokens"
        : !(options->target_bits >= 0 && options->target_bits <= 32)
            ? "the target must be from 0 to 32 bits a weight"
        : options->target_bits != 0 &&
                (format_mode(self->usual) != MODE_AFFINE || !format_is_quantized(self->usual))
            ? "only the affine format has a choice of widths; leave out the target or the format"
        : options->plain_rounding && options->target_bits == 0 && is_calibrated(options)
            ? "plain rounding makes no use of calibration; leave one of them out"
        : options->calibration_tokens && !is_calibrated(options)
            ? "a number of calibration tokens needs calibration; give a text, or self"
        : options->rotates && format_is_quantized(self->usual) &&
                (options->plain_rounding || !is_calibrated(options))
            ? "rotating makes plain rounding worse; give a calibration text, or self"
        : self->loading.layers ? "a checkpoint needs all its layers"
                               : NULL;
    return !fault || error_set(error, INGLE_ERROR_ARGUMENT, "%s", fault);
}

/* ---- Calibration ----------------------------------------------------------------------------- */

/* This is the one part that needs the whole model in memory, so it holds floats at 8 bits. */
static bool invent_text(job *self, size_t tokens, ingle_error *error) {
    ingle_model_options options = {.device = self->loading.device,
                                   .threads = self->loading.threads,
                                   .quantize = self->has_codes ? NULL : "8",
                                   .loras = self->model.loras.items,
                                   .lora_count = self->model.loras.count,
                                   .max_model_len =
                                       MIN(self->model.network->info.trained_context, STREAM_CHUNK),
                                   .tokenizer = self->loading.tokenizer,
                                   .chat_template = self->loading.chat_template,
                                   .small_cache = true};
    ingle_model *writer = ingle_model_load(self->model.folder, &options, error);
    bool ok = writer && corpus_invent(&self->text, writer, tokens, self->progress, error);
    ingle_model_free(writer);
    return ok;
}

/* The system would promise the memory, and then end the process with its folder half written. */
static bool check_memory(const job *self, size_t tokens, ingle_error *error) {
    uint64_t each = 2 * (uint64_t)stream_token_bytes(self->tool.code);
    uint64_t allowed = sizing_allowed_bytes(&self->loading, system_memory_bytes());
    return self->tool.plain || each * tokens <= allowed ||
           error_set(error, INGLE_ERROR_MEMORY,
                     "calibrating on %zu tokens needs %s of memory, but may use %s; lower "
                     "--calibration-tokens to well under %llu",
                     tokens, string_bytes(each * tokens).text, string_bytes(allowed).text,
                     (unsigned long long)(allowed / each));
}

static bool find_text(job *self, ingle_error *error) {
    size_t tokens =
        self->options.calibration_tokens ? (size_t)self->options.calibration_tokens : USUAL_TOKENS;
    if (!self->options.calibration.text)
        return check_memory(self, tokens, error) &&
               invent_text(self, self->tool.plain ? MIN(tokens, 4 * PROBE_TOKENS) : tokens, error);
    size_t chunk = (size_t)MIN(self->model.network->info.trained_context, STREAM_CHUNK);
    corpus whole = {0};
    bool ok = (corpus_read(&whole, self->model.text, self->options.calibration, chunk, error) ||
               error_prefix(error, "calibration")) &&
              corpus_sample(&self->text, &whole, 0, tokens, chunk, error) &&
              check_memory(self, self->text.token_count, error);
    corpus_free(&whole);
    return ok;
}

static budget budget_of(const job *self) {
    bool fixes_group = strchr(self->loading.quantize, ':') != NULL;
    return (budget){self->model.network->source, self->options.target_bits,
                    fixes_group ? self->usual.group : 0};
}

/* The probe starts at the second sequence, so that in a long text it misses the survey's. */
static bool spend_budget(job *self, ingle_error *error) {
    corpus probe = {0};
    double *costs = mem_array(self->tool.source->entry_count, sizeof *costs);
    bool ok = (costs || error_memory(error)) &&
              corpus_sample(&probe, &self->text, self->text.count > 1, PROBE_TOKENS, PROBE_CHUNK,
                            error) &&
              sensitivity_measure(&self->tool, &self->survey, &probe, costs, error) &&
              budget_spend(budget_of(self), costs, error);
    corpus_free(&probe);
    free(costs);
    return ok;
}

static bool prepare(job *self, ingle_error *error) {
    bool has_target = self->options.target_bits != 0;
    return (!has_target || budget_begin(budget_of(self), error)) && find_text(self, error) &&
           corpus_sample(&self->survey, &self->text, 0, SURVEY_TOKENS, STREAM_CHUNK, error) &&
           rounder_prepare(&self->tool, &self->survey, error) &&
           (!has_target || spend_budget(self, error));
}

/* ---- The whole ------------------------------------------------------------------------------- */

/* The rotated floats take the model's place. Their files last only as long as they are mapped. */
static bool rotate(job *self, ingle_error *error) {
    new_folder floats = {mem_string(self->folder.path)};
    model_options settings = sources_network_options(&self->loading, false);
    settings.only_plans = true;
    model_close(self->model.network);
    self->model.network = NULL;
    bool ok =
        (floats.path || error_memory(error)) && folder_begin(&floats, self->model.folder, error) &&
        folder_copy_text(&floats, self->model.folder, error) &&
        rotation_write(&self->model, floats.draft, self->loading.threads, self->progress, error) &&
        (self->model.network = model_open(floats.draft, &settings, error));
    folder_discard(&floats);
    return ok;
}

static bool write_checkpoint(job *self, ingle_error *error) {
    model_network *network = self->model.network;
    bool calibrates = is_calibrated(&self->options);
    self->tool = (rounder){network->source, &network->code, .threads = self->loading.threads,
                           .plain = !calibrates || self->options.plain_rounding};
    if (!algebra_open(&self->tool.tools, self->loading.threads, error))
        return false;
    self->tool.tools.progress = self->progress;
    return folder_copy_text(&self->folder, self->model.folder, error) &&
           (!calibrates || prepare(self, error)) && subject_keep_encoder(network, error) &&
           shards_open(&self->output, network->source, false, self->folder.draft, error) &&
           (self->tool.plain || rounder_run_all(&self->tool, &self->text, &self->output, error)) &&
           shards_finish(&self->output, self->tool.tools.workers, self->progress, error) &&
           mtp_keep(&self->mtp, &self->model, &self->loading, self->options.rotates,
                    self->folder.draft, self->tool.tools.workers, self->progress, error) &&
           folder_write_config(&self->folder, network->source,
                               format_is_quantized(self->usual) ? self->usual : QUANTIZATION_USUAL,
                               rounder_is_tied(&network->code), error);
}

static void fill_report(const job *self, ingle_quantize_report *result) {
    const checkpoint *source = self->model.network->source;
    *result =
        (ingle_quantize_report){self->output.bytes + self->mtp.bytes,
                                budget_bits_per_weight(source), (int32_t)self->text.token_count};
    memcpy(result->note, self->model.network->info.quantize_note, sizeof result->note);
    for (size_t i = 0;
         !*result->note && format_is_quantized(self->usual) && i < source->entry_count; i++)
        if (source->entries[i].is_free && !format_is_quantized(source->entries[i].format))
            snprintf(result->note, sizeof result->note,
                     "groups of %d do not divide the %d columns of %.120s, so matrices of that "
                     "width stay floats",
                     self->usual.group, source->entries[i].values->columns,
                     source->entries[i].path);
    const model_network *network = self->model.network;
    if (!*result->note && !network->senses && network->senses_fault.status != INGLE_ERROR_NOT_FOUND)
        snprintf(result->note, sizeof result->note, "the copy will not see images: %.200s",
                 network->senses_fault.message);
    if (!*result->note)
        memcpy(result->note, self->mtp.note, sizeof result->note);
    for (int kind = 0; !*result->note && network->senses && kind < MEDIUM_COUNT; kind++) {
        const ingle_error *fault = senses_fault(network->senses, (medium)kind);
        if (fault->status && fault->status != INGLE_ERROR_NOT_FOUND)
            snprintf(result->note, sizeof result->note, "the copy will not %s: %.200s",
                     kind == MEDIUM_AUDIO ? "hear audio" : "see images", fault->message);
    }
}

/* Neither MLX nor transformers would load a mixture of FP8 and other codes. */
static bool check_formats(const job *self, ingle_error *error) {
    const checkpoint *source = self->model.network->source;
    bool is_fp8 = self->usual.id == FORMAT_FP8;
    if (is_fp8 && (source->quantizer || source->gguf || quantization_of_experts(source->root)))
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "fp8 is made from floats in safetensors; use this checkpoint as it is, or "
                         "quantize the model's float checkpoint");
    for (size_t i = 0; i < source->entry_count; i++)
        if (format_is_quantized(source->entries[i].format) &&
            (source->entries[i].format.id == FORMAT_FP8) != is_fp8)
            return error_set(error, INGLE_ERROR_ARGUMENT,
                             "%.120s would be %s, but a checkpoint has fp8 only with --format fp8, "
                             "whose rules may give only fp8 or none",
                             source->entries[i].path, format_name(source->entries[i].format));
    return true;
}

/* A layer that is in the shards has been mirrored with them. */
static bool keep_separate_mtp(job *self, ingle_error *error) {
    return !file_exists_in(self->model.folder, MODEL_MTP_FILE) ||
           mtp_keep(&self->mtp, &self->model, &(ingle_model_options){.quantize = "none"}, false,
                    self->folder.draft, self->tool.tools.workers, self->progress, error);
}

static bool write_fp8(job *self, ingle_quantize_report *result, ingle_error *error) {
    const model_network *network = self->model.network;
    checkpoint *source = network->source;
    memcpy(result->note, network->info.quantize_note, sizeof result->note);
    for (size_t i = 0; !*result->note && i < source->entry_count; i++)
        if (source->entries[i].is_free && !format_is_quantized(source->entries[i].format))
            snprintf(result->note, sizeof result->note,
                     "blocks of %d do not divide %.120s, so matrices of its shape stay floats",
                     block_fp8_side(source), source->entries[i].path);
    if (!algebra_open(&self->tool.tools, self->loading.threads, error) ||
        !folder_copy_text(&self->folder, self->model.folder, error) ||
        !mirror_tensors(source, error) ||
        !shards_open(&self->output, source, true, self->folder.draft, error) ||
        !shards_finish(&self->output, self->tool.tools.workers, self->progress, error))
        return false;
    double weights = 0;
    for (size_t i = 0; i < source->entry_count; i++) {
        weights += (double)source->entries[i].values->rows * source->entries[i].values->columns;
        if (string_ends_with(source->entries[i].path, ".gate_up_proj"))
            snprintf(result->note, sizeof result->note,
                     "transformers reads no FP8 for experts that are one tensor, so they stay "
                     "floats; --quantize fp8 rounds them while loading");
    }
    result->bytes = self->output.bytes;
    result->bits_per_weight = 8 * (double)result->bytes / weights;
    if (!folder_write_mirror_config(&self->folder, source, error) ||
        !keep_separate_mtp(self, error))
        return false;
    result->bytes += self->mtp.bytes;
    if (!*result->note)
        memcpy(result->note, self->mtp.note, sizeof result->note);
    return true;
}

static bool write_all(job *self, ingle_quantize_report *result, ingle_error *error) {
    if (self->usual.id == FORMAT_FP8)
        return write_fp8(self, result, error);
    if ((self->options.rotates && !rotate(self, error)) || !write_checkpoint(self, error))
        return false;
    fill_report(self, result);
    return true;
}

bool ingle_quantize(const char *name, const char *folder, const ingle_model_options *loading,
                    const ingle_quantize_options *options, ingle_quantize_report *result,
                    ingle_error *error) {
    job self = {0};
    ingle_quantize_report written = {0};
    if (loading)
        self.loading = *loading;
    if (options)
        self.options = *options;
    self.caller.to = (reporter){self.options.on_progress, self.options.user};
    self.progress = relay_reporter(&self.caller);
    unsigned flags = SUBJECT_ONLY_PLANS | (is_calibrated(&self.options) ? SUBJECT_TEXT : 0);
    bool ok = accept_model_options(&self.loading, error) && check_options(&self, error) &&
              folder_choose(&self.folder, folder, self.options.overwrite, error) &&
              subject_open(&self.model, name, &self.loading, flags, error) &&
              check_formats(&self, error) && report(self.progress, "Preparing", 0, 1, error);
    self.has_codes = ok && self.model.network->source->quantization.object;
    if (ok)
        folder_sweep(&self.folder, self.model.folder, &self.loading);
    ok = ok && folder_begin(&self.folder, self.model.folder, error) &&
         write_all(&self, &written, error) && report_again(self.progress, error);
    ok = subject_check_files(&self.model, error) && ok && folder_commit(&self.folder, error);
    if (ok && result)
        *result = written;
    shards_close(&self.output);
    folder_discard(&self.folder);
    feedback_free(&self.tool.head_inputs);
    algebra_close(&self.tool.tools);
    corpus_free(&self.text);
    corpus_free(&self.survey);
    subject_close(&self.model);
    model_close(self.mtp.network);
    return ok;
}
