/* DeltaNet in chunks, second part: the spans in turn, with the state in registers. */
#include "backend/cuda/kernels/delta_arguments.h"
#include "backend/cuda/kernels/delta_net.cuh"
#include "backend/cuda/kernels/split.cuh"

constexpr int ROWS = DELTA_CHUNK_ROWS;

/* A warp has the state of 16 values under half of the keys, as the sums of products whose rows are
 * values. Its neighbour has the other half, and each finishes the results of 8 rows of a chunk. */
struct delta_scanner {
    static constexpr int KEYS = DELTA_KEY_SIZE / 2;

    const cuda_delta_net &job;
    const cuda_sequence run;
    const int head, first_value, side, value; /* the last is the lane's, in the block */
    float state[KEYS / 2];

    static DEVICE cuda_delta_shared &shared() {
        return *(cuda_delta_shared *)shared_bytes;
    }

    /* Of the lane's two values, which are 8 apart. */
    DEVICE bool is_real(int which) const {
        return first_value + value + 8 * which < job.value_size;
    }

    /* Calls `visit` with each pair of the lane's items, and its place in a slot. */
    template <class Visit> DEVICE void for_each_pair(int slot, Visit visit) {
        const int column = head * job.value_size + first_value + value;
        float *first = job.states + slot * job.slot_floats + column * DELTA_KEY_SIZE + side * KEYS +
                       lane_id() % 4 * 2;
        UNROLLED
        for (int which = 0; which < 2; which++) {
            if (!is_real(which))
                break;
            UNROLLED
            for (int key = 0; key < KEYS; key += 8)
                visit(state + key / 2 + 2 * which,
                      (float2 *)(first + 8 * which * DELTA_KEY_SIZE + key));
        }
    }

    DEVICE void load(int slot) {
        for_each_pair(slot, [](float *pair, const float2 *stored) {
            const float2 two = __ldcg(stored);
            pair[0] = two.x, pair[1] = two.y;
        });
    }

    DEVICE void save(int slot) {
        for_each_pair(slot, [](const float *pair, float2 *stored) {
            *stored = {pair[0], pair[1]};
        });
    }

    /* One warp copies a chunk. The rows of other sequences become zeros. */
    DEVICE void fetch(int first, int key_head, cuda_delta_row *stage) const {
        constexpr int HEAD_PIECES = DELTA_KEY_SIZE / 4, VALUE_PIECES = DELTA_BLOCK_VALUES / 4;
        const delta_layout layout(job);
        const int lane = lane_id();
        const bool is_value = lane < VALUE_PIECES;
        const bool real = !is_value || first_value + 4 * lane < job.value_size;
        const float *heads = float_row(job.mixed, first) + key_head * 2 * DELTA_KEY_SIZE + 4 * lane;
        const float *rest =
            float_row(job.mixed, first) + 4 * lane +
            (is_value ? layout.mixed_values + head * job.value_size + first_value
                      : layout.mixed_gates + head * int(sizeof(cuda_delta_terms) / 4) -
                            DELTA_BLOCK_VALUES);
        auto copy_row = [&](int row, bool inside) {
            uint4 *target = (uint4 *)(stage + row) + lane;
            copy_async_or_zero(target, heads, inside);
            copy_async_or_zero(target + HEAD_PIECES, heads + DELTA_KEY_SIZE, inside);
            if (2 * HEAD_PIECES + lane < sizeof *stage / 16)
                copy_async_or_zero(target + 2 * HEAD_PIECES, rest, inside && real);
            heads += job.mixed.pitch, rest += job.mixed.pitch;
        };
        const int begin = run.first_row - first, end = begin + run.row_count;
        if (begin <= 0 && end >= ROWS) {
            UNROLLED
            for (int row = 0; row < ROWS; row++)
                copy_row(row, true);
        } else if (end > 0) {
#pragma unroll 2
            for (int row = 0; row < ROWS; row++)
                copy_row(row, row >= begin && row < end);
        }
        commit_copies();
    }

    /* All warps meet twice for each span, the one that copies in a loop of its own. */
    static DEVICE void meet() {
        asm volatile("bar.sync 0;" ::: "memory");
    }

