/* Copies the step from pinned memory, and fills in the tokens that the host did not yet know. The
 * next kernel starts sooner after this than after a transfer. */
#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/sample_arguments.h"

KERNEL(ROW_THREADS) load_step(const cuda_load job) {
    constexpr int TOKEN_BYTES = sizeof(cuda_token);
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at * 16 >= job.bytes)
        return;
    const int4 four = ((const int4 *)job.pinned)[at];
    int words[] = {four.x, four.y, four.z, four.w};
    UNROLLED
    for (int i = 0; i < 4; i++) {
        const int offset = at * 16 + i * 4 - job.tokens.offset;
        if (words[i] < 0 && offset >= 0 && offset < job.tokens.count * TOKEN_BYTES &&
            offset % TOKEN_BYTES == offsetof(cuda_token, token))
            words[i] = max(job.earlier[~words[i]].token, 0);
    }
    ((int4 *)job.step)[at] = {words[0], words[1], words[2], words[3]};
}
