/* Reading a sheet of weights, a piece of 16 columns at a time. Codes are aligned to 4 bytes. */

constant constexpr uint PIECE = 16;
/* float_type, and the traits of format.h */
constant constexpr uint TYPE_F32 = 0;
constant constexpr uint TYPE_F16 = 1;
constant constexpr uint CODES_WHOLE = 0;
constant constexpr uint CODES_IQ4 = 1;
constant constexpr uint SCALES_FLOAT = 0;
constant constexpr uint SCALES_E8M0 = 1;
constant constexpr uint SCALES_E4M3_TIMES = 3;
constant constexpr uint SCALES_STEPPED = 4;
constant constexpr uint OFFSET_NONE = 0;
constant constexpr uint OFFSET_CENTER = 1;
constant constexpr uint OFFSET_BIAS = 2;
constant constexpr uint OFFSET_MINIMUM = 3;

/* A weight is its code * place_values() * scale + bias. */
struct piece {
    float4 codes[4];
    float scale, bias;
};

/* Codes are masked where they lie and not shifted, so a matmul can correct its input once for
 * several rows. The small floats are read as halves, whose exponents are larger. */
inline float4 place_values() {
    if (CODES == CODES_IQ4)
        return float4(1.0f);
    if (CODES != CODES_WHOLE)
        return float4(BITS == 4 ? 16384.0f : 256.0f);
    float next = 1.0f / float(1u << BITS);
    return float4(1.0f, next, next * next, next * next * next);
}

inline uint pieces_in_row(uint columns) {
    return divide_up(columns, UNIT) * (UNIT / PIECE);
}

/* The two 16-bit floats of a word. */
inline float2 pair_in(uint word) {
    if (TYPE == TYPE_F16)
        return float2(as_type<half2>(word));
    return float2(as_type<float>(word << 16), as_type<float>(word & 0xFFFF0000u));
}

inline float4 load_floats(const device uint *codes, uint quad) {
    if (TYPE == TYPE_F32)
        return float4(((const device packed_float4 *)codes)[quad]);
    uint2 words = uint2(((const device packed_uint2 *)codes)[quad]);
    float2 first = pair_in(words.x), second = pair_in(words.y);
    return float4(first.x, first.y, second.x, second.y);
}

/* Each word begins with four of the piece's codes. */
inline uint4 load_codes(const device uint *codes, uint index) {
    if (BITS == 8)
        return uint4(((const device packed_uint4 *)codes)[index]);
    if (BITS == 4) {
        uint2 words = uint2(((const device packed_uint2 *)codes)[index]);
        return uint4(words.x, words.x >> 16, words.y, words.y >> 16);
    }
    if (BITS == 2)
        return uint4(codes[index]) >> uint4(0u, 8u, 16u, 24u);
    if (BITS == 6) {
        uint a = codes[3 * index], b = codes[3 * index + 1], c = codes[3 * index + 2];
        return uint4(a, (a >> 24) | (b << 8), (b >> 16) | (c << 16), c >> 8);
    }
    const device ushort *shorts = (const device ushort *)codes + BITS * index;
    uint low = uint(shorts[0]) | (uint(shorts[1]) << 16), high = uint(shorts[2]);
    if (BITS == 3)
        return uint4(low, low >> 12, (low >> 24) | (high << 8), high >> 4);
    high |= uint(shorts[3]) << 16;
    return uint4(low, (low >> 20) | (high << 12), high >> 8, (high >> 28) | (uint(shorts[4]) << 4));
}

/* At 16 + a code, this quartic is within 0.44 of 384.5 + IQ4's level. So its whole part is exact,
 * and there is no table to read. The bias takes off the 384. */
inline float4 iq4_levels(uint word) {
    uint4 raised = (uint4(word) << uint4(19u, 15u, 11u, 7u)) & 0x00780000u;
    float4 x = as_type<float4>(raised | 0x41800000u);
    float4 square = fma(fma(x, float4(0.0015860428f), float4(-0.070420301f)), x, float4(-0.42791435f));
    float4 close = fma(fma(square, x, float4(65.964155f)), x, float4(-503.44877f));
    return as_type<float4>(as_type<uint4>(close) & 0xFFFF8000u);
}

inline float4 spread_codes(uint word) {
    uint4 shifts = uint4(0u, BITS, 2 * BITS, 3 * BITS);
    if (CODES == CODES_IQ4)
        return iq4_levels(word);
    if (CODES == CODES_WHOLE)
        return float4(uint4(word) & (uint4((1u << BITS) - 1) << shifts));
    uint4 codes = uint4(word) >> shifts;
    uint4 halves = ((codes & 0x80u) << 8u) | ((codes & 0x7Fu) << 7u);
    if (BITS == 4)
        halves = ((codes & 8u) << 12u) | ((codes & 7u) << 9u);
    return float4(as_type<half4>(ushort4(halves)));
}