    /* Takes the rows of a stage from `begin` through `last`. Their results replace their values,
     * the lane's from `results` on. */
    DEVICE void advance(const cuda_delta_row *stage, int begin, int last,
                        float *const (&results)[2]) {
        const int lane = lane_id(), across = lane / 16 * 8 + lane % 8, pair = lane % 4 * 2;
        float halves[2][2][8] = {}; /* sums in two parts wait less for each other */
        UNROLLED
        for (int at = 0; at < KEYS; at += 16) {
            const split<4> left = split<4>::of(state + at / 2);
            const int column = side * KEYS + at + lane / 8 % 2 * 8;
            multiply_add(halves[0][at / 16 % 2], left,
                         load_split<false>(stage[across].key, column));
            multiply_add(halves[1][at / 16 % 2], left,
                         load_split<false>(stage[across ^ 8 * side].query, column));
        }
        float recalled[8], read[8]; /* the second has the warp's own rows first */
        UNROLLED
        for (int i = 0; i < 8; i++) {
            recalled[i] = halves[0][0][i] + halves[0][1][i];
            read[i] = halves[1][0][i] + halves[1][1][i];
        }
        UNROLLED
        for (int i = 0; i < 3; i++) {
            const float *four = i < 2 ? recalled + 4 * i : read + 4;
            *(float4 *)shared().sums[i][threadIdx.x ^ 32] = {four[0], four[1], four[2], four[3]};
        }
        float values[8], decays[4];
        UNROLLED
        for (int i = 0; i < 8; i++) {
            const cuda_delta_row &row = stage[i / 4 * 8 + pair + i % 2];
            values[i] = row.values[value + i / 2 % 2 * 8];
            decays[i / 4 * 2 + i % 2] = row.terms.decay;
        }
        const cuda_delta_terms &terms = stage[lane % 16].terms;
        const split<4> to_changes = load_split<true>(terms.changes, lane / 16 * 8);
        const split<4> to_results = load_split<true>(terms.results, side * 8);
        const float decay = stage[begin].terms.span_decay;
        meet();

        UNROLLED
        for (int i = 0; i < 3; i++) {
            const float4 other = *(const float4 *)shared().sums[i][threadIdx.x];
            float *four = i < 2 ? recalled + 4 * i : read;
            four[0] += other.x, four[1] += other.y, four[2] += other.z, four[3] += other.w;
        }
        auto inside = [&](int row) { return row >= begin && row <= last; };
        UNROLLED
        for (int i = 0; i < 8; i++)
            values[i] = inside(i / 4 * 8 + pair + i % 2)
                            ? values[i] - decays[i / 4 * 2 + i % 2] * recalled[i]
                            : 0;
        const split<4> surprises = split<4>::of(values);
        float sums[8] = {};
        multiply_add(sums, surprises, to_changes);
        UNROLLED
        for (int i = 0; i < 4; i++)
            read[i] *= side ? decays[2 + i % 2] : decays[i % 2];
        multiply_add<8>(read, surprises, to_results);
        UNROLLED
        for (int i = 0; i < KEYS / 2; i++)
            state[i] *= decay;
        const split<4> changes = split<4>::of(sums);
        UNROLLED
        for (int at = 0; at < KEYS; at += 16)
            multiply_add(state + at / 2, changes,
                         load_split<true>(stage[lane % 16].key, side * KEYS + at + lane / 16 * 8));
        UNROLLED
        for (int i = 0; i < 4; i++)
            if (inside(8 * side + pair + i % 2) & is_real(i / 2))
                results[i % 2][i / 2 * 8] = read[i];
    }
};

/* A block has DELTA_BLOCK_VALUES of one head of one sequence. */
KERNEL(DELTA_SCAN_THREADS, 2) delta_scan(const __grid_constant__ cuda_delta_net job) {
    constexpr int STAGES = DELTA_CHUNK_STAGES;
    release_next();
    const cuda_sequence run = sequence_at(job, blockIdx.y);
    const int each = div_up(job.value_size, DELTA_BLOCK_VALUES), head = blockIdx.x / each;
    const int warp = warp_id();
    const int start = run.first_row / ROWS * ROWS, end = run.first_row + run.row_count;
    delta_scanner scanner = {job,      run,
                             head,     int(blockIdx.x % each * DELTA_BLOCK_VALUES),
                             warp % 2, warp / 2 * 16 + lane_id() / 4};
    const int column = delta_layout(job).mixed_values + head * job.value_size +
                       scanner.first_value + scanner.value;
    auto &stages = scanner.shared().stages;
    if (warp == DELTA_SCAN_WORKERS / 32) {
        const int key_head = head / (job.value_heads / job.key_heads);
        await_earlier();
#pragma unroll 1
        for (int i = 0, first = start - (STAGES - 1) * ROWS; first < end; i++, first += ROWS) {
            if (first >= start) {
                await_copies<STAGES - 2>();
                scanner.meet();
            }
            scanner.fetch(start + i * ROWS, key_head, stages[i % STAGES]);
            for (int begin = max(run.first_row - first, 0); first >= start;) {
                begin = stages[(i + 1) % STAGES][begin].terms.last + 1;
                scanner.meet();
                if (begin == min(end - first, ROWS))
                    break;
                scanner.meet();
            }
        }
        return;
    }
    if (run.state >= 0)
        scanner.load(run.state);
    await_earlier();
    int own_save = -1; /* the row, if any, that is saved where the state came from */
    float *results[2];
    UNROLLED
    for (int i = 0; i < 2; i++)
        results[i] =
            float_row(job.mixed, start + 8 * scanner.side + lane_id() % 4 * 2 + i) + column;
    for (int first = start, turn = 0; first < end; first += ROWS) {
        scanner.meet();
        const cuda_delta_row *stage = stages[turn];
        const int count = min(end - first, ROWS);
        for (int begin = max(run.first_row - first, 0);;) {
            const int last = stage[begin].terms.last, slot = stage[begin].terms.save;
            scanner.advance(stage, begin, last, results);
            if (slot >= 0) {
                scanner.save(slot);
                if (slot == run.state)
                    own_save = first + last;
                else
                    save_history<DELTA_SCAN_WORKERS>(job, run, first + last, slot);
            }
            if ((begin = last + 1) == count)
                break;
            scanner.meet();
        }
        for (float *&row : results)
            row += ROWS * job.mixed.pitch;
        turn = turn + 1 == STAGES ? 0 : turn + 1;
    }
    /* The other slots needed the old inputs that this one had. */
    if (own_save >= 0)
        save_history<DELTA_SCAN_WORKERS>(job, run, own_save, run.state);
}
