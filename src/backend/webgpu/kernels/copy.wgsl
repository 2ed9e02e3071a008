#include step

struct Arguments {
    input: vec2u,
    output: vec2u,
    width: u32,
    input_step: u32,
    output_step: u32,
    gathers: u32,
}

@group(0) @binding(2) var<storage, read> input: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) place: vec3u) {
    var row = place.y;
    if args.gathers != 0u {
        row = batch[batch[STEP_OUTPUTS] + row];
    }
    if place.x < args.width {
        output[row_start(args.output, place.y) + place.z * args.output_step + place.x] =
            input[row_start(args.input, row) + place.z * args.input_step + place.x];
    }
}
