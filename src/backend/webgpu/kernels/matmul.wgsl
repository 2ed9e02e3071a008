// What the two matmul kernels share: which rows a group has, and the epilogue.
#include step
#include weights

struct Arguments {
    gate: vec4f,
    plain: u32,
    epilogue: u32,
    input: vec2u,
    output: vec2u,
    row_kind: u32,
    rows: u32,
    columns: u32,
    group_shift: u32,
    has_bias: u32,
    first_member: u32,
    members: u32,
    input_step: u32,
    output_step: u32,
    picks: u32,
    input_picks: u32,
    weighs: u32,
    tasks: u32,
}

@group(0) @binding(4) var<storage, read> bias: array<f32>;
@group(0) @binding(5) var<storage, read> routing: array<u32>;
@group(0) @binding(6) var<storage, read> input: array<vec4f>;
@group(0) @binding(7) var<storage, read_write> output: array<f32>;

struct Work {
    member: u32, // in the sheet
    first: u32,
    count: u32,
}

fn find_work(group: vec3u) -> Work {
    if args.picks == 0u {
        let first = in_whole(group).y * TOKENS;
        return Work(group.z, first, min(TOKENS, batch[args.row_kind] - first));
    }
    var work = Work(0u, 0u, 0u);
    if TOKENS == 1u {
        work = Work(routing[3u * group.y], group.y, 1u);
    } else if group.y < routing[args.tasks] {
        let task = args.tasks + 1u + 3u * group.y;
        work = Work(routing[task], routing[task + 1u], routing[task + 2u]);
    }
    work.member -= args.first_member;
    work.count = select(0u, work.count, work.member < args.members);
    return work;
}

// The row of output for a group's token. Those past its count repeat the last.
fn row_of(work: Work, token: u32) -> u32 {
    let at = work.first + min(token, work.count - 1u);
    if TOKENS > 1u && args.picks != 0u {
        return routing[3u * at + 2u];
    }
    return at;
}

// In quads.
fn input_start(work: Work, token: u32) -> u32 {
    let row = row_of(work, token) / max(args.input_picks, 1u);
    return (row_start(args.input, row) + (args.first_member + work.member) * args.input_step) / 4u;
}

fn input_quad(start: u32, at: u32) -> vec4f {
#if RAGGED
    return select(vec4f(), input[start + at], 4u * at + vec4u(0u, 1u, 2u, 3u) < vec4u(args.columns));
#else
    return input[start + at];
#end
}

// The first unit of one of the member's rows. Those past its end repeat the last.
fn first_unit(work: Work, row: u32) -> u32 {
    return (work.member * args.rows + min(row, args.rows - 1u)) * row_units();
}

// `columns` holds four columns of four rows.
fn accumulate(sums: vec4f, columns: mat4x4f, values: vec4f) -> vec4f {
    let half = fma(columns[1], vec4f(values.y), fma(columns[0], vec4f(values.x), sums));
    return fma(columns[3], vec4f(values.w), fma(columns[2], vec4f(values.z), half));
}

fn finish(work: Work, token: u32, column: u32, sum: f32) {
    if token >= work.count || column >= args.rows {
        return;
    }
    let row = row_of(work, token);
    let at = row_start(args.output, row) + (args.first_member + work.member) * args.output_step + column;
    var value = times_factor(sum, work.member * args.rows + column, args.members * args.rows);
    if args.weighs != 0u {
        value *= bitcast<f32>(routing[3u * row + 1u]);
    }
    if args.has_bias != 0u {
        value += bias[work.member * args.rows + column];
    }
    if args.epilogue == 1u {
        value += output[at];
    } else if args.epilogue == 2u {
        value = open_gate(args.gate, args.plain, output[at], value);
    }
    output[at] = value;
}