/* The scale and the bias of a piece, of which a super-block has 16. */
inline float2 load_steps(const device uint *terms, uint index) {
    bool are_paired = OFFSET == OFFSET_MINIMUM && UNIT_GROUPS == 1;
    const device uint *block = terms + index / 16 * (are_paired || UNIT_GROUPS == 2 ? 5u : 3u);
    float2 sizes = float2(as_type<half2>(block[0]));
    uint group = index % 16 * UNIT_GROUPS / 2;
    uint steps = are_paired ? uint(((const device ushort *)(block + 1))[group])
                            : uint(((const device uchar *)(block + 1))[group]);
    if (OFFSET != OFFSET_MINIMUM)
        return float2(sizes.x * float(as_type<int>(steps << 24) >> 24), 0.0f);
    uint width = are_paired ? 8u : 4u;
    return float2(sizes.x * float(steps & ((1u << width) - 1)), -sizes.y * float(steps >> width));
}

/* Those of a group, in the other formats. */
inline float2 load_terms(const device uint *terms, uint group) {
    if (OFFSET == OFFSET_BIAS && TYPE == TYPE_F32)
        return float2(as_type<float>(terms[2 * group]), as_type<float>(terms[2 * group + 1]));
    if (OFFSET == OFFSET_BIAS)
        return pair_in(terms[group]);
    if (SCALES == SCALES_FLOAT && TYPE == TYPE_F32)
        return float2(as_type<float>(terms[group]), 0.0f);
    if (SCALES == SCALES_FLOAT)
        return float2(pair_in(uint(((const device ushort *)terms)[group])).x, 0.0f);
    uint byte = uint(((const device uchar *)terms)[group]);
    if (SCALES == SCALES_E8M0)
        return float2(as_type<float>(byte << 23), 0.0f);
    ushort bits = ushort(((byte & 0x80u) << 8) | ((byte & 0x7Fu) << 7));
    return float2(float(as_type<half>(bits)) * 256.0f, 0.0f);
}

/* `index` counts pieces from the start of the sheet. */
inline piece load_piece(const device uint *codes, const device uint *terms, uint index,
                        uint group_shift) {
    piece loaded;
    if (BITS == 0) {
        UNROLLED for (uint i = 0; i < 4; i++)
            loaded.codes[i] = load_floats(codes, 4 * index + i);
        loaded.scale = 1.0f;
        loaded.bias = 0.0f;
        return loaded;
    }
    uint4 words = load_codes(codes, index);
    UNROLLED for (uint i = 0; i < 4; i++)
        loaded.codes[i] = spread_codes(words[i]);
    float2 both = SCALES == SCALES_STEPPED
                      ? load_steps(terms, index)
                      : load_terms(terms, (index / (UNIT / PIECE)) >> group_shift);
    loaded.scale = both.x;
    loaded.bias = CODES == CODES_IQ4        ? -384.0f * both.x
                  : OFFSET == OFFSET_CENTER ? -0.5f * float(1u << BITS) * both.x
                                            : both.y;
    return loaded;
}

inline bool pieces_have_bias() {
    return OFFSET != OFFSET_NONE || CODES == CODES_IQ4;
}

/* Finishes a value, or a sum of them, from one of a sheet's `rows`. */
inline float times_factor(float value, const device uint *terms, uint row, uint rows,
                          uint columns) {
    if (SCALES != SCALES_E4M3_TIMES)
        return value;
    return value * as_type<float>(terms[divide_up(rows * pieces_in_row(columns), 4) + row]);
}

inline float4 weights_of(const thread piece &loaded, uint quad) {
    return fma(loaded.codes[quad], place_values() * loaded.scale, float4(loaded.bias));
}

kernel void embed(const device gpu_step &step [[buffer(0)]],
                  const device uint *codes [[buffer(1)]],
                  const device uint *terms [[buffer(2)]],
                  device float *output [[buffer(3)]],
                  constant gpu_embed &job [[buffer(8)]],
                  uint3 at [[thread_position_in_grid]]) {
    uint row = step_token(step, at.y)->token - job.first_row;
    if (row >= job.rows)
        return;
    device float *target = output + row_start(job.output, at.y);
    float scale = times_factor(job.scale, terms, row, job.rows, job.columns);
    uint end = min((at.x + 1) * UNIT, job.columns);
    for (uint column = at.x * UNIT; column < end; column += PIECE) {
        uint index = row * pieces_in_row(job.columns) + column / PIECE;
        piece loaded = load_piece(codes, terms, index, job.group_shift);
        UNROLLED for (uint i = 0; i < PIECE; i++)
            if (column + i < end)
                target[column + i] = weights_of(loaded, i / 4)[i % 4] * scale;
    }
}
