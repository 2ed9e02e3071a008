// Reads a sheet a unit at a time, and turns a unit into quads of four floats.

const QUADS = UNIT / 4u;
#if BITS
const VALUE_BITS = BITS;
#else
const VALUE_BITS = select(16u, 32u, TYPE == 0u);
#end
const WORDS = UNIT * VALUE_BITS / 32u;

#if UNIT * BITS % 128
@group(0) @binding(2) var<storage, read> codes: array<u32>;
#else
@group(0) @binding(2) var<storage, read> codes: array<vec4u>;
#end
@group(0) @binding(3) var<storage, read> terms: array<u32>;

struct Unit {
    words: array<u32, WORDS>,
    scale: f32,
    bias: f32,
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

// `index` counts units from the start of the sheet.
fn load_unit(index: u32) -> Unit {
    var unit: Unit;
#if UNIT * BITS % 128
#unroll i UNIT * BITS / 32
    unit.words[i] = codes[index * WORDS + i];
#end
#else
#unroll i 4
    if i < WORDS / 4u {
        let four = codes[index * (WORDS / 4u) + i];
#unroll j 4
        unit.words[(4u * i + j) % WORDS] = four[j];
#end
    }
#end
#end
    let group = index >> args.group_shift;
#if MODE
    let byte = (terms[group / 4u] >> (group % 4u * 8u)) & 0xFFu;
    unit.scale = select(bitcast<f32>(byte << 23u), widen_small(vec4u(byte), 8u, 3u, -6).x, MODE == 3u);
#else
#if BITS
#if TYPE
    let pair = widen_pair(terms[group]);
#else
    let pair = bitcast<vec2f>(vec2u(terms[2u * group], terms[2u * group + 1u]));
#end
    unit.scale = pair.x;
    unit.bias = pair.y - f32(1u << BITS) * pair.x; // as `quad` reads codes 2^BITS too high
#end
#end
    return unit;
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
#if MODE
    let code = (vec4u(field) >> places) & vec4u((1u << BITS) - 1u);
    return unit.scale * widen_small(code, BITS, select(1u, 3u, BITS == 8u), select(0, -6, BITS == 8u));
#else
    // A code at the top of a float's fraction needs no conversion.
    let goal = vec4u(23u - BITS);
    let moved = (vec4u(field) << (max(goal, places) - places)) >> (max(goal, places) - goal);
    let raised = (moved & (vec4u((1u << BITS) - 1u) << goal)) | vec4u((127u + BITS) << 23u);
    return fma(bitcast<vec4f>(raised), vec4f(unit.scale), vec4f(unit.bias));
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
