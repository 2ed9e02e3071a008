#include step

struct Arguments {
    input: vec2u,
    output: vec2u,
    width: u32,
    adds: u32,
}

@group(0) @binding(2) var<storage, read> input: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) place: vec3u) {
    let row = batch[batch[STEP_SUPPLIED] + place.y];
    if place.x < args.width {
        let at = row_start(args.output, row) + place.x;
        output[at] = select(0.0, output[at], args.adds != 0u) + input[row_start(args.input, row) + place.x];
    }
}
