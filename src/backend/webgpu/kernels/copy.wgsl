#include step

struct Arguments {
    input: vec2u,
    output: vec2u,
    width: u32,
    input_step: u32,
    output_step: u32,
    gathers: u32,
    averaged: u32,
}

@group(0) @binding(2) var<storage, read> input: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let place = in_whole(id);
    var row = place.y;
    if args.gathers != 0u {
        row = batch[batch[STEP_OUTPUTS] + (args.gathers - 1u) * batch[STEP_OUTPUT_COUNT] + row];
    }
    if place.x >= args.width {
        return;
    }
    let source = row_start(args.input, row) + place.z * args.input_step + place.x;
    var value = input[source];
    if args.averaged > 1u {
        for (var i = 1u; i < args.averaged; i++) {
            value += input[source + i * args.input.y];
        }
        value /= f32(args.averaged);
    }
    output[row_start(args.output, place.y) + place.z * args.output_step + place.x] = value;
}
