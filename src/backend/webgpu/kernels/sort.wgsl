// A counting sort. The order within an expert varies from run to run, and no result depends on it.
#include step

struct Arguments {
    row_kind: u32,
    picks: u32,
    experts: u32,
    tokens: u32,
    tasks: u32,
}

@group(0) @binding(2) var<storage, read_write> routing: array<u32>;

var<workgroup> counts: array<atomic<u32>, 1025>;
var<workgroup> places: array<atomic<u32>, 1025>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32) {
    let pairs = batch[args.row_kind] * args.picks;
    for (var expert = index; expert < args.experts; expert += THREADS) {
        atomicStore(&counts[expert], 0u);
    }
    workgroupBarrier();
    for (var pair = index; pair < pairs; pair += THREADS) {
        atomicAdd(&counts[routing[3u * pair]], 1u);
    }
    workgroupBarrier();
    for (var expert = index; expert < args.experts; expert += THREADS) {
        var first = 0u;
        var task = 0u;
        for (var earlier = 0u; earlier < expert; earlier++) {
            let count = atomicLoad(&counts[earlier]);
            first += count;
            task += (count + args.tokens - 1u) / args.tokens;
        }
        atomicStore(&places[expert], first);
        let count = atomicLoad(&counts[expert]);
        for (var done = 0u; done < count; done += args.tokens) {
            routing[args.tasks + 3u * task + 1u] = expert;
            routing[args.tasks + 3u * task + 2u] = first + done;
            routing[args.tasks + 3u * task + 3u] = min(count - done, args.tokens);
            task++;
        }
        if expert == args.experts - 1u {
            routing[args.tasks] = task;
        }
    }
    workgroupBarrier();
    for (var pair = index; pair < pairs; pair += THREADS) {
        let place = atomicAdd(&places[routing[3u * pair]], 1u);
        routing[3u * place + 2u] = pair;
    }
}
