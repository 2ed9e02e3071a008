/* Telling from a module's tensors how it is packed, and checking them. */
#include "checkpoint/packed.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "checkpoint/names.h"
#include "checkpoint/packed_names.h"
#include "checkpoint/packed_values.h"
#include "checkpoint/quantizer.h"

#define OWN_CONFIG "use the config.json that came with these weights"

typedef struct binding {
    checkpoint *source;
    quantizer *maker;
    const char *module;
    full_name name;
    int32_t matrices; /* 0 unless it is a stack */
    int32_t rows, columns;
    bool is_transposed;
    packed_module *packed;
    const tensor *used[8];
    size_t used_count;
} binding;

static const tensor *take(binding *self, const char *const *names) {
    const tensor *found = packed_find_any(self->source, self->module, self->matrices, names);
    if (found)
        self->used[self->used_count++] = found;
    return found;
}

static const tensor *take_required(binding *self, const char *const *names) {
    const tensor *found = take(self, names);
    if (!found)
        fault_set(&self->source->fault, INGLE_ERROR_FORMAT,
                  "%s is quantized, but has no %s, so a shard is absent or the checkpoint is "
                  "damaged",
                  self->name.text, *names);
    return found;
}

static const char *suffix_of(const binding *self, const tensor *found) {
    return found->name + strlen(self->name.text);
}

/* `sizes` are those of one matrix. */
static bool require(binding *self, const tensor *found, const char *type, tensor_shape sizes) {
    if (self->matrices)
        sizes = SHAPE(self->matrices, sizes.sizes[0], sizes.sizes[1]);
    return names_require(self->source, self->module, suffix_of(self, found), sizes, type);
}

static void set_plane(binding *self, int which, const tensor *found, plane laid) {
    laid.data = found->data;
    laid.matrix_bytes = found->bytes / (uint64_t)MAX(self->matrices, 1);
    self->packed->planes[which] = laid;
}

static int32_t words_for(int32_t count, int32_t bits) {
    return (int32_t)DIV_UP((int64_t)count * bits, 32);
}

/* ---- Codes ----------------------------------------------------------------------------------- */

/* Of the widths that the settings name, the one that fills the words; or else any. */
static int32_t width_of(const binding *self, const tensor *codes, int32_t axis_from_end) {
    uint64_t words = codes->rank >= axis_from_end ? codes->shape[codes->rank - axis_from_end] : 0;
    int32_t chosen = 4;
    for (int32_t bits = 8; bits >= 2; bits--)
        if (self->maker->widths >> bits & 1) {
            chosen = bits;
            if (words == (uint64_t)words_for(self->columns, bits))
                break;
        }
    return chosen;
}

static void bind_codes(binding *self, const tensor *codes) {
    packed_traits *traits = &self->packed->traits;
    int32_t rows = self->rows, columns = self->columns;
    plane laid = {NULL, self->is_transposed ? PLANE_COLUMNS : PLANE_ROWS, rows, columns, 8, 1, 1};
    const char *type = codes->type;
    if (string_ends_with(codes->name, ".qweight")) {
        laid.layout = self->maker->packing == PACKING_AWQ ? PLANE_AWQ : PLANE_COLUMNS;
        laid.bits = laid.layout == PLANE_AWQ ? 4 : width_of(self, codes, 2);
        laid.unit = 4;
        type = "I32";
        if (self->maker->packing == PACKING_NONE || (laid.layout == PLANE_AWQ && rows % 8))
            fault_set(&self->source->fault, INGLE_ERROR_FORMAT,
                      "tensor %s is not one that %s writes; " OWN_CONFIG, codes->name,
                      self->maker->name);
    } else if (has_type(codes, "I32") && !self->is_transposed) {
        laid.bits = width_of(self, codes, 1);
        laid.unit = 4;
    } else if (has_type(codes, "U8")) {
        laid.bits = 4;
        traits->codes = CODES_E2M1;
    } else if (has_type(codes, "F8_E4M3")) {
        traits->codes = CODES_E4M3;
    } else if (has_type(codes, "I8")) {
        self->packed->is_signed = true;
    } else {
        fault_set(&self->source->fault, INGLE_ERROR_UNSUPPORTED,
                  "tensor %s has the type %.20s, which is not supported beside a scale; use a "
                  "checkpoint whose weights are compressed, to E4M3, E2M1 or integers",
                  codes->name, codes->type);
    }
    traits->bits = laid.bits;
    int32_t units = (int32_t)DIV_UP((int64_t)columns * laid.bits, 8 * laid.unit);
    require(self, codes, type,
            laid.layout == PLANE_AWQ    ? SHAPE(columns, words_for(rows, 4))
            : laid.layout == PLANE_ROWS ? SHAPE(rows, units)
                                        : SHAPE(units, rows));
    set_plane(self, PACKED_CODES, codes, laid);
}

