#include step
#include lora

@group(0) @binding(3) var<storage, read> inner: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) place: vec3u) {
    let term = term_of(place.y, place.z);
    if term.rank == 0u || place.x >= term.outputs {
        return;
    }
    let first = inner_start(place.y, place.z);
    var sum = 0.0;
    for (var k = 0u; k < term.rank; k++) {
        sum += inner[first + k] * factor(term.up + k * term.outputs + place.x);
    }
    let at = row_start(args.output, place.y) + term.output + place.x;
    var value = output[at];
    if term.gain != 0u {
        value *= factor(term.gain + place.x);
    }
    if term.bias != 0u {
        value += factor(term.bias + place.x);
    }
    output[at] = value + sum;
}
