/* Matmuls of a sheet of weights with rows of floats. All sums are in float. */

/* The rows of output that a threadgroup makes, and from which member of the sheet. */
struct assignment {
    uint member;
    uint first, count;
    uint input_column, output_column; /* that its head adds */
};

inline assignment assign_rows(const device gpu_step &step, constant gpu_matmul &job, uint3 group) {
    assignment work;
    work.member = group.z;
    work.first = in_whole(step, group.y) * TOKENS;
    work.count = min(TOKENS, max(step.rows[job.row_kind], work.first) - work.first);
    work.input_column = (job.first_member + group.z) * job.input_step;
    work.output_column = (job.first_member + group.z) * job.output_step;
    return work;
}

inline assignment assign_pairs(constant gpu_matmul &job, uint expert, uint first, uint count) {
    assignment work;
    work.member = expert - job.first_member;
    work.first = first;
    work.count = work.member < job.members ? count : 0u;
    work.input_column = 0;
    work.output_column = 0;
    return work;
}

inline uint input_start(constant gpu_matmul &job, const thread assignment &work, uint row) {
    return row_start(job.input, job.picks != 0 ? row / job.input_picks : row) + work.input_column;
}

/* Four columns of a row of input, with zeros after its end. */
inline float4 load_input(const device float *row, uint column, uint columns) {
    if (RAGGED == 0 || column + 4 <= columns)
        return float4(*(const device packed_float4 *)(row + column));
    float4 values = float4(0.0f);
    UNROLLED for (uint i = 0; i < 3; i++)
        if (column + i < columns)
            values[i] = row[column + i];
    return values;
}

inline void store_matmul(constant gpu_matmul &job, const thread assignment &work,
                         const device uint *terms, const device float *bias,
                         const device gpu_pair *routing, device float *output, uint row,
                         uint column, float sum) {
    sum = times_factor(sum, terms, work.member * job.rows + column, job.members * job.rows,
                       job.columns);
    device float *target = output + row_start(job.output, row) + work.output_column + column;
    if (job.weighs != 0)
        sum *= routing[row].weight;
    if (job.has_bias != 0)
        sum += bias[work.member * job.rows + column];
    if (job.epilogue == uint(GPU_ADD))
        sum += *target;
    else if (job.epilogue == uint(GPU_GATED))
        sum = let_through(job.gate, *target, sum);
    *target = sum;
}

constant constexpr uint SIMD_ROWS = 4;
constant constexpr uint FEW_TOKENS = 4;
static_assert(4 * SIMD_ROWS == uint(GPU_FEW_ROWS), "four simdgroups share a group's rows");

/* A simdgroup streams four rows of weights, its lanes taking neighbouring pieces. The input stays
 * in registers for all four, and there is no threadgroup memory and no barrier. */