/* ---- Scales ---------------------------------------------------------------------------------- */

typedef struct grid {
    uint64_t rows, columns; /* both 0 if the tensor has no such form */
    bool is_list, is_swapped, is_shared;
} grid;

/* A tensor of scales, for one matrix: a scalar, a list by rows, or a table. */
static grid grid_of(const binding *self, const tensor *found) {
    const uint64_t *sizes = found->shape;
    int32_t rank = found->rank;
    grid form = {.is_shared = self->matrices && (!rank || *sizes != (uint64_t)self->matrices)};
    if (self->matrices && !form.is_shared) {
        sizes++;
        rank--;
    }
    if (rank == 4 && sizes[1] == 1 && sizes[3] == 1) /* ModelOpt's blocks */
        form = (grid){sizes[0], sizes[2], .is_shared = form.is_shared};
    else if (rank <= 2)
        form =
            (grid){rank ? sizes[0] : 1, rank == 2 ? sizes[1] : 1, rank < 2, false, form.is_shared};
    /* Beside transposed codes, a column of one scale for each row may yet be the right way up. */
    if (self->packed->planes[PACKED_CODES].layout != PLANE_ROWS && !form.is_list &&
        (form.columns != 1 || form.rows != (uint64_t)self->rows))
        form = (grid){form.columns, form.rows, false, true, form.is_shared};
    return form.is_shared && (form.rows != 1 || form.columns != 1) ? (grid){0} : form;
}

/* Of the sizes, one that cuts `total` into `count` blocks, of which the last may be short; or 0. */
static int32_t block_size(const size_list *sizes, int32_t total, uint64_t count) {
    for (size_t i = 0; i < sizes->count; i++)
        if (count == (uint64_t)DIV_UP((int64_t)total, sizes->items[i]))
            return sizes->items[i];
    return 0;
}

static int32_t height_of(const binding *self, grid form, bool may_be_whole) {
    bool is_fused = string_ends_with(self->module, "gate_up_proj") && !self->is_transposed;
    return form.rows == (uint64_t)self->rows            ? 1
           : form.rows == 1 && may_be_whole             ? self->rows
           : form.rows == 2 && form.is_list && is_fused ? self->rows / 2
           : form.is_list                               ? 0
                          : block_size(&self->maker->heights, self->rows, form.rows);
}

static void refuse_grid(binding *self, const tensor *found) {
    buffer shape = {0};
    for (int32_t i = 0; i < found->rank; i++)
        buffer_add_format(&shape, "%s%llu", i ? ", " : "", (unsigned long long)found->shape[i]);
    fault_set(&self->source->fault, INGLE_ERROR_FORMAT,
              "tensor %s has the shape [%s], which fits none of the groups or blocks that "
              "config.json names, in a matrix of [%d, %d]; " OWN_CONFIG,
              found->name, buffer_string(&shape), self->rows, self->columns);
    buffer_free(&shape);
}

static bool set_scales(binding *self, int which, const tensor *found, grid form, int32_t height,
                       packed_traits traits) {
    int32_t bytes = traits.scales == SCALES_FLOAT ? (int32_t)float_bytes(traits.type) : 1;
    if (!height || !traits.group)
        refuse_grid(self, found);
    if (!checkpoint_ok(self->source))
        return false;
    set_plane(self, which, found,
              (plane){NULL, form.is_swapped ? PLANE_COLUMNS : PLANE_ROWS, (int32_t)form.rows,
                      (int32_t)form.columns, 8 * bytes, bytes, height});
    if (form.is_shared)
        self->packed->planes[which].matrix_bytes = 0;
    return packed_check_scales(self->source, found, traits, self->packed->divides);
}

