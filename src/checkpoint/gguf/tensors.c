/* Binding a GGUF model's tensors, with views that undo what conversion did to their rows. */
#include "base/memory.h"
#include "checkpoint/ggml.h"
#include "checkpoint/gguf/names.h"
#include "checkpoint/gguf/projector.h"
#include "checkpoint/names.h"
#include "checkpoint/views.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

/* What is asked for: `stack` times `rows` rows of `width` items. */
typedef struct request {
    checkpoint *source;
    gguf_origin origin;
    tensor_shape shape;
    bool is_matrix;
    int32_t stack, rows, width;
    int32_t stored_rows; /* in place of `rows`, in a fused tensor */
} request;

/* A vector is a weight of one column, so there each of the request's rows is several. */
static int32_t unit(const request *asked) {
    return asked->is_matrix ? 1 : asked->width;
}

/* ---- Checking -------------------------------------------------------------------------------- */

static void refuse_shape(const request *asked) {
    const gguf_tensor *found = asked->origin.entry->tensor;
    buffer text = {0};
    for (int32_t i = 0; i < found->rank; i++)
        buffer_add_format(&text, "%s%" PRIu64, i ? ", " : "", found->shape[i]);
    buffer_add_format(&text, "], but the metadata imply %s[",
                      asked->origin.share == ALL_ROWS ? "" : "that it holds ");
    for (int32_t i = shape_rank(asked->shape); i-- > 0;)
        buffer_add_format(&text, "%d%s", asked->shape.sizes[i], i ? ", " : "");
    fault_set(&asked->source->fault, INGLE_ERROR_FORMAT,
              "tensor %s has the shape [%s]" GGUF_MISCONVERTED, found->name, buffer_string(&text));
    buffer_free(&text);
}

static bool interleaves(const request *asked) {
    return asked->origin.way == STORED_BY_EXPERT && asked->source->gguf->interleaves_experts;
}

/* That the shares of a fused tensor add up is seen once all are taken. */
static bool check_shape(request *asked) {
    gguf_entry *entry = asked->origin.entry;
    const uint64_t *shape = entry->tensor->shape;
    uint64_t each = (uint64_t)asked->stack * (uint64_t)asked->width, wanted = (uint64_t)asked->rows;
    uint64_t items = gguf_entry_items(entry), rows = items / each;
    row_share share = asked->origin.share;
    bool fits =
        items % each == 0 && items / (asked->is_matrix ? (uint64_t)asked->width : 1) <= INT32_MAX;
    if (asked->is_matrix)
        fits &= shape[0] == (uint64_t)asked->width && shape[1] == rows;
    fits &= share == ALL_ROWS ? rows == wanted
            : asked->origin.way == STORED_BY_EXPERT
                ? rows == 2 * wanted
                : rows >= (share == MIDDLE_ROWS ? 2 : 1) * wanted;
    if (!fits)
        refuse_shape(asked);
    asked->stored_rows = (int32_t)rows;
    entry->taken += each * wanted;
    return fits;
}

/* The scale comes first, and then the codes in order. */
static void split_ollama_mxfp4(const uint8_t *block, row_draft draft) {
    *draft.scales = *block;
    format_unpack_codes(block + 1, 4, 32, draft.values);
}

static const ggml_layout *find_layout(const request *asked) {
    static const ggml_layout ollama_mxfp4 = {
        GGUF_OLLAMA_MXFP4, {FLOAT_BF16, FORMAT_MXFP4, 32}, split_ollama_mxfp4};
    const gguf_tensor *found = asked->origin.entry->tensor;
    const ggml_layout *layout =
        found->type == GGUF_OLLAMA_MXFP4 ? &ollama_mxfp4 : ggml_layout_find(found->type);
    if (layout && (asked->is_matrix || !format_is_quantized(layout->format)))
        return layout;
    char number[32];
    snprintf(number, sizeof number, "number %" PRIu32, found->type);
    const gguf_type *type = gguf_type_of(found->type);
    fault_set(&asked->source->fault, INGLE_ERROR_UNSUPPORTED,
              "tensor %s has the type %s, which is not supported%s; use another quantization of "
              "the model, such as Q4_K_M",
              found->name, type ? type->name : number, layout ? " for a vector" : "");
    return NULL;
}

static bool find(request *asked, const char *name) {
    const gguf_origin *origin = &asked->origin;
    asked->origin = gguf_find_origin(asked->source->gguf, name);
    if (origin->entry || origin->way == STORED_UNLESS_ONES)
        return checkpoint_ok(asked->source);
    char layer[32] = "";
    if (origin->layer >= 0)
        snprintf(layer, sizeof layer, "blk.%d.", origin->layer);
    fault_set(&asked->source->fault, INGLE_ERROR_FORMAT, "tensor %s%s is missing" GGUF_MISCONVERTED,
              layer, origin->name);
    return false;
}

