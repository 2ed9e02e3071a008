#include "backend/cuda/sections.h"

#include "base/memory.h"

_Static_assert((int)MAX_SECTIONS >= (int)MATMUL_MAX_PARTS, "each part may need a section");

/* Floats are loaded four at a time, so the results of a gate's values start at such a multiple. */
enum { UNGATED_ALIGNMENT = 4 };

static const int32_t book_numbers[FORMAT_COUNT] = {
    [FORMAT_IQ1_S] = TILES_IQ1,     [FORMAT_IQ1_M] = TILES_IQ1,   [FORMAT_IQ2_XXS] = TILES_IQ2_XXS,
    [FORMAT_IQ2_XS] = TILES_IQ2_XS, [FORMAT_IQ2_S] = TILES_IQ2_S, [FORMAT_IQ3_XXS] = TILES_IQ3_XXS,
    [FORMAT_IQ3_S] = TILES_IQ3_S};

static tile_scaling scaling_of(weight_format format) {
    const format_traits *traits = &format_table[format.id];
    bool is_fine = traits->scales == SCALES_FLOAT && format.type == FLOAT_F32;
    if (traits->scales == SCALES_STEPPED)
        return traits->offset == OFFSET_MINIMUM ? SCALING_MINIMUM : SCALING_STEPPED;
    if (traits->scales == SCALES_E4M3 || traits->scales == SCALES_E4M3_TIMES)
        return SCALING_E4M3;
    if (traits->offset == OFFSET_BIAS) /* the widths that other quantizers give zero points */
        return is_fine && traits->bits % 4 == 0 ? SCALING_CENTERED : SCALING_BIASED;
    return is_fine && traits->codes == CODES_E4M3 ? SCALING_FINE : SCALING_PLAIN;
}

static tile_format tile_format_of(weight_format format) {
    static const tile_levels levels[] = {[CODES_WHOLE] = LEVELS_WHOLE,
                                         [CODES_IQ4] = LEVELS_IQ4,
                                         [CODES_E2M1] = LEVELS_FLOAT,
                                         [CODES_E4M3] = LEVELS_FLOAT};
    const format_traits *traits = &format_table[format.id];
    if (!format_is_quantized(format))
        return (tile_format){LEVELS_FLOAT, 16, SCALING_NONE};
    if (traits->codes == CODES_BOOK)
        return tile_format_at(book_numbers[format.id]);
    return (tile_format){levels[traits->codes], traits->bits, scaling_of(format)};
}

/* With no rows yet. */
static cuda_section section_of(weight_format format) {
    cuda_section section = {.format = tile_format_of(format), .headers = 1};
    for (int32_t i = 0; i < TILE_FORMAT_COUNT; i++) {
        tile_format known = tile_format_at(i);
        if (memcmp(&known, &section.format, sizeof known) == 0)
            section.format_number = i;
    }
    if (format_is_quantized(format) && format.group < header_columns(section.format))
        section.headers = 2;
    section.tile_bytes =
        code_bytes(section.format) + section.headers * header_bytes(section.format);
    section.unit_bytes = unit_bytes(section.format);
    section.book_bytes = book_bytes(section.format);
    return section;
}

static bool are_stored_alike(const matmul_part *first, const matmul_part *second) {
    cuda_section one = section_of(first->matrix->format),
                 other = section_of(second->matrix->format);
    return one.format_number == other.format_number && one.headers == other.headers;
}

/* Results are written in pairs, so only the last section may have an odd number. */
static bool splits_a_pair(const op_matmul *parts, int32_t members) {
    int32_t rows = 0;
    for (int32_t i = 1; parts->epilogue != MATMUL_SWIGLU && i < parts->part_count; i++) {
        rows += parts->parts[i - 1].matrix->rows / members;
        if (rows % 2 && !are_stored_alike(&parts->parts[i - 1], &parts->parts[i]))
            return true;
    }
    return false;
}

static op_matmul parts_of(const op *source, int index) {
    const matmul_part *experts = source->experts.parts;
    if (source->kind == OP_EXPERTS)
        return index ? (op_matmul){{experts[EXPERT_DOWN]}, 1}
                     : (op_matmul){{experts[EXPERT_GATE], experts[EXPERT_UP]}, 2, MATMUL_SWIGLU};
    if (index == 0 && source->kind == OP_MATMUL)
        return source->matmul;
    if (index == 0 && source->kind == OP_HEADS)
        return (op_matmul){{{source->heads.matrix}}, 1};
    if (index == 0 && source->kind == OP_EMBED)
        return (op_matmul){{{source->embed.table}}, 1};
    return (op_matmul){0};
}

sections_plan sections_plan_of(const op *source, int index) {
    int32_t members = source->kind == OP_EXPERTS ? router_experts(&source->experts.router)
                      : source->kind == OP_HEADS ? source->heads.heads
                                                 : 1;
    sections_plan plan = {parts_of(source, index), {.members = members}};
    const op_matmul *parts = &plan.parts;
    cuda_matrix *matrix = &plan.matrix;
    bool as_floats = splits_a_pair(parts, members), gated = parts->epilogue == MATMUL_SWIGLU;
    int32_t all_rows = 0;
    for (int32_t i = 0; i < parts->part_count; i++) {
        const matmul_part *part = &parts->parts[i];
        if (i == 0 || !(as_floats || are_stored_alike(part - 1, part))) {
            cuda_section *fresh = &matrix->sections[matrix->section_count++];
            *fresh = section_of(as_floats ? (weight_format){FLOAT_F16} : part->matrix->format);
            fresh->first_row = gated ? ROUND_UP(all_rows, UNGATED_ALIGNMENT) : all_rows;
            fresh->first_block = matrix->blocks;
        }
        cuda_section *own = &matrix->sections[matrix->section_count - 1];
        plan.places[i] = gated && are_stored_alike(parts->parts, parts->parts + 1)
                             ? (part_place){0, i, 2}
                             : (part_place){matrix->section_count - 1, own->rows, 1};
        own->rows += part->matrix->rows / members;
        all_rows += part->matrix->rows / members;
        matrix->depth = DIV_UP(part->matrix->columns, TILE_COLUMNS);
        matrix->blocks = own->first_block + row_blocks(own->rows);
    }
    return plan;
}

int32_t sections_ungated_floats(const op *source) {
    sections_plan plan = sections_plan_of(source, 0);
    return plan.parts.epilogue == MATMUL_SWIGLU ? 2 * plan.matrix.sections[1].first_row : 0;
}
