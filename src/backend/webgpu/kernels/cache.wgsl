// A unit of the KV cache: eight values.

#if INT8
alias Stored = vec2u;

fn widen(unit: Stored) -> mat2x4f {
    let places = vec4u(24u, 16u, 8u, 0u);
    return mat2x4f(vec4f(bitcast<vec4i>(vec4u(unit.x) << places) >> vec4u(24u)),
                   vec4f(bitcast<vec4i>(vec4u(unit.y) << places) >> vec4u(24u)));
}

fn narrow_four(values: vec4f) -> u32 {
    let bytes = bitcast<vec4u>(vec4i(round(values))) & vec4u(0xFFu);
    return dot(bytes, vec4u(1u, 0x100u, 0x10000u, 0x1000000u));
}

fn narrow(values: mat2x4f) -> Stored {
    return vec2u(narrow_four(values[0]), narrow_four(values[1]));
}
#else
// To the nearest, whichever way the GPU itself would round.
fn fit_half(values: vec4f) -> vec4f {
    let bits = bitcast<vec4u>(select(values, sign(values) * 65504.0, abs(values) > vec4f(65504.0)));
    return bitcast<vec4f>((bits + 0xFFFu + ((bits >> vec4u(13u)) & vec4u(1u))) & vec4u(0xFFFFE000u));
}

#if F16
struct Stored {
    @align(16) low: vec4<f16>,
    high: vec4<f16>,
}

fn widen(unit: Stored) -> mat2x4f {
    return mat2x4f(vec4f(unit.low), vec4f(unit.high));
}

fn narrow(values: mat2x4f) -> Stored {
    return Stored(vec4<f16>(fit_half(values[0])), vec4<f16>(fit_half(values[1])));
}
#else
alias Stored = vec4u;

fn widen(unit: Stored) -> mat2x4f {
    return mat2x4f(vec4f(unpack2x16float(unit.x), unpack2x16float(unit.y)),
                   vec4f(unpack2x16float(unit.z), unpack2x16float(unit.w)));
}

fn narrow(values: mat2x4f) -> Stored {
    let low = fit_half(values[0]);
    let high = fit_half(values[1]);
    return vec4u(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy),
                 pack2x16float(high.zw));
}
#end
#end
