// What attending and merging share: a task's queries, and the last step of the softmax.
#include step

struct Arguments {
    queries: vec2u,
    output: vec2u,
    list: u32,
    first_head: u32,
    heads: u32,
    group: u32,
    key_size: u32,
    value_size: u32,
    value_skip: u32,
    pool: u32,
    page_size: u32,
    sliding_window: u32,
    chunked: u32,
    has_sinks: u32,
    period: u32,
    lead: u32,
    scale: f32,
    growth: f32,
    farthest: u32,
}

@group(0) @binding(2) var<storage, read> sinks: array<f32>;

const UNSEEN = -1e30; // the score of a key that a query does not see
const PARTIAL_FLOATS = 2u + 8u * VALUE_UNITS;

struct Task {
    run: Sequence,
    first: u32,
    count: u32,
    head: u32, // of the cache
    partials: u32, // the first set of them
    splits: u32,
}

fn task_of(id: vec3u) -> Task {
    let group = in_whole(id);
    let at = batch[STEP_TASKS + 2u * args.list] + 2u * group.y;
    let splits = batch[STEP_TASKS + 2u * args.list + 1u];
    let run = sequence_at(batch[at]);
    let first = batch[at + 1u];
    return Task(run, first, min(QUERIES, run.row_count * args.group - first),
                args.first_head + group.x, (group.y * args.heads + group.x) * splits, splits);
}

// Its token in the sequence, and its head. Those past the task's count repeat the last.
fn query_of(task: Task, query: u32) -> vec2u {
    let number = task.first + min(query, task.count - 1u);
    return vec2u(number / args.group, task.head * args.group + number % args.group);
}

fn partial_start(task: Task, split: u32, query: u32) -> u32 {
    return ((task.partials + split) * QUERIES + query) * PARTIAL_FLOATS;
}

// What turns sums of weights into the output.
fn final_factor(head: u32, highest: f32, total: f32) -> f32 {
    if args.has_sinks != 0u {
        return 1.0 / (total + exp(min(sinks[head] - highest, 80.0)));
    }
    return 1.0 / total;
}

fn output_start(task: Task, query: vec2u) -> u32 {
    return row_start(args.output, task.run.first_row + query.x) + query.y * args.value_size;
}
