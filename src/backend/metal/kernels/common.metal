/* What all the kernels use. They follow backend/gpu/kernels.h, whose text comes before theirs.
 * Binding i is buffer i, and the arguments are buffer 8.
 *
 * Loops over registers have fixed bounds, and test a function constant inside: once the constants
 * are known, the rest of the loop and of its array falls away. */

using namespace metal;

#define UNROLLED _Pragma("clang loop unroll(full)")

/* In the order of shapes.c. */
constant uint BITS [[function_constant(0)]];
constant uint TYPE [[function_constant(1)]];
constant uint CODES [[function_constant(2)]];
constant uint UNIT [[function_constant(3)]];
constant uint TOKENS [[function_constant(4)]];
constant uint RAGGED [[function_constant(5)]];
constant uint SLICE [[function_constant(6)]];
constant uint SIZE [[function_constant(7)]];
constant uint INT8 [[function_constant(8)]];
constant uint QUERIES [[function_constant(9)]];
constant uint KEY_UNITS [[function_constant(10)]];
constant uint VALUE_UNITS [[function_constant(11)]];
constant uint VALUE_START [[function_constant(12)]];
constant uint TAPS [[function_constant(13)]];
constant uint KEY_SIZE [[function_constant(14)]];
constant uint SCALES [[function_constant(15)]];
constant uint OFFSET [[function_constant(16)]];
constant uint UNIT_GROUPS [[function_constant(17)]];

constant constexpr uint LANES = 32;
constant constexpr uint NOBODY = 0xFFFFFFFFu;

inline const device uint *step_words(const device gpu_step &step, uint offset) {
    return (const device uint *)&step + offset;
}

inline const device gpu_token *step_token(const device gpu_step &step, uint row) {
    return (const device gpu_token *)step_words(step, step.tokens) + row;
}

inline const device gpu_sequence *step_sequence(const device gpu_step &step, uint index) {
    return (const device gpu_sequence *)step_words(step, step.sequences) + index;
}

/* A y in the grid, of which this launch may be a piece. */
inline uint in_whole(const device gpu_step &step, uint y) {
    return y + step.skipped;
}

/* Where a row of a view starts. */
inline uint row_start(constant gpu_view &view, uint row) {
    return row * view.stride + view.column;
}

inline uint divide_up(uint value, uint unit) {
    return (value + unit - 1) / unit;
}

inline float sum_of(float4 values) {
    return (values.x + values.y) + (values.z + values.w);
}

/* The exponential of a number that is at most 0. */
inline float fade(float x) {
    return fast::exp(max(x, -100.0f));
}

inline float sigmoid(float x) {
    return 1.0f / (1.0f + fast::exp(clamp(-x, -80.0f, 80.0f)));
}

/* log(1 + x), which keeps its digits near 0. */
inline float log_of_one_plus(float x) {
    if (abs(x) > 0.05f)
        return precise::log(1.0f + x);
    return x * (1.0f - x * (0.5f - x * (1.0f / 3.0f - x * (0.25f - x * 0.2f))));
}

/* Comparisons, since min and max would drop a NaN. */
inline float let_through(constant gpu_gate &how, float opening, float value) {
    float g = opening > how.limit ? how.limit : opening;
    float v = value > how.limit ? how.limit : value < -how.limit ? -how.limit : value;
    float share = sigmoid(g * (how.sharpness + how.cubic * g * g));
    return (how.plain != 0 ? share : g * share) * (v + how.offset);
}

/* Whole numbers in the order of the floats. */
inline uint rank_of(float value) {
    uint bits = value == 0.0f ? 0u : as_type<uint>(value);
    return bits >= 0x80000000u ? ~bits : bits | 0x80000000u;
}

inline float value_of_rank(uint rank) {
    return as_type<float>(rank >= 0x80000000u ? rank & 0x7FFFFFFFu : ~rank);
}