static void read_scale_type(binding *self, const tensor *scales, packed_traits *traits) {
    traits->type = has_type(scales, "F16")    ? FLOAT_F16
                   : has_type(scales, "BF16") ? FLOAT_BF16
                                              : FLOAT_F32;
    if (traits->codes != CODES_WHOLE && (has_type(scales, "U8") || has_type(scales, "F8_E8M0")))
        traits->scales = SCALES_E8M0;
    else if (traits->codes == CODES_E2M1 && has_type(scales, "F8_E4M3"))
        traits->scales = SCALES_E4M3;
    else if (traits->codes == CODES_E2M1 || !is_floats(scales))
        fault_set(&self->source->fault, INGLE_ERROR_UNSUPPORTED,
                  "tensor %s has the type %.20s, which is not supported for the scales of %.20s "
                  "weights",
                  scales->name, scales->type, self->used[0]->type);
}

static bool bind_scales(binding *self) {
    packed_traits *traits = &self->packed->traits;
    const tensor *scales = take_required(self, SCALE_NAMES);
    if (!scales)
        return false;
    read_scale_type(self, scales, traits);
    grid form = grid_of(self, scales);
    size_list own = {{traits->scales == SCALES_E4M3 ? 16 : 32}, traits->scales != SCALES_FLOAT};
    traits->group = block_size(&own, self->columns, form.columns);
    if (!traits->group)
        traits->group = block_size(&self->maker->groups, self->columns, form.columns);
    bool may_be_whole = self->maker->has_whole_rows && form.columns == 1;
    if (!traits->group && may_be_whole)
        traits->group = self->columns;
    traits->group = MIN(traits->group, self->columns);
    return set_scales(self, PACKED_SCALES, scales, form, height_of(self, form, may_be_whole),
                      *traits);
}

static void bind_global_scale(binding *self) {
    const tensor *global = take_required(self, NAMES("weight_global_scale", "weight_scale_2"));
    if (!global)
        return;
    grid form = grid_of(self, global);
    packed_traits traits = {.group = form.columns == 1};
    read_scale_type(self, global, &traits);
    self->packed->global_type = traits.type;
    self->packed->divides = string_ends_with(global->name, "global_scale");
    set_scales(self, PACKED_GLOBAL, global, form, height_of(self, form, true), traits);
}

/* ---- Zero points ----------------------------------------------------------------------------- */

/* GPTQ's and AWQ's. */
static void bind_zeros_across(binding *self, const tensor *zeros) {
    packed_module *packed = self->packed;
    int32_t bits = packed->traits.bits, groups = packed->planes[PACKED_SCALES].items;
    bool is_awq = self->maker->packing == PACKING_AWQ;
    packed->zero_step = self->maker->packing == PACKING_GPTQ;
    packed->zero_mask = self->maker->zeros_wrap ? (1 << bits) - 1 : -1;
    require(self, zeros, "I32", SHAPE(groups, words_for(self->rows, bits)));
    set_plane(self, PACKED_ZEROS, zeros,
              (plane){NULL, is_awq ? PLANE_AWQ : PLANE_ACROSS, self->rows, groups, bits, 4, 1});
}

/* Those of compressed-tensors: packed, or signed and in the shape of the scales. */
static void bind_zero_points(binding *self, const tensor *zeros) {
    packed_module *packed = self->packed;
    plane laid = packed->planes[PACKED_SCALES];
    int32_t bits = packed->traits.bits;
    packed->zero_mask = 0xFF;
    if (has_type(zeros, "I8")) {
        grid form = grid_of(self, zeros), wanted = grid_of(self, self->used[1]);
        if (form.rows != wanted.rows || form.columns != wanted.columns ||
            form.is_swapped != wanted.is_swapped || form.is_shared != wanted.is_shared)
            refuse_grid(self, zeros);
        packed->zero_step = 1 << (bits - 1);
        packed->planes[PACKED_ZEROS] =
            (plane){zeros->data, laid.layout, laid.rows,   laid.items,
                    8,           1,           laid.height, laid.matrix_bytes / (uint64_t)laid.unit};
    } else {
        require(self, zeros, "I32", SHAPE(words_for(self->rows, bits), laid.items));
        set_plane(self, PACKED_ZEROS, zeros,
                  (plane){NULL, PLANE_DOWN, self->rows, laid.items, bits, 4, 1});
    }
}

