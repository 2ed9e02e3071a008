// Takes keys a tile at a time, with an online softmax. For the scores, a thread has one key and all
// the queries. For the values, LANES threads have a quad of queries: each a unit of the value and a
// subset of the keys.
#include attention
#include reduce
#include cache

@group(0) @binding(3) var<storage, read> cache: array<Stored>;
@group(0) @binding(4) var<storage, read> input: array<f32>;
@group(0) @binding(5) var<storage, read_write> output: array<f32>;
@group(0) @binding(6) var<storage, read_write> partials: array<f32>;

const QUADS = QUERIES / 4u;
const LANES = THREADS / QUADS;
const SUBSETS = min(LANES >> (32u - countLeadingZeros(VALUE_UNITS - 1u)), 16u);
const KEY_COLUMNS = 8u * KEY_UNITS;
const SCALES_UNIT = VALUE_START + VALUE_UNITS;

var<workgroup> queries: array<vec4f, QUADS * KEY_COLUMNS>; // [quad][column]
var<workgroup> scores: array<vec4f, QUADS * THREADS>; // [quad][key]
var<workgroup> entries: array<u32, THREADS>; // [key]

fn first_seen(position: u32) -> u32 {
    if args.chunked != 0u {
        return position - position % args.sliding_window;
    }
    let reach = args.sliding_window;
    return select(0u, position + 1u - reach, reach != 0u && position >= reach);
}

// The first and the last position that a query sees.
fn reach_of(task: Task, query: u32) -> vec2u {
    let token = query_of(task, query).x;
    let reaches = batch[STEP_REACHES + args.list];
    if reaches != 0u {
        let at = reaches + 2u * (task.run.first_row + token);
        return vec2u(batch[at], batch[at + 1u]);
    }
    return vec2u(first_seen(task.run.position + token), task.run.position + token);
}

fn load_queries(task: Task) {
    for (var at = thread; at < QUADS * KEY_COLUMNS; at += THREADS) {
        let column = at % KEY_COLUMNS;
        var four = vec4f();
        for (var i = 0u; i < 4u && column < args.key_size; i++) {
            let query = query_of(task, at / KEY_COLUMNS * 4u + i);
            let periods = (task.run.position + query.x + args.lead) / args.period;
            let start = row_start(args.queries, task.run.first_row + query.x);
            let scale = args.scale * (1.0 + args.growth * log(f32(periods + 1u)));
            four[i] = input[start + query.y * args.key_size + column] * scale;
        }
        queries[at] = four;
    }
}

fn score_key(pages: u32, head: u32, position: u32) {
    let slot = batch[pages + position / args.page_size] * args.page_size + position % args.page_size;
    let entry = (slot * args.heads + head) * (SCALES_UNIT + INT8);
    entries[thread] = entry;
    var sums: array<vec4f, QUADS>;
    for (var unit = 0u; unit < KEY_UNITS; unit++) {
        let key = widen(cache[entry + unit]);
#unroll quad QUERIES / 4
#unroll i 8
        sums[quad] = fma(queries[quad * KEY_COLUMNS + 8u * unit + i], vec4f(key[i / 4u][i % 4u]), sums[quad]);
#end
#end
    }
#unroll quad QUERIES / 4
#if INT8
    sums[quad] *= bitcast<f32>(cache[entry + SCALES_UNIT].x);
#end
    scores[quad * THREADS + thread] = sums[quad];
#end
}

// Adds each query's bias for its distance to this thread's key.
fn add_biases(task: Task, position: u32) {
    let farthest = i32(args.farthest);
    for (var quad = 0u; quad < QUADS; quad++) {
        var four = vec4f();
        for (var i = 0u; i < 4u; i++) {
            let whose = query_of(task, 4u * quad + i);
            let apart = clamp(i32(position) - i32(task.run.position + whose.x), -farthest, farthest);
            four[i] = sinks[whose.y * (2u * args.farthest + 1u) + u32(farthest + apart)];
        }
        scores[quad * THREADS + thread] += four;
    }
}

