#include "backend/offload/store.h"

#include "base/memory.h"

enum { RECORD_ALIGNMENT = 256 };

static store_layer plan_layer(const op *source, bool is_mapped, const cpu_kernels *kernels) {
    store_layer layer = {source};
    const matmul_part *parts = source->experts.parts;
    int32_t members = cpu_moe_members(source);
    for (int32_t part = 0; part < EXPERT_PARTS; part++) {
        const weight *matrix = parts[part].matrix;
        layer.matrices[part] = cpu_matrix_plan(matrix, matrix->format, members, kernels);
        layer.panels_at[part] = layer.record_bytes;
        layer.record_bytes += ROUND_UP(layer.matrices[part].member_bytes, RECORD_ALIGNMENT);
    }
    for (int32_t part = 0; part < EXPERT_PARTS; part++)
        if (parts[part].bias) {
            layer.biases_at[part] = layer.record_bytes;
            layer.record_bytes += ROUND_UP((size_t)layer.matrices[part].member_rows * sizeof(float),
                                           RECORD_ALIGNMENT);
        }
    for (int32_t part = 0; part < EXPERT_PARTS; part++) {
        layer.matrices[part].member_bytes = layer.record_bytes;
        layer.matrices[part].mapped = is_mapped;
    }
    layer.bytes = is_mapped ? 0 : (size_t)members * layer.record_bytes;
    return layer;
}

bool expert_store_plan(expert_store *self, const program *code, bool is_mapped,
                       const cpu_kernels *kernels) {
    size_t count = 0;
    for (size_t i = 0; i < code->op_count; i++)
        count += code->ops[i].kind == OP_EXPERTS;
    *self = (expert_store){code, mem_array(count, sizeof *self->layers), .is_mapped = is_mapped};
    for (size_t i = 0; self->layers && i < code->op_count; i++) {
        if (code->ops[i].kind != OP_EXPERTS)
            continue;
        store_layer *layer = &self->layers[self->layer_count++];
        *layer = plan_layer(&code->ops[i], is_mapped, kernels);
        for (int32_t part = 0; part < EXPERT_PARTS; part++)
            self->thread_bytes =
                MAX(self->thread_bytes, cpu_matrix_scratch_bytes(&layer->matrices[part]));
    }
    return self->layers != NULL;
}

void expert_store_free(expert_store *self) {
    for (int32_t i = 0; i < self->layer_count; i++)
        mem_release(self->layers[i].records, self->layers[i].bytes);
    free(self->layers);
    free(self->scratch);
}

/* Some consecutive experts of a layer, each in so many tasks. */
typedef struct packing {
    const expert_store *store;
    const store_layer *layer;
    int32_t first, shares;
    uint8_t *records;
} packing;

static void pack_share(void *context, int32_t task, int32_t thread) {
    const packing *job = context;
    const store_layer *layer = job->layer;
    int32_t expert = job->first + task / job->shares, share = task % job->shares;
    uint8_t *record = job->records + (size_t)(expert - job->first) * layer->record_bytes;
    for (int32_t part = 0; part < EXPERT_PARTS; part++) {
        const cpu_matrix *matrix = &layer->matrices[part];
        size_t rows = (size_t)matrix->member_rows;
        int32_t end = matrix->member_panels * (share + 1) / job->shares;
        for (int32_t panel = matrix->member_panels * share / job->shares; panel < end; panel++)
            cpu_matrix_pack_panel(matrix, expert * matrix->member_panels + panel,
                                  job->store->scratch + (size_t)thread * job->store->thread_bytes,
                                  record + layer->panels_at[part] +
                                      (size_t)panel * matrix->panel_bytes);
        if (layer->biases_at[part] && share == 0)
            memcpy(record + layer->biases_at[part],
                   layer->source->experts.parts[part].bias + (size_t)expert * rows,
                   rows * sizeof(float));
    }
}

bool expert_store_load(expert_store *self, thread_pool *workers) {
    int32_t threads = self->threads = thread_pool_size(workers);
    if (!(self->scratch = mem_array((size_t)threads, self->thread_bytes)))
        return false;
    for (int32_t i = 0; !self->is_mapped && i < self->layer_count; i++) {
        store_layer *layer = &self->layers[i];
        if (!(layer->records = mem_reserve(layer->bytes, true)))
            return false;
        int32_t members = cpu_moe_members(layer->source);
        packing job = {self, layer, 0, DIV_UP(4 * threads, members), layer->records};
        thread_pool_for(workers, members * job.shares, pack_share, &job);
        for (int32_t part = 0; part < EXPERT_PARTS; part++) {
            cpu_matrix *matrix = &layer->matrices[part];
            matrix->panels = layer->records + layer->panels_at[part];
            weight_forget_rows(matrix->source, 0, matrix->source->rows);
        }
    }
    return true;
}

const uint8_t *expert_store_record(const expert_store *self, int32_t layer, int32_t expert,
                                   thread_pool *workers, uint8_t *room) {
    const store_layer *own = &self->layers[layer];
    if (!self->is_mapped)
        return own->records + (size_t)expert * own->record_bytes;
    packing job = {self, own, expert, 4 * thread_pool_size(workers), room};
    thread_pool_for(workers, job.shares, pack_share, &job);
    return room;
}