kernel void matmul_few(const device gpu_step &step [[buffer(0)]],
                        const device uint *codes [[buffer(1)]],
                        const device uint *terms [[buffer(2)]],
                        const device float *bias [[buffer(3)]],
                        const device gpu_pair *routing [[buffer(4)]],
                        const device float *input [[buffer(5)]],
                        device float *output [[buffer(6)]],
                        constant gpu_matmul &job [[buffer(8)]],
                        uint3 group [[threadgroup_position_in_grid]],
                        uint simdgroup [[simdgroup_index_in_threadgroup]],
                        uint lane [[thread_index_in_simdgroup]]) {
    assignment work = job.picks != 0 ? assign_pairs(job, routing[group.y].expert, group.y, 1)
                                     : assign_rows(step, job, group);
    uint first_row = (group.x * 4 + simdgroup) * SIMD_ROWS;
    if (work.count == 0 || first_row >= job.rows)
        return;

    /* Rows and tokens past the end repeat the last. */
    uint pieces = pieces_in_row(job.columns), row_starts[SIMD_ROWS], input_starts[FEW_TOKENS];
    float4 sums[FEW_TOKENS];
    UNROLLED for (uint r = 0; r < SIMD_ROWS; r++)
        row_starts[r] = (work.member * job.rows + min(first_row + r, job.rows - 1)) * pieces;
    UNROLLED for (uint t = 0; t < FEW_TOKENS; t++) {
        input_starts[t] = input_start(job, work, work.first + min(t, work.count - 1));
        sums[t] = float4(0.0f);
    }

    for (uint at = lane; at < pieces; at += LANES) {
        float4 x[FEW_TOKENS][4];
        float totals[FEW_TOKENS];
        UNROLLED for (uint t = 0; t < FEW_TOKENS; t++) {
            if (t >= TOKENS)
                continue;
            float4 total = float4(0.0f);
            UNROLLED for (uint i = 0; i < 4; i++) {
                float4 values =
                    load_input(input + input_starts[t], at * PIECE + 4 * i, job.columns);
                total += values;
                x[t][i] = values * place_values();
            }
            totals[t] = sum_of(total);
        }
        UNROLLED for (uint r = 0; r < SIMD_ROWS; r++) {
            piece loaded = load_piece(codes, terms, row_starts[r] + at, job.group_shift);
            UNROLLED for (uint t = 0; t < FEW_TOKENS; t++) {
                if (t >= TOKENS)
                    continue;
                float4 products = loaded.codes[0] * x[t][0];
                UNROLLED for (uint i = 1; i < 4; i++)
                    products = fma(loaded.codes[i], x[t][i], products);
                sums[t][r] = fma(loaded.scale, sum_of(products), sums[t][r]);
                if (pieces_have_bias())
                    sums[t][r] = fma(loaded.bias, totals[t], sums[t][r]);
            }
        }
    }

    /* One lane keeps each sum, so that they are all stored at once. */
    float kept = 0.0f;
    UNROLLED for (uint i = 0; i < FEW_TOKENS * SIMD_ROWS; i++) {
        if (i >= TOKENS * SIMD_ROWS)
            continue;
        float sum = simd_sum(sums[i / SIMD_ROWS][i % SIMD_ROWS]);
        kept = lane == i ? sum : kept;
    }
    uint token = lane / SIMD_ROWS, row = first_row + lane % SIMD_ROWS;
    if (token < work.count && row < job.rows)
        store_matmul(job, work, terms, bias, routing, output, work.first + token, row, kept);
}

constant constexpr uint TILE_ROWS = 64;
constant constexpr uint TILE_TOKENS = 32;
constant constexpr uint TILE_DEPTH = 32;
constant constexpr uint TILE_PITCH = TILE_DEPTH + 4; /* spreads the rows over the banks */

/* The output's row for a token of the tile. */
inline uint tile_row(constant gpu_matmul &job, const thread assignment &work,
                     const device gpu_pair *routing, uint token) {
    return job.picks != 0 ? routing[work.first + token].sorted : work.first + token;
}

/* Several threadgroups, side by side along x, share one of the host's tiles. Each unpacks 64 rows
 * by 32 columns at a time, and each of its four simdgroups sums 16 tokens by 32 rows. */