/* ---- Tensors as they are stored -------------------------------------------------------------- */

static bool takes_factors(const gguf_entry *entry) {
    const ggml_layout *layout = entry ? ggml_layout_find(entry->tensor->type) : NULL;
    return layout && (layout->format.id == FORMAT_NVFP4 || layout->format.id == FORMAT_FP8);
}

/* For each row, from a tensor that has one for each matrix of the stack. NULL if there is none. */
static const float *read_factors(const request *asked) {
    checkpoint *source = asked->source;
    const gguf_origin *origin = &asked->origin;
    char name[sizeof origin->name + sizeof "scale"];
    snprintf(name, sizeof name, "%.*sscale", (int)(strlen(origin->name) - strlen("weight")),
             origin->name);
    gguf_entry *entry = gguf_parts_find(&source->gguf->parts, origin->layer, name);
    if (!entry || !takes_factors(origin->entry))
        return NULL;
    bool reads = source->gguf->reads_data;
    size_t count = gguf_entry_items(entry) == 1 ? 1 : (size_t)asked->stack;
    size_t rows = (size_t)asked->stack * (size_t)asked->stored_rows;
    float *factors = checkpoint_allocate(source, reads ? rows : 1, sizeof *factors);
    entry->taken = count;
    if (!factors || !reads)
        return factors;
    if (!gguf_entry_read_floats(entry, count, factors))
        fault_set(&source->fault, INGLE_ERROR_FORMAT,
                  "tensor %s is not one float for each matrix" GGUF_MISCONVERTED,
                  entry->tensor->name);
    for (size_t row = rows; row-- > 0;)
        factors[row] = factors[row / (rows / count)];
    return factors;
}

static const weight *bind_stored(request *asked) {
    checkpoint *source = asked->source;
    const gguf_entry *entry = asked->origin.entry;
    const ggml_layout *layout = find_layout(asked);
    weight *made =
        layout && check_shape(asked) ? checkpoint_allocate(source, 1, sizeof *made) : NULL;
    if (!made)
        return NULL;
    bool reads = source->gguf->reads_data;
    *made = (weight){entry->tensor->name, asked->stack * asked->stored_rows * unit(asked),
                     asked->width / unit(asked), .mapped = reads};
    const uint8_t *place = reads ? ranges_place(&entry->file->ranges, entry->tensor->offset) : NULL;
    if (reads && !place)
        fault_set(&source->fault, INGLE_ERROR_MEMORY, "out of memory");
    if (!ggml_layout_bind(layout, place, asked->is_matrix ? read_factors(asked) : NULL, made))
        fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                  "tensor %s has %d columns, but %s needs a multiple of %d", made->name,
                  made->columns, made->stored_as, ggml_layout_step(layout));
    if (!reads) {
        made->source = WEIGHT_RANDOM;
        made->seed = source->random_matrices++;
    }
    return checkpoint_ok(source) ? made : NULL;
}

/* ---- Undoing the conversion ------------------------------------------------------------------ */

static const weight *take_share(const request *asked, const weight *stored) {
    row_share share = asked->origin.share;
    int32_t run = asked->rows * unit(asked), period = asked->stored_rows * unit(asked);
    int32_t first = share == LAST_ROWS ? period - run : share == MIDDLE_ROWS ? period - 2 * run : 0;
    return view_pick(asked->source, stored,
                     interleaves(asked) ? (row_pattern){1, 2, share == LAST_ROWS}
                                        : (row_pattern){run, period, first});
}

static const weight *unshuffle_heads(const request *asked, const weight *heads) {
    gguf_source *self = asked->source->gguf;
    int32_t size = self->head_size, pairs = self->turned / 2;
    if (self->shuffle == PAIRS_AS_THEY_WERE)
        return heads;
    if (!self->head_order) {
        int32_t *order = checkpoint_allocate(asked->source, (size_t)size, sizeof *order);
        for (int32_t i = 0; order && i < size; i++)
            order[i] = i >= 2 * pairs                         ? i
                       : self->shuffle == PAIRS_MADE_ADJACENT ? i % pairs * 2 + i / pairs
                                                              : i % 2 * pairs + i / 2;
        self->head_order = order;
    }
    return view_pick(asked->source, heads, (row_pattern){size, size, .order = self->head_order});
}

/* Where Hugging Face's value head lies. */
static int32_t tiled_head(const gguf_source *self, int32_t head) {
    int32_t each = self->value_heads / self->key_heads;
    return head % each * self->key_heads + head / each;
}

