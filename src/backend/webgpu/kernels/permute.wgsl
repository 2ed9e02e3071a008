#include step
#include columns

@group(0) @binding(2) var<storage, read> order: array<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let place = in_whole(id);
    if place.x < args.width {
        output[row_start(args.output, place.y) + place.x] =
            input[row_start(args.input, place.y) + order[place.x]];
    }
}
