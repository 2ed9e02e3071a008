#include step

struct Arguments {
    pairs: vec2u,
    output: vec2u,
    width: u32,
    picks: u32,
    weighs: u32,
    adds: u32,
}

@group(0) @binding(2) var<storage, read> routing: array<u32>;
@group(0) @binding(3) var<storage, read> pairs: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) place: vec3u) {
    if place.x >= args.width {
        return;
    }
    let at = row_start(args.output, place.y) + place.x;
    var sum = select(0.0, output[at], args.adds != 0u);
    for (var pair = place.y * args.picks; pair < (place.y + 1u) * args.picks; pair++) {
        let weight = select(1.0, bitcast<f32>(routing[3u * pair + 1u]), args.weighs != 0u);
        sum += weight * pairs[row_start(args.pairs, pair) + place.x];
    }
    output[at] = sum;
}
