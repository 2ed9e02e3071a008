// Reads a sheet a unit at a time, and turns a unit into quads of four floats.

const QUADS = UNIT / 4u;
#if BITS
const VALUE_BITS = BITS;
#else
const VALUE_BITS = select(16u, 32u, TYPE == 0u);
#end
const WORDS = UNIT * VALUE_BITS / 32u;

// As wide a load as divides a unit.
#if UNIT * BITS % 64
@group(0) @binding(2) var<storage, read> codes: array<u32>;
#else
#if UNIT * BITS % 128
const LOAD_WORDS = 2u;
@group(0) @binding(2) var<storage, read> codes: array<vec2u>;
#else
const LOAD_WORDS = 4u;
@group(0) @binding(2) var<storage, read> codes: array<vec4u>;
#end
#end
@group(0) @binding(3) var<storage, read> terms: array<u32>;

struct Unit {
    words: array<u32, WORDS>,
    maps: array<vec2f, UNIT_GROUPS>, // a scale and a bias
}

fn widen_pair(word: u32) -> vec2f {
#if TYPE == 1
    return unpack2x16float(word);
#else
    return bitcast<vec2f>(vec2u(word << 16u, word & 0xFFFF0000u));
#end
}

// Codes of a sign, `bits - 1 - digits` of exponent and `digits` of fraction, whose least normal
// value is 2^least. Read as if it were normal, a subnormal value is halfway up to that.
fn widen_small(code: vec4u, bits: u32, digits: u32, least: i32) -> vec4f {
    let magnitude = code & vec4u((1u << (bits - 1u)) - 1u);
    let normal = bitcast<vec4f>((magnitude << vec4u(23u - digits)) + (u32(126 + least) << 23u));
    let value = min(normal, 2.0 * normal - bitcast<f32>(u32(127 + least) << 23u));
    return bitcast<vec4f>(bitcast<vec4u>(value) | ((code >> vec4u(bits - 1u)) << vec4u(31u)));
}

// A GPU's own conversion may flush subnormal halves, which ggml's scales often are.
fn widen_halves(word: u32) -> vec2f {
    return widen_small(vec4u(word, word >> 16u, 0u, 0u), 16u, 10u, -14).xy;
}

// What the terms have from a byte on, to the end of its word.
fn terms_from(byte: u32) -> u32 {
    return terms[byte / 4u] >> (byte % 4u * 8u);
}

#if SCALES == SCALES_STEPPED
// `index` counts units, of which a super-block has eight.
fn load_maps(index: u32) -> array<vec2f, UNIT_GROUPS> {
#if OFFSET == OFFSET_MINIMUM
    const BYTES = 2u;
#else
    const BYTES = UNIT_GROUPS;
#end
    let first = index / 8u * (1u + 2u * BYTES);
    let sizes = widen_halves(terms[first]) * vec2f(1.0, -1.0);
    let steps = terms_from(4u * first + 4u + index % 8u * BYTES);
    var maps: array<vec2f, UNIT_GROUPS>;
#unroll i UNIT_GROUPS
#if OFFSET == OFFSET_MINIMUM
    const WIDTH = 8u / UNIT_GROUPS;
    maps[i] = sizes * vec2f((vec2u(steps) >> vec2u(8u * i, 8u * i + WIDTH)) & vec2u((1u << WIDTH) - 1u));
#else
    maps[i] = vec2f(sizes.x * f32(bitcast<i32>(steps << (24u - 8u * i)) >> 24u), 0.0);
#end
#end
    return maps;
}
#else
fn load_map(group: u32) -> vec2f {
#if OFFSET == OFFSET_BIAS
#if TYPE
    return select(widen_pair(terms[group]), widen_halves(terms[group]), TYPE == 1u);
#else
    return bitcast<vec2f>(vec2u(terms[2u * group], terms[2u * group + 1u]));
#end
#else
#if SCALES == SCALES_FLOAT
#if TYPE
    let scale = select(bitcast<f32>(terms_from(2u * group) << 16u), widen_halves(terms_from(2u * group)).x, TYPE == 1u);
#else
    let scale = bitcast<f32>(terms[group]);
#end
#else
    let byte = terms_from(group) & 0xFFu;
#if SCALES == SCALES_E8M0
    let scale = bitcast<f32>(byte << 23u);
#else
    let scale = widen_small(vec4u(byte), 8u, 3u, -6).x;
#end
#end
    return vec2f(scale, 0.0);
#end
}

