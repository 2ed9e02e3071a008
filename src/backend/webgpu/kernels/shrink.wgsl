#include step
#include reduce
#include lora

@group(0) @binding(3) var<storage, read> input: array<f32>;
@group(0) @binding(4) var<storage, read_write> inner: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    thread = index;
    let term = term_of(group.y, group.z);
    let source = row_start(args.input, group.y) + term.input;
    for (var k = group.x; k < term.rank; k += args.rank_groups) {
        let down = term.down + k * term.inputs;
        var sum = 0.0;
        if args.looks_up != 0u {
            sum = factor(down + token_field(group.y, TOKEN_ID));
        } else {
            for (var i = index; i < term.inputs; i += THREADS) {
                sum += input[source + i] * factor(down + i);
            }
            sum = sum_lanes(vec4f(sum), THREADS).x;
        }
        if index == 0u {
            inner[inner_start(group.y, group.z) + k] = sum;
        }
    }
}