/* Symmetric codes often come with zero points all the same. */
static bool are_centered(const binding *self, const tensor *zeros) {
    const packed_module *packed = self->packed;
    int32_t bits = packed->planes[PACKED_ZEROS].bits;
    int32_t stored = (1 << (packed->traits.bits - 1)) - packed->zero_step;
    if (!self->maker->has_symmetric || bits % 4)
        return false;
    return self->source->only_sizes ||
           packed_is_filled_with(zeros, (uint8_t)(bits == 4 ? stored * 0x11 : stored));
}

static void bind_zeros(binding *self) {
    packed_module *packed = self->packed;
    bool is_across = string_ends_with(self->used[0]->name, ".qweight");
    bool is_whole = packed->traits.codes == CODES_WHOLE;
    bool is_required = is_across
                           ? self->maker->packing != PACKING_AWQ || !self->maker->has_symmetric
                           : is_whole && !self->maker->has_symmetric;
    const tensor *zeros = (is_required ? take_required : take)(
        self, NAMES(is_across ? "qzeros" : "weight_zero_point"));
    if (!zeros)
        return;
    if (!is_whole) {
        if (!self->source->only_sizes && !packed_is_filled_with(zeros, 0))
            fault_set(&self->source->fault, INGLE_ERROR_UNSUPPORTED,
                      "tensor %s gives floats a zero point, which is not supported", zeros->name);
        return;
    }
    (is_across ? bind_zeros_across : bind_zero_points)(self, zeros);
    packed->traits.has_zeros = checkpoint_ok(self->source) && !are_centered(self, zeros);
    if (!packed->traits.has_zeros)
        packed->planes[PACKED_ZEROS] = (plane){0};
}

/* ---- The rest -------------------------------------------------------------------------------- */

static void bind_order(binding *self) {
    const quantizer *maker = self->maker;
    packed_traits traits = self->packed->traits;
    bool is_required = maker->is_all_ordered && traits.group < self->columns;
    const tensor *groups =
        (is_required ? take_required : take)(self, NAMES("g_idx", "weight_g_idx"));
    if (groups && require(self, groups, "I32", SHAPE(self->columns)) &&
        (maker->has_ordered || !self->source->only_sizes))
        self->packed->order = packed_read_order(self->source, groups, self->columns, traits.group);
}

static void bind_all(binding *self, const tensor *codes) {
    checkpoint *source = self->source;
    self->used[self->used_count++] = codes;
    /* First, as such a module's other tensors differ too. */
    packed_refuse_unused(source, self->module, self->used, self->used_count, "pre_quant_scale");
    bind_codes(self, codes);
    if (!checkpoint_ok(source) || !bind_scales(self))
        return;
    if (self->packed->traits.scales == SCALES_E4M3)
        bind_global_scale(self);
    bind_zeros(self);
    bind_order(self);
    const tensor *shape = take(self, NAMES("weight_shape"));
    if (shape && !self->matrices)
        packed_check_shape(source, shape, self->rows, self->columns);
    packed_refuse_unused(source, self->module, self->used, self->used_count, "");
}

weight *packed_bind(checkpoint *source, const char *module, tensor_shape shape,
                    bool is_transposed) {
    int32_t rank = shape_rank(shape);
    binding self = {source,
                    source->quantizer,
                    module,
                    names_in_full(source, module),
                    rank > 2 ? shape.sizes[0] : 0,
                    shape.sizes[rank - 2],
                    shape.sizes[rank - 1],
                    is_transposed};
    if (!source->quantizer)
        fault_set(&source->fault, INGLE_ERROR_FORMAT,
                  "%s is quantized, but config.json has no \"quantization_config\"; " OWN_CONFIG,
                  self.name.text);
    size_t name_bytes = strlen(self.name.text) + 1;
    char *name = checkpoint_allocate(source, name_bytes, 1);
    self.packed = checkpoint_allocate(source, 1, sizeof *self.packed);
    weight *matrix = checkpoint_allocate(source, 1, sizeof *matrix);
    if (!matrix)
        return NULL;
    *matrix = (weight){memcpy(name, self.name.text, name_bytes), MAX(self.matrices, 1) * self.rows,
                       self.columns};
    self.packed->rows = self.rows;
    bind_all(&self, packed_find(source, module));
    if (checkpoint_ok(source))
        packed_attach(source, self.packed, matrix);
    return checkpoint_ok(source) ? matrix : NULL;
}
