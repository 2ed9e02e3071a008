#include "quantize/budget.h"

#include "base/memory.h"
#include "quantize/shards.h"

#include <math.h>

enum { SAMPLED_ROWS = 64, GROUPS = 3, WIDTHS = 6, OPTIONS = GROUPS * WIDTHS };
static const int32_t groups[GROUPS] = {64, 32, 128};
static const format_id widths[WIDTHS] = {FORMAT_AFFINE4, FORMAT_AFFINE2, FORMAT_AFFINE3,
                                         FORMAT_AFFINE5, FORMAT_AFFINE6, FORMAT_AFFINE8};

/* Is floats if the entry cannot take it. The first that it can take is the one that is probed. */
static weight_format option_format(budget plan, const checkpoint_entry *entry, int option) {
    int32_t group = groups[option % GROUPS];
    bool fits = entry->is_free && entry->values->columns % group == 0 &&
                (!plan.group || plan.group == group);
    return (weight_format){entry->values->format.type,
                           fits ? widths[option / GROUPS] : FORMAT_FLOATS, group};
}

static bool is_counted(const checkpoint_entry *entry) {
    return entry->is_matrix && !entry->is_encoder;
}

static double bits_in(const checkpoint_entry *entry, weight_format format) {
    weight sized = *entry->values;
    sized.format = format;
    return is_counted(entry) ? 8 * (double)weight_bytes(&sized) : 0;
}

static double weight_count(const checkpoint *source) {
    double count = 0;
    for (const checkpoint_entry *at = source->entries; at < source->entries + source->entry_count;
         at++)
        count += is_counted(at) ? (double)at->values->rows * at->values->columns : 0;
    return count;
}

static double total_bits(const checkpoint *source) {
    double bits = 0;
    for (size_t i = 0; i < source->entry_count; i++)
        bits += bits_in(&source->entries[i], source->entries[i].format);
    return bits;
}

double budget_bits_per_weight(const checkpoint *source) {
    return total_bits(source) / weight_count(source);
}

static void take_smallest(budget plan) {
    for (size_t i = 0; i < plan.source->entry_count; i++) {
        checkpoint_entry *entry = &plan.source->entries[i];
        for (int option = 0; option < OPTIONS; option++) {
            weight_format format = option_format(plan, entry, option);
            if (format_is_quantized(format) &&
                bits_in(entry, format) < bits_in(entry, entry->format))
                entry->format = format;
        }
    }
}

bool budget_begin(budget plan, ingle_error *error) {
    take_smallest(plan);
    double least = budget_bits_per_weight(plan.source);
    for (size_t i = 0; i < plan.source->entry_count; i++)
        for (int option = GROUPS; option-- > 0;) {
            weight_format format = option_format(plan, &plan.source->entries[i], option);
            if (format_is_quantized(format))
                plan.source->entries[i].format = format;
        }
    return plan.bits >= least ||
           error_set(error, INGLE_ERROR_ARGUMENT,
                     "%g bits a weight is too few: with scales, biases and any rules, this model "
                     "takes at least %.3f",
                     plan.bits, ceil(least * 1000) / 1000);
}

/* ---- Spending -------------------------------------------------------------------------------- */

/* The mean square of a format's step, which is what its rounding error goes by. */
static double step_energy(const weight *matrix, weight_format format, float *values,
                          void *scratch) {
    int32_t rows = MIN(matrix->rows, SAMPLED_ROWS);
    double total = 1e-30, top = (1 << format_bits(format)) - 1;
    for (int32_t i = 0; i < rows; i++) {
        weight_read_floats(matrix, (int32_t)((int64_t)i * matrix->rows / rows), scratch, values);
        for (const float *at = values; at < values + matrix->columns; at += format.group) {
            float low = *at, high = *at;
            for (int32_t j = 1; j < format.group; j++) {
                low = MIN(low, at[j]);
                high = MAX(high, at[j]);
            }
            total += (double)(high - low) * (high - low);
        }
    }
    return total * format.group / (top * top);
}

/* What each option would cost. */
typedef struct forecast {
    double costs[OPTIONS];
} forecast;

static bool foresee(budget plan, const checkpoint_entry *entry, double cost, forecast *result) {
    float *values = mem_array((size_t)entry->values->columns, sizeof *values);
    void *scratch = mem_array(weight_scratch_bytes(entry->values), 1);
    bool ok = values && scratch;
    double probed = ok ? step_energy(entry->values, entry->format, values, scratch) : 1;
    for (int option = 0; ok && option < OPTIONS; option++) {
        weight_format format = option_format(plan, entry, option);
        if (format_is_quantized(format))
            result->costs[option] =
                MAX(cost, 1e-12) * step_energy(entry->values, format, values, scratch) / probed;
    }
    free(values);
    free(scratch);
    weight_forget_rows(entry->values, 0, entry->values->rows);
    return ok;
}

static double present_cost(budget plan, const checkpoint_entry *entry, const forecast *own) {
    for (int option = 0; option < OPTIONS; option++)
        if (formats_equal(option_format(plan, entry, option), entry->format))
            return own->costs[option];
    return 0;
}

/* Makes the change that saves the most for each bit, of those that fit. */
static bool take_best_step(budget plan, const forecast *forecasts, double *spare_bits) {
    checkpoint_entry *chosen = NULL;
    weight_format best = {0};
    double best_rate = 0;
    for (size_t i = 0; i < plan.source->entry_count; i++) {
        checkpoint_entry *entry = &plan.source->entries[i];
        double cost = present_cost(plan, entry, &forecasts[i]);
        for (int option = 0; cost > 0 && option < OPTIONS; option++) {
            weight_format format = option_format(plan, entry, option);
            double more = bits_in(entry, format) - bits_in(entry, entry->format);
            double rate = (cost - forecasts[i].costs[option]) / MAX(more, 1);
            if (format_is_quantized(format) && more <= *spare_bits && rate > best_rate) {
                chosen = entry;
                best = format;
                best_rate = rate;
            }
        }
    }
    if (!chosen)
        return false;
    *spare_bits -= bits_in(chosen, best) - bits_in(chosen, chosen->format);
    chosen->format = best;
    return true;
}

bool budget_spend(budget plan, const double *costs, ingle_error *error) {
    forecast *forecasts = mem_array(plan.source->entry_count, sizeof *forecasts);
    bool ok = forecasts != NULL;
    for (size_t i = 0; ok && i < plan.source->entry_count; i++)
        ok = isnan(costs[i]) || foresee(plan, &plan.source->entries[i], costs[i], &forecasts[i]);
    take_smallest(plan);
    double spare_bits = plan.bits * weight_count(plan.source) - total_bits(plan.source);
    while (ok && take_best_step(plan, forecasts, &spare_bits))
        continue;
    free(forecasts);
    return ok || error_memory(error);
}
