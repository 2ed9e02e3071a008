#include step
#include mapping

const BY_SIGMOID = 0u;
const BY_ERF = 1u;
const BY_CLAMP = 2u;

// (1 + erf(x / sqrt(2))) / 2, within 1e-7, by formula 7.1.26 of Abramowitz and Stegun.
fn normal_share(x: f32) -> f32 {
    let z = min(abs(x) * 0.70710678, 9.0);
    let t = 1.0 / (1.0 + 0.3275911 * z);
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-z * z);
    return select(tail, 1.0 - tail, x >= 0.0);
}

fn activation(x: f32, column: u32) -> f32 {
    if args.form == BY_SIGMOID {
        let near = clamp(x, -1e4, 1e4);
        return x * sigmoid(near * (args.sharpness + args.cubic * near * near));
    }
    if args.form == BY_ERF {
        return x * normal_share(x);
    }
    if args.form == BY_CLAMP {
        return select(select(x, args.high, x > args.high), args.low, x < args.low);
    }
    return x * gain[column] + bias[column];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let place = in_whole(id);
    if place.x < args.width {
        output[row_start(args.output, place.y) + place.x] = activation(value_at(place.y, place.x), place.x);
    }
}
