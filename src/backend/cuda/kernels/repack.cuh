/* Writes a row of tiles, from any source that has the methods of repack.cu's source_row. */
#pragma once

#include "backend/cuda/kernels/places.cuh"
#include "backend/cuda/kernels/repack_arguments.h"

/* A warp's work on one row. The tiles must start as zeros. */
template <class Source> struct row_writer {
    const cuda_repack &job;
    const cuda_section &section;
    const Source &source;
    int row;

    DEVICE weight_place place(int column) const {
        return {section, job.target.depth, row, column};
    }

    /* The largest number that a group would store, were the row not scaled. */
    DEVICE float group_peak(int column) const {
        const int kinds = unit_kinds(section.format);
        const float scale =
            fmaxf(fabsf(source.scale(column)), kinds ? fabsf(source.unit(column, 0)) : 0);
        return fmaxf(
            scale / level_unit(section.format, row),
            fabsf(kinds == 2 ? source.unit(column, 1) / SUBNORMAL_UNIT : source.bias(column)));
    }

    /* What the row is multiplied by: the power of two that brings its largest number to
     * [2^14, 2^15). One f32 scale that serves a whole row becomes 2^14, and so is not rounded. */
    DEVICE float magnification() const {
        if (section.format.scaling == SCALING_E4M3)
            return E4M3_MAGNIFICATION;
        const bool floats = section.format.scaling == SCALING_NONE;
        const int step = floats ? 1 : job.format.group;
        float peak = 0;
#pragma unroll 1
        for (int column = lane_id() * step; column < job.columns; column += 32 * step)
            peak = fmaxf(peak, floats ? fabsf(source.value(column)) : group_peak(column));
        const int bits = __float_as_int(reduce_lanes(peak, highest_of()));
        const bool is_rounded = section.format.scaling == SCALING_PLAIN &&
                                job.format.scales == SCALES_FLOAT && job.format.type == FLOAT_F32;
        const float mantissa = is_rounded ? __int_as_float((bits & 0x7FFFFF) | 127 << 23) : 1;
        return ldexpf(1, max(min(14 + 127 - (bits >> 23), 100), -100)) / mantissa;
    }

    /* One plane's bits of the 16 weights of the row that a lane of a tile owns, from `first` on. */
    DEVICE void write_plane(int first, bool high, float factor) const {
        const int below = high ? low_plane(section.format.bits) : 0;
        uint32_t *word = place(first).code(high).word, bits = 0;
#pragma unroll 1
        for (int column = first; column < min((first | (TILE_COLUMNS - 1)) + 1, job.columns);
             column += column % 2 ? 7 : 1) {
            const bit_field field = place(column).code(high);
            const uint32_t code = section.format.bits == 16
                                      ? __half_as_ushort(source.value(column) * factor)
                                      : source.code(column);
            if (field.word != word) /* which the next row shares */
                atomicOr(word, bits), word = field.word, bits = 0;
            bits |= (code >> below & field.mask()) << field.shift;
        }
        atomicOr(word, bits);
    }

    DEVICE void write_octet(int first) const {
        const codebook_fields &fields = source.fields(first);
        const int size = book_entry_levels(section.format);
        for (int column = first; column < first + 8; column += size) {
            const uint32_t index = fields.indices[column % SUPER_COLUMNS / size];
            place(column).code(false).write(index);
            place(column).code(true).write(index >> 8);
        }
        const uint32_t signs = fields.signs[first % SUPER_COLUMNS / 8];
#pragma unroll 1
        for (int i = 0; i < (section.format.levels == LEVELS_NUDGED ? 1 : 8); i++)
            place(first + i).sign().write(signs >> i);
    }

    DEVICE void write_counts(int column, float factor) const {
        const tile_format format = section.format;
        const weight_place own = place(column);
        own.count(0).write((source.count(column, 0) - count_offset(format)) / count_factor(format));
        if (format.scaling == SCALING_MINIMUM)
            own.count(1).write(source.count(column, 1));
        for (int kind = 0; column % SUPER_COLUMNS == 0 && kind < unit_kinds(format); kind++)
            *own.unit(kind) = source.unit(column, kind) * factor /
                              (kind ? SUBNORMAL_UNIT : level_unit(format, row));
    }

    DEVICE void write_scale(int column, float factor) const {
        const tile_format format = section.format;
        half *stored = place(column).scale();
        const float scale = source.scale(column) * factor, bias = source.bias(column) * factor;
        const float wide = scale / level_unit(format, row);
        stored[0] = wide;
        if (format.scaling == SCALING_FINE)
            stored[2] = wide - (float)(half)wide;
        else if (format.scaling != SCALING_PLAIN)
            stored[2] = bias + scale * level_center(format);
        if (job.target.table_biases)
            *table_bias(job.target, row, column) = bias;
    }
};
