/* The inner loops of the CPU back end, and the layouts that they read. One source, under kernels/,
 * is compiled for each instruction set.
 *
 * Within one table, a row's result never depends on the rows beside it or on the size of its tile:
 * a vector's lanes own different outputs, and each sum runs in one fixed order. */
#pragma once

#include "backend/cpu/runs.h"
#include "program/program.h"

/* ---- Matmuls ------------------------------------------------------------------------------------
 *
 * Weights lie in panels of `panel_rows` rows, so that a panel is one stream through memory.
 *
 *   floats        [column][panel_rows], with columns padded to whole blocks
 *   shorts        for each span: float scales[panel_rows], then int16 [pair][panel_rows][2]
 *   affine        for each group: scales[panel_rows], biases[panel_rows], then its blocks
 *   small floats  for each four groups: scales as uint8 [panel_rows][4], then their blocks
 *   scaled-nvfp4  the same, after float factors[panel_rows]
 *   fp8           for each group: float scales[panel_rows], then its blocks
 *   in runs       every other format: see runs.h
 *   a block       32 columns, as uint32 [bits][panel_rows]; for E4M3, as uint8 [16][panel_rows][2]
 *
 * A block is 8 units of 4 columns. Byte i of a row's words, taken in turn, is one string of bits,
 * lowest first, which holds column i of each unit. At 3, 5 and 6 bits some units span two words.
 *
 * Inputs lie in tiles of a few tokens, in the form that the weights ask for.
 *
 *   floats        [block][token][32]
 *   shorts        for each span: float scales[token], then int16 [block][token][32]
 *   int8          for each span of 32 or 64 columns: cpu_span[token], then int8 [block][token][32];
 *                 but with i8mm, two tokens take turns in their 64 bytes, 8 columns at a time.
 *                 Shorter spans go by blocks: cpu_span[span][token], then their block
 */
enum { BLOCK_COLUMNS = 32, BLOCK_UNITS = 8, MAX_PANEL_ROWS = 32, MAX_TILE_TOKENS = 12 };
enum { SCALES_A_WORD = 4 };
enum { STREAM_AHEAD_BYTES = 1024 }; /* that a matmul of a lone tile prefetches */
enum { MAX_BAND_TOKENS = 132 };     /* that a panel in runs can meet at once */

/* Floats that have a group are packed as shorts: 16-bit whole numbers, which some processors
 * multiply twice as fast. No checkpoint has this format. */
enum { SHORT_SPAN = 256 };
#define FORMAT_OF_SHORTS ((weight_format){FLOAT_F32, FORMAT_FLOATS, SHORT_SPAN})

static inline bool format_is_shorts(weight_format format) {
    return format.id == FORMAT_FLOATS && format.group;
}

/* The columns that share a scale in the input; 0 for floats. Wider codes are finer than int8 inputs
 * in spans of 64 would be. E4M3 has too wide a range for whole numbers, and so takes floats. */
static inline int32_t input_span(weight_format format) {
    if (format_table[format.id].codes == CODES_E4M3)
        return 0;
    if (format.id == FORMAT_FLOATS || format.group < 64)
        return format.group;
    return format_bits(format) > 4 || format_has_runs(format) ? 32 : 64;
}

/* How a table wants a format's inputs. Its spans may be shorter than input_span's. */
typedef struct input_form {
    int32_t span;
    bool has_start; /* for panels in runs that have no biases */
    int32_t center; /* of their codes, which `start` takes off again */
    /* A token's scales are whole numbers of one unit, a power of two, in which its sums count too.
     * The tile ends with float units[token]. */
    bool whole_scales;
} input_form;

static inline bool input_forms_equal(input_form a, input_form b) {
    return a.span == b.span && a.has_start == b.has_start && a.center == b.center &&
           a.whole_scales == b.whole_scales;
}

typedef struct cpu_span {
    union {
        float scale;
        uint32_t units; /* whole scales: 16 bits for each half of a lane */
    };
    union {
        float sum;      /* of the rounded values */
        uint32_t start; /* what the dot product's sums begin as */
    };
    uint32_t offset; /* whatever the instruction set's dot product wants to know beforehand */
} cpu_span;

