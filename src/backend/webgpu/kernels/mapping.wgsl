// What layer_norm and activate share.

struct Arguments {
    input: vec2u,
    output: vec2u,
    width: u32,
    same: u32,
    epsilon: f32,
    form: u32,
    sharpness: f32,
    cubic: f32,
    low: f32,
    high: f32,
}

@group(0) @binding(2) var<storage, read> gain: array<f32>;
@group(0) @binding(3) var<storage, read> bias: array<f32>;
@group(0) @binding(4) var<storage, read> input: array<f32>;
@group(0) @binding(5) var<storage, read_write> output: array<f32>;

fn value_at(row: u32, column: u32) -> f32 {
    let at = row_start(args.input, row) + column;
    if args.same != 0u {
        return output[at];
    }
    return input[at];
}