kernel void matmul_tile(const device gpu_step &step [[buffer(0)]],
                         const device uint *codes [[buffer(1)]],
                         const device uint *terms [[buffer(2)]],
                         const device float *bias [[buffer(3)]],
                         const device gpu_pair *routing [[buffer(4)]],
                         const device float *input [[buffer(5)]],
                         device float *output [[buffer(6)]],
                         constant gpu_matmul &job [[buffer(8)]],
                         uint3 group [[threadgroup_position_in_grid]],
                         uint index [[thread_index_in_threadgroup]],
                         uint simdgroup [[simdgroup_index_in_threadgroup]]) {
    threadgroup float4 weight_quads[TILE_ROWS * TILE_PITCH / 4];
    threadgroup float4 input_quads[TILE_TOKENS * TILE_PITCH / 4];
    threadgroup float *weights = (threadgroup float *)weight_quads;
    threadgroup float *inputs = (threadgroup float *)input_quads;

    assignment work = assign_rows(step, job, group);
    if (job.picks != 0) {
        const device uint *tasks = (const device uint *)routing + job.tasks;
        if (group.y >= tasks[0])
            return;
        const device uint *task = tasks + 1 + 3 * group.y;
        work = assign_pairs(job, task[0], task[1], task[2]);
    }
    uint skipped = group.x % (TOKENS / TILE_TOKENS) * TILE_TOKENS;
    uint first_row = group.x / (TOKENS / TILE_TOKENS) * TILE_ROWS;
    if (skipped >= work.count || first_row >= job.rows)
        return;
    work.first += skipped;
    work.count = min(work.count - skipped, TILE_TOKENS);

    /* A thread fetches one piece of a row of weights, and 8 columns of a token. */
    uint pieces = pieces_in_row(job.columns);
    uint own_row = work.member * job.rows + min(first_row + index / 2, job.rows - 1);
    uint own_token = tile_row(job, work, routing, min(index / 4, work.count - 1));
    const device float *own_input = input + input_start(job, work, own_token);
    threadgroup float4 *weight_place = weight_quads + index / 2 * (TILE_PITCH / 4) + index % 2 * 4;
    threadgroup float4 *input_place = input_quads + index / 4 * (TILE_PITCH / 4) + index % 4 * 2;

    uint token_base = simdgroup / 2 * 16, row_base = simdgroup % 2 * 32;
    simdgroup_float8x8 sums[2][4];
    UNROLLED for (uint i = 0; i < 8; i++)
        sums[i / 4][i % 4] = make_filled_simdgroup_matrix<float, 8>(0.0f);

    for (uint at = 0; at < pieces; at += 2) {
        /* A row may have an odd number of pieces. Zeros of input then meet its last again. */
        piece loaded = load_piece(codes, terms, own_row * pieces + min(at + index % 2, pieces - 1),
                                  job.group_shift);
        uint column = at * PIECE + index % 4 * 8;
        float4 x[2];
        UNROLLED for (uint i = 0; i < 2; i++)
            x[i] = column < job.columns ? load_input(own_input, column + 4 * i, job.columns)
                                        : float4(0.0f);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        UNROLLED for (uint i = 0; i < 4; i++)
            weight_place[i] = weights_of(loaded, i);
        input_place[0] = x[0];
        input_place[1] = x[1];
        threadgroup_barrier(mem_flags::mem_threadgroup); /* the tile is whole */
        if (token_base >= work.count)
            continue;
        UNROLLED for (uint k = 0; k < TILE_DEPTH; k += 8) {
            simdgroup_float8x8 left[2], right[4];
            UNROLLED for (uint t = 0; t < 2; t++)
                simdgroup_load(left[t], inputs + (token_base + 8 * t) * TILE_PITCH + k, TILE_PITCH);
            UNROLLED for (uint r = 0; r < 4; r++)
                simdgroup_load(right[r], weights + (row_base + 8 * r) * TILE_PITCH + k, TILE_PITCH,
                               ulong2(0, 0), true);
            UNROLLED for (uint t = 0; t < 2; t++)
                UNROLLED for (uint r = 0; r < 4; r++)
                    simdgroup_multiply_accumulate(sums[t][r], left[t], right[r], sums[t][r]);
        }
    }

    /* The results pass through the weights' room, as [token][row]. */
    threadgroup_barrier(mem_flags::mem_threadgroup);
    threadgroup float *corner = weights + token_base * TILE_ROWS + row_base;
    UNROLLED for (uint t = 0; t < 2; t++)
        UNROLLED for (uint r = 0; r < 4; r++)
            simdgroup_store(sums[t][r], corner + 8 * (t * TILE_ROWS + r), TILE_ROWS);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    uint row = index % TILE_ROWS;
    if (first_row + row >= job.rows)
        return;
    for (uint token = index / TILE_ROWS; token < work.count; token += 2)
        store_matmul(job, work, terms, bias, routing, output, tile_row(job, work, routing, token),
                     first_row + row, weights[token * TILE_ROWS + row]);
}