/* The size of one token's input. */
static inline size_t input_bytes(input_form form, int32_t count) {
    size_t columns = ((size_t)count + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS * BLOCK_COLUMNS;
    if (form.span == SHORT_SPAN)
        return columns * sizeof(int16_t) + (columns + SHORT_SPAN - 1) / SHORT_SPAN * sizeof(float);
    return form.span ? columns + columns / (size_t)form.span * sizeof(cpu_span) +
                           form.whole_scales * sizeof(float)
                     : columns * sizeof(float);
}

/* One panel, or two of the same format, times one tile. */
typedef struct cpu_matmul {
    const uint8_t *panel;
    ptrdiff_t twin; /* from there to the second, or 0 */
    const uint8_t *input;
    weight_format format;
    int32_t columns;
    int32_t tokens;       /* a size that tile_tokens gives */
    const uint8_t *ahead; /* prefetched meanwhile, `ahead_step` bytes for each 64 of the panel */
    size_t ahead_step;
} cpu_matmul;

/* One panel in runs times a band of tiles, for which each run is opened only once. */
typedef struct cpu_band {
    const uint8_t *panel;
    const uint8_t *input;
    weight_format format;
    int32_t columns;
    int32_t tokens;      /* in all, with the last tile's padding: at most MAX_BAND_TOKENS */
    int32_t tile_tokens; /* of each tile but the last, which may be smaller */
} cpu_band;

/* Where a matmul's [tokens][panel_rows] results go. */
typedef struct cpu_target {
    float *output;
    size_t stride;
    int32_t tokens;
    int32_t rows;
    bool add;
    const float *bias; /* [rows], or NULL */
} cpu_target;

/* ---- Attention ----------------------------------------------------------------------------------
 *
 * The cache is made of chunks: 16 positions of one head of one layer. Sizes are padded to 16.
 *
 *   keys     [key_size][16 positions], so that lanes own positions
 *   values   [value_size / 16][16 positions][16]
 *   int8     also has float key_scales[16] and value_scales[16] at its end
 *
 * Values that are the ends of their keys are not stored again, but transposed as they are needed.
 */
enum {
    CHUNK_SLOTS = 16,
    ROUND_KEYS = 64,  /* between updates of the softmax */
    SPLIT_KEYS = 256, /* summed apart and merged in order, whether by one thread or by several */
    ROUND_CHUNKS = ROUND_KEYS / CHUNK_SLOTS,
};

typedef struct cpu_chunk_shape {
    int32_t key_size; /* padded */
    int32_t value_size;
    bool int8;
    bool values_in_keys;
    size_t bytes;
} cpu_chunk_shape;

/* A query's attention over some keys, not yet divided by `sum`. */
typedef struct cpu_partial {
    float top; /* the highest score, in base 2 */
    float sum;
    float padding[14];
    float values[]; /* value_size, rounded up to ROUND_KEYS */
} cpu_partial;

static inline size_t partial_bytes(const cpu_chunk_shape *shape) {
    size_t rounds = ((size_t)shape->value_size + ROUND_KEYS - 1) / ROUND_KEYS;
    return sizeof(cpu_partial) + rounds * ROUND_KEYS * sizeof(float);
}

static inline cpu_partial *partial_at(void *partials, const cpu_chunk_shape *shape, size_t index) {
    return (cpu_partial *)((char *)partials + index * partial_bytes(shape));
}

/* Some queries against one split of one head. Positions count from the first chunk. */
typedef struct cpu_attention {
    const cpu_chunk_shape *shape;
    const uint8_t *const *chunks; /* whole rounds, and then one more round to prefetch */
    int32_t keys;
    int32_t rows;
    const float *queries;  /* [key_size / 16][rows][16], scaled to give scores in base 2 */
    const int32_t *begins; /* [rows]: each sees begins <= position < ends. `ends` never falls */
    const int32_t *ends;
    float *scratch;  /* rows * ATTENTION_ROW_FLOATS */
    uint8_t *values; /* with values_in_keys, room for a round's */
    void *partials;  /* receives [rows] */
    /* NULL, or the op's, from the first row's head on. Each token has `group` rows. */
    const float *distance_bias;
    int32_t farthest, group;
    int32_t position; /* of the first row */
} cpu_attention;

enum { ATTENTION_ROW_FLOATS = ROUND_KEYS + 32 };

/* ---- DeltaNet -----------------------------------------------------------------------------------
 *
 * A head's state is [value_size / 32][key_size][32 values], padded, so that lanes own values. */
enum { STATE_STRIP = 32 };

/* One token of one head. */
typedef struct cpu_recurrence {
    const float *before;
    float *after; /* may be the same */
    const float *query, *key, *value;
    float decay, strength;
    int32_t key_size, value_size;
    float *output;
} cpu_recurrence;

/* ---- LoRA ------------------------------------------------------------------------------------ */

enum { LORA_TOKENS = 4 };

/* Up to LORA_TOKENS rows that meet one term. */
typedef struct cpu_lora {
    const lora_term *term;
    lora_piece piece;
    int32_t tokens;
    int32_t first, end;  /* the ranks that `shrink` gives, or the outputs that `expand` changes */
    float *rows, *inner; /* the piece's inputs or outputs; and [token][rank] */
    size_t row_stride, inner_stride;
} cpu_lora;

typedef struct cpu_kernels {
    const char *name;
    int32_t panel_rows;
    int32_t max_tile_tokens;
    bool has_shorts;

    /* The smallest tile that holds `tokens`, which is at most max_tile_tokens. */
    int32_t (*tile_tokens)(int32_t tokens);
    input_form (*form_of)(weight_format format);
    /* Writes a row as token `token` of a tile of `tokens`. */
    void (*pack_input)(const float *row, int32_t columns, input_form form, uint8_t *tile,
                       int32_t token, int32_t tokens);
    /* `results` is [panel][tokens][panel_rows], aligned to 64 bytes. */
    void (*multiply)(const cpu_matmul *job, float *results);
    /* The same results as `multiply` gives for each tile in turn. */
    void (*multiply_band)(const cpu_band *job, float *results);
    /* The values of one row of a panel in runs. */
    void (*read_runs)(weight_format format, const uint8_t *panel, int32_t columns, int32_t lane,
                      float *values);
    /* `output` may be either input. */
    void (*gate)(op_gate gate, const float *gates, const float *values, int32_t count,
                 float *output);
    void (*deliver)(const float *results, const cpu_target *target);

    void (*shrink)(const cpu_lora *job);
    void (*expand)(const cpu_lora *job);

    /* One slice. */
    void (*normalize)(const op_norm *norm, const float *input, float *output);
    void (*layer_norm)(const op_layer_norm *norm, const float *input, int32_t count, float *output);
    void (*activate)(const op_activate *how, const float *input, int32_t count, float *output);
    void (*soft_cap)(float *values, int32_t count, float cap);
    /* The SiLU of the sum of inputs[tap] * filters[tap], where those are `count` apart. */
    void (*convolve)(const float *const *inputs, const float *filters, int32_t taps, int32_t count,
                     float *output);
    void (*recur)(const cpu_recurrence *job);
    /* `turns` is cosines[pairs], then sines[pairs]. */
    void (*rotate)(float *head, const float *turns, int32_t pairs);

    /* `key` and `value` are padded as the shape is. */
    void (*store)(const cpu_chunk_shape *shape, uint8_t *chunk, int32_t slot, const float *key,
                  const float *value);
    void (*attend)(const cpu_attention *job);
    void (*merge)(const cpu_chunk_shape *shape, cpu_partial *total, const cpu_partial *next);
    void (*finish)(const cpu_partial *total, int32_t count, float *output);

    /* `finite` says whether every value is. */
    float (*highest)(const float *values, int32_t count, bool *finite);
    /* The first index from `start` on whose value is at least `floor`, or `count`. */
    int32_t (*find)(const float *values, int32_t start, int32_t count, float floor);
    /* The sum of exp((value - top) / temperature) over the values that are at least `floor`. */
    double (*mass)(const float *values, int32_t count, float floor, float top, float temperature);
} cpu_kernels;

/* The tables that this processor can run, fastest first; NULL past the last. */
const cpu_kernels *cpu_kernels_available(int32_t index);
