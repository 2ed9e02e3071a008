#include step

struct Arguments {
    gate: vec4f,
    plain: u32,
    same: u32,
    input: vec2u,
    output: vec2u,
    width: u32,
    input_step: u32,
}

@group(0) @binding(2) var<storage, read> input: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let place = in_whole(id);
    if place.x >= args.width {
        return;
    }
    let source = row_start(args.input, place.y) + place.x * args.input_step;
    let at = row_start(args.output, place.y) + place.x;
    var opening: f32;
    if args.same != 0u {
        opening = output[source];
    } else {
        opening = input[source];
    }
    output[at] = open_gate(args.gate, args.plain, opening, output[at]);
}