struct Softmax {
    highest: vec4f,
    total: vec4f, // over this thread's keys
    sums: array<vec4f, 8>, // for each column of its unit
}

var<private> own: Softmax;

// Turns the scores of this thread's quad into weights. Its queries see from `firsts` to `lasts`.
fn weigh(start: u32, count: u32, firsts: vec4u, lasts: vec4u) {
    let quad = thread / LANES;
    var found: array<vec4f, QUADS>;
    var highest = own.highest;
#unroll i QUERIES / 4
    let key = i * LANES + thread % LANES;
    let seen = (vec4u(start + key) - firsts <= lasts - firsts) & vec4<bool>(key < count);
    found[i] = select(vec4f(UNSEEN), scores[quad * THREADS + key], seen);
    highest = max(highest, found[i]);
#end
    highest = max_lanes(highest, LANES);
    let kept = exp(max(own.highest - highest, vec4f(-100.0)));
    own.highest = highest;
    own.total *= kept;
#unroll i 8
    own.sums[i] *= kept;
#end
#unroll i QUERIES / 4
    let weights = select(exp(found[i] - highest), vec4f(), found[i] == vec4f(UNSEEN));
    own.total += weights;
    scores[quad * THREADS + i * LANES + thread % LANES] = weights;
#end
}

fn add_values(count: u32) {
    let unit = min(thread % LANES / SUBSETS, VALUE_UNITS - 1u);
    for (var key = thread % SUBSETS; key < count; key += SUBSETS) {
        let entry = entries[key];
        let value = widen(cache[entry + VALUE_START + unit]);
        var weights = scores[thread / LANES * THREADS + key];
#if INT8
        weights *= bitcast<f32>(cache[entry + SCALES_UNIT][u32(VALUE_START == KEY_UNITS)]);
#end
#unroll i 8
        own.sums[i] = fma(weights, vec4f(value[i / 4u][i % 4u]), own.sums[i]);
#end
    }
}

fn write_results(task: Task, split: u32) {
    let total = sum_lanes(own.total, LANES);
    var sums: array<vec4f, 8>;
#unroll i 8
    sums[i] = own.sums[i];
#end
    for (var i = 0u; i < 8u; i++) {
        sums[i] = sum_lanes(sums[i], SUBSETS);
    }
    let unit = thread % LANES / SUBSETS;
    for (var at = thread % SUBSETS; at < 32u && unit < VALUE_UNITS; at += SUBSETS) {
        let query = thread / LANES * 4u + at / 8u;
        let column = 8u * unit + at % 8u;
        let sum = sums[at % 8u][at / 8u];
        if task.splits > 1u {
            let start = partial_start(task, split, query);
            partials[start + 2u + column] = sum;
            if column == 0u {
                partials[start] = own.highest[at / 8u];
                partials[start + 1u] = total[at / 8u];
            }
        } else if query < task.count && column - args.value_skip < args.value_size {
            let whose = query_of(task, query);
            output[output_start(task, whose) + column - args.value_skip] =
                sum * final_factor(whose.y, own.highest[at / 8u], total[at / 8u]);
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    thread = index;
    let task = task_of(group);
    load_queries(task);
    var firsts: vec4u;
    var lasts: vec4u;
#unroll i 4
    let reach = reach_of(task, index / LANES * 4u + i);
    firsts[i] = reach.x;
    lasts[i] = reach.y;
#end
    let first = reach_of(task, 0u).x;
    let last = reach_of(task, QUERIES).y;
    let share = ((last - first) / THREADS / task.splits + 1u) * THREADS;
    let end = min(first + (group.z + 1u) * share, last + 1u);
    own.highest = vec4f(UNSEEN);
    for (var start = first + group.z * share; start < end; start += THREADS) {
        let count = min(end - start, THREADS);
        workgroupBarrier();
        if index < count {
            score_key(task.run.pages[args.pool], group.x, start + index);
            if args.farthest != 0u {
                add_biases(task, start + index);
            }
        }
        workgroupBarrier();
        weigh(start, count, firsts, lasts);
        workgroupBarrier();
        add_values(count);
    }
    write_results(task, group.z);
}
