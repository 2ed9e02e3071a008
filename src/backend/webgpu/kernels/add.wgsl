#include step
#include columns

@group(0) @binding(2) var<storage, read> scores: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let place = in_whole(id);
    var share = 1.0;
    if args.has_scores != 0u {
        share = sigmoid(scores[row_start(args.scores, place.y)]);
    }
    if place.x < args.width {
        output[row_start(args.output, place.y) + place.x] +=
            input[row_start(args.input, place.y) + place.x] * share;
    }
}