/* The last rows are value heads of `size` rows each. */
static const weight *untile(const request *asked, const weight *from, int32_t size) {
    checkpoint *source = asked->source;
    const gguf_source *self = source->gguf;
    if (!self->tiles_values)
        return from;
    const weight **parts =
        checkpoint_allocate(source, (size_t)self->value_heads + 1, sizeof *parts);
    if (!parts)
        return NULL;
    int32_t count = 0, before = from->rows - self->value_heads * size;
    if (before)
        parts[count++] = view_pick(source, from, (row_pattern){before, from->rows});
    for (int32_t head = 0; head < self->value_heads; head++)
        parts[count++] = view_pick(
            source, from, (row_pattern){size, from->rows, before + tiled_head(self, head) * size});
    return view_stack(source, parts, count);
}

static const int32_t *value_order(checkpoint *source) {
    gguf_source *self = source->gguf;
    int32_t size = self->value_size, count = self->value_heads * size;
    if (self->tiles_values && !self->value_order) {
        int32_t *order = checkpoint_allocate(source, (size_t)count, sizeof *order);
        for (int32_t i = 0; order && i < count; i++)
            order[tiled_head(self, i / size) * size + i % size] = i;
        self->value_order = order;
    }
    return self->value_order;
}

static const weight *bind(request *asked) {
    const weight *stored = bind_stored(asked);
    const weight *own = stored ? take_share(asked, stored) : NULL;
    stored_way way = asked->origin.way;
    if (own && way == STORED_BY_HEAD)
        return unshuffle_heads(asked, own);
    if (own && way == STORED_VALUES)
        return untile(asked, own, asked->source->gguf->value_size * unit(asked));
    if (own && (way == STORED_VALUE_HEADS || way == STORED_RATES))
        return untile(asked, own, 1);
    return own;
}

void gguf_source_bind_matrix(checkpoint *source, const char *module, tensor_shape shape,
                             weight *matrix) {
    if (source->gguf->is_projector) {
        projector_bind_matrix(source, module, matrix);
        return;
    }
    char name[CHECKPOINT_NAME_BYTES + sizeof ".weight"];
    snprintf(name, sizeof name, "%s.weight", module);
    const int32_t *last = shape.sizes + shape_rank(shape) - 1;
    request asked = {source,   .shape = shape, true, shape_rank(shape) > 2 ? last[-2] : 1,
                     last[-1], last[0]};
    const weight *bound = find(&asked, name) ? bind(&asked) : NULL;
    if (!bound)
        return;
    const char *own_name = matrix->name;
    *matrix = *bound;
    matrix->name = own_name;
    if (asked.origin.way == STORED_VALUE_INPUTS)
        matrix->input_order = value_order(source);
}

/* ---- Vectors --------------------------------------------------------------------------------- */

/* The logarithms of the negated rates, or with NULL, ones. */
static const weight *compute_vector(checkpoint *source, const weight *rates, int32_t count) {
    float *values = checkpoint_allocate(source, (size_t)count, sizeof *values), room[4];
    weight *vector = checkpoint_allocate(source, 1, sizeof *vector);
    if (!vector)
        return NULL;
    for (int32_t i = 0; i < count; i++) {
        values[i] = 1;
        if (rates)
            values[i] =
                logf(-float_load(rates->format.type, weight_read_row(rates, i, room).values, 0));
    }
    *vector = (weight){"", count, 1, {FLOAT_F32}, WEIGHT_STORED, {(const uint8_t *)values}};
    return vector;
}

/* Gemma 4 keeps its experts' scales where a matrix keeps its factors, and there they are applied.
 */
static bool are_factors(const request *asked) {
    return strcmp(asked->origin.name, "ffn_down_exps.scale") == 0 &&
           takes_factors(gguf_parts_find(&asked->source->gguf->parts, asked->origin.layer,
                                         "ffn_down_exps.weight"));
}

const weight *gguf_source_vector(checkpoint *source, const char *name, tensor_shape shape) {
    if (source->gguf->is_projector)
        return projector_vector(source, name, shape);
    int32_t rank = shape_rank(shape), count = (int32_t)shape_count(shape);
    request asked = {source, .shape = shape, false, 1, shape.sizes[0], count / shape.sizes[0]};
    if (rank == 2) /* biases of experts; filters have three sizes */
        asked = (request){source, .shape = shape, false, shape.sizes[0], shape.sizes[1], 1};
    if (!find(&asked, name))
        return NULL;
    bool is_ones = !asked.origin.entry || are_factors(&asked);
    const weight *vector = is_ones ? NULL : bind(&asked);
    if (!source->gguf->reads_data || !checkpoint_ok(source))
        return NULL;
    return is_ones || asked.origin.way == STORED_RATES ? compute_vector(source, vector, count)
                                                       : vector;
}
