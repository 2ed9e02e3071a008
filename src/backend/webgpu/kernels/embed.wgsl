#include step
#include weights

struct Arguments {
    output: vec2u,
    first_row: u32,
    rows: u32,
    columns: u32,
    group_shift: u32,
    scale: f32,
}

@group(0) @binding(4) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) place: vec3u) {
    let row = token_field(place.y, TOKEN_ID) - args.first_row;
    if row >= args.rows || place.x >= row_units() {
        return;
    }
    let unit = load_unit(row * row_units() + place.x);
    var values: array<vec4f, QUADS>;
#unroll i UNIT / 4
    values[i] = quad(unit, i);
#end
    let first = place.x * UNIT;
    let scale = times_factor(args.scale, row, args.rows);
    for (var i = 0u; i < min(UNIT, args.columns - first); i++) {
        output[row_start(args.output, place.y) + first + i] = values[i / 4u][i % 4u] * scale;
    }
}
