// The noise of backend/sampling.h. A number of 64 bits is (low, high).

fn add64(a: vec2u, b: vec2u) -> vec2u {
    let low = a.x + b.x;
    return vec2u(low, a.y + b.y + u32(low < a.x));
}

fn multiply64(a: vec2u, b: vec2u) -> vec2u {
    let parts = vec4u(a.x & 0xFFFFu, a.x >> 16u, b.x & 0xFFFFu, b.x >> 16u);
    let first = parts.y * parts.z + ((parts.x * parts.z) >> 16u);
    let second = parts.x * parts.w + (first & 0xFFFFu);
    let carried = parts.y * parts.w + (first >> 16u) + (second >> 16u);
    return vec2u(a.x * b.x, carried + a.x * b.y + a.y * b.x);
}

fn fold64(value: vec2u, shift: u32) -> vec2u {
    return value ^ vec2u((value.x >> shift) | (value.y << (32u - shift)), value.y >> shift);
}

// hash_add of base/hash.h
fn hash_add(key: vec2u, token: u32) -> vec2u {
    var value = add64(key, multiply64(vec2u(0x7F4A7C15u, 0x9E3779B9u), vec2u(token + 1u, 0u)));
    value = multiply64(fold64(value, 30u), vec2u(0x1CE4E5B9u, 0xBF58476Du));
    value = multiply64(fold64(value, 27u), vec2u(0x133111EBu, 0x94D049BBu));
    return fold64(value, 31u);
}

fn fraction(bits: vec2u) -> f32 {
    return (f32(bits.y) + f32(bits.x | 0x800u) * 0x1p-32f) * 0x1p-32f;
}

// The tokens that matter have a uniform number near 1, where a series beats the logarithm.
fn noise(key: vec2u, token: u32) -> f32 {
    let bits = hash_add(key, token);
    let gap = fraction(~bits);
    let ratio = gap / (2.0 - gap);
    let square = ratio * ratio;
    let series = 2.0 * ratio * (1.0 + square * (1.0 / 3.0 + square * (0.2 + square / 7.0)));
    return -log(select(-log(fraction(bits)), series, gap < 0.25));
}