fn load_maps(index: u32) -> array<vec2f, 1> {
    return array<vec2f, 1>(load_map(index >> args.group_shift));
}
#end

// `index` counts units from the start of the sheet.
fn load_unit(index: u32) -> Unit {
    var unit: Unit;
#if UNIT * BITS % 64
#unroll i UNIT * BITS / 32
    unit.words[i] = codes[index * WORDS + i];
#end
#else
#unroll i 4
    if i < WORDS / LOAD_WORDS {
        let some = codes[index * (WORDS / LOAD_WORDS) + i];
#unroll j 4
        unit.words[(LOAD_WORDS * i + j % LOAD_WORDS) % WORDS] = some[j % LOAD_WORDS];
#end
    }
#end
#end
#if BITS
    unit.maps = load_maps(index);
    // `quad` reads whole codes 2^BITS too high, and IQ4's levels 384.
#unroll i UNIT_GROUPS
#if CODES == CODES_IQ4
    unit.maps[i].y = -384.0 * unit.maps[i].x;
#else
#if OFFSET == OFFSET_CENTER
    unit.maps[i].y = -1.5 * f32(1u << BITS) * unit.maps[i].x;
#else
    unit.maps[i].y -= f32(1u << BITS) * unit.maps[i].x;
#end
#end
#end
#end
    return unit;
}

// At 16 + a code, this quartic is within 0.44 of 384.5 + IQ4's level. So its whole part is exact,
// and there is no table to read.
fn iq4_levels(x: vec4f) -> vec4f {
    let square = fma(fma(x, vec4f(0.0015860428), vec4f(-0.070420301)), x, vec4f(-0.42791435));
    let near = fma(fma(square, x, vec4f(65.964155)), x, vec4f(-503.44877));
    return bitcast<vec4f>(bitcast<vec4u>(near) & vec4u(0xFFFF8000u));
}

// `at` must be a constant where this is inlined.
fn quad(unit: Unit, at: u32) -> vec4f {
#if BITS
    let word = at * 4u * BITS / 32u;
    let shift = at * 4u * BITS % 32u;
    var field = unit.words[word];
    var places = vec4u(0u, 1u, 2u, 3u) * BITS + shift;
    if shift + 4u * BITS > 32u {
        field = (field >> shift) | (unit.words[(word + 1u) % WORDS] << (32u - shift));
        places -= vec4u(shift);
    }
    let map = unit.maps[at * UNIT_GROUPS / QUADS];
#if CODES > CODES_IQ4
    let code = (vec4u(field) >> places) & vec4u((1u << BITS) - 1u);
    return map.x * widen_small(code, BITS, select(1u, 3u, BITS == 8u), select(0, -6, BITS == 8u));
#else
    // A code at the top of a float's fraction needs no conversion.
    let goal = vec4u(23u - BITS);
    let moved = (vec4u(field) << (max(goal, places) - places)) >> (max(goal, places) - goal);
    let raised = (moved & (vec4u((1u << BITS) - 1u) << goal)) | vec4u((127u + BITS) << 23u);
#if CODES == CODES_IQ4
    return fma(iq4_levels(bitcast<vec4f>(raised)), vec4f(map.x), vec4f(map.y));
#else
    return fma(bitcast<vec4f>(raised), vec4f(map.x), vec4f(map.y));
#end
#end
#else
#if TYPE
    return vec4f(widen_pair(unit.words[2u * at]), widen_pair(unit.words[2u * at + 1u]));
#else
    return bitcast<vec4f>(vec4u(unit.words[4u * at], unit.words[4u * at + 1u],
                                unit.words[4u * at + 2u], unit.words[4u * at + 3u]));
#end
#end
}

fn row_units() -> u32 {
    return (args.columns + UNIT - 1u) / UNIT;
}

// Finishes a value, or a sum of them, from one of a sheet's `rows`.
fn times_factor(value: f32, row: u32, rows: u32) -> f32 {
#if SCALES == SCALES_E4M3_TIMES
    return value * bitcast<f32>(terms[(rows * row_units() + 3u) / 4u + row]);
#else
    return value;
#end
}
