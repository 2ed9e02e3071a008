// Each expert finds its place by counting those that beat it. Ranks are integers, so that the
// places are distinct whatever the scores hold.
#include step
#include reduce

struct Arguments {
    scores: vec2u,
    count: u32,
    chosen: u32,
    sigmoid: u32,
    normalizes: u32,
    has_bias: u32,
    has_scales: u32,
    groups: u32,
    kept_groups: u32,
    shared_expert: u32,
}

@group(0) @binding(2) var<storage, read> bias: array<f32>;
@group(0) @binding(3) var<storage, read> scales: array<f32>;
@group(0) @binding(4) var<storage, read> scores: array<f32>;
@group(0) @binding(5) var<storage, read_write> routing: array<u32>;

var<workgroup> shares: array<f32, 1024>;
var<workgroup> ranks: array<u32, 1024>; // 0: its group is closed
var<workgroup> group_ranks: array<u32, 32>;
var<workgroup> picked: array<u32, 32>;

fn rank_of(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return max(select(bits | 0x80000000u, ~bits, bits > 0x80000000u), 1u);
}

fn share_out(first: u32) {
    var highest = -3e38;
    for (var i = thread; i < args.count; i += THREADS) {
        highest = max(highest, scores[first + i]);
    }
    highest = max_lanes(vec4f(highest), THREADS).x;
    var total = 0.0;
    for (var i = thread; i < args.count; i += THREADS) {
        total += exp(scores[first + i] - highest);
    }
    total = sum_lanes(vec4f(total), THREADS).x;
    for (var i = thread; i < args.count; i += THREADS) {
        let score = scores[first + i];
        shares[i] = select(exp(score - highest) / total, sigmoid(score), args.sigmoid != 0u);
        ranks[i] = rank_of(select(score, shares[i] + bias[i * args.has_bias], args.has_bias != 0u));
    }
    workgroupBarrier();
}

fn close_groups() {
    let size = args.count / args.groups;
    if thread < args.groups {
        var best = vec2f(-1e38);
        for (var i = thread * size; i < (thread + 1u) * size; i++) {
            let value = shares[i] + bias[i];
            best = vec2f(max(best.x, value), max(best.y, min(best.x, value)));
        }
        group_ranks[thread] = rank_of(best.x + best.y);
    }
    workgroupBarrier();
    for (var i = thread; i < args.count; i += THREADS) {
        var place = 0u;
        for (var other = 0u; other < args.groups; other++) {
            place += u32(beats(group_ranks[other], other, group_ranks[i / size], i / size));
        }
        ranks[i] *= u32(place < args.kept_groups);
    }
    workgroupBarrier();
}

fn beats(rank: u32, index: u32, other_rank: u32, other_index: u32) -> bool {
    return rank > other_rank || (rank == other_rank && index < other_index);
}

fn put_pair(pair: u32, expert: u32, weight: f32) {
    routing[3u * pair] = expert;
    routing[3u * pair + 1u] = bitcast<u32>(weight);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    thread = index;
    let first = row_start(args.scores, group.y);
    share_out(first);
    if args.groups > 1u {
        close_groups();
    }
    for (var i = index; i < args.count; i += THREADS) {
        let rank = ranks[i];
        var place = 0u;
        for (var other = 0u; other < args.count; other++) {
            place += u32(beats(ranks[other], other, rank, i));
        }
        if place < args.chosen {
            picked[place] = i;
        }
    }
    workgroupBarrier();
    let pair = group.y * (args.chosen + u32(args.shared_expert != 0u)) + index;
    if index < args.chosen {
        var total = 0.0;
        for (var i = 0u; i < args.chosen; i++) {
            total += shares[picked[i]];
        }
        let expert = picked[index];
        let weight = shares[expert] / select(1.0, total + 1e-20, args.normalizes != 0u);
        put_pair(pair, expert, weight * select(1.0, scales[expert * args.has_scales], args.has_scales != 0u));
    } else if index == args.chosen && args.shared_expert == 1u {
        put_pair(pair, args.count, 1.0);
    } else if index == args.chosen && args.shared_expert == 2u {
        put_pair(pair, args.count, sigmoid(scores[first + args.count]));
    }
}
