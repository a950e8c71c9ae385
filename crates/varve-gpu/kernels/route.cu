// Picks each row's experts, decides where each one is computed, and adds up their outputs.
//
// HIDDEN, EXPERTS, USED.
#include "activations.cuh"
#include "expert_cache.cuh"
#include "mailbox.cuh"
#include "routing.cuh"

constexpr int ROUTE_THREADS = 512;

struct SHARED_WITH_HOST PickArgs {
    u64* stamp;
    const float* logits;
    u32* experts;
    float* weights;
    u32 stride;
    u32 rows;
};

// For a prompt, whose experts the host places. A warp per row.
KERNEL(pick, 128, 1, PickArgs) {
    await_predecessor(args.stamp);
    const u32 row = blockIdx.x * 4 + warp_id();
    if (row < args.rows)
        pick_experts(args.logits + u64(row) * args.stride, args.experts + row * USED,
                     args.weights + row * USED);
}

struct SHARED_WITH_HOST Policy {
    u32 step;
    float pcie_share;  // of the misses
    // Whether each layer may name an expert for a background copy: one that the PCIe link reaches, or one that it
    // does not.
    u32 admit_reachable;
    u32 admit_unreachable;
};

enum Place { IN_VRAM, OVER_PCIE, ON_CPU };

struct SHARED_WITH_HOST RouteArgs {
    u64* stamp;
    const float* logits;
    const float* x;
    const Policy* policy;
    Routed* routed;
    ExpertJob* jobs;
    u32* inputs;   // per output row of the GPU: the row that it is for
    u32* outputs;  // per use: its output row
    float* weights;
    u16* routing;  // per use, for the host: its expert, and its Place from bit 14 on
    Admission* admission;
    const Prefetches* prefetches;  // null if nothing was fetched ahead for this layer
    CacheTable cache;
    Mailbox mailbox;
    SlotPool pool;
    u32 first_expert;
    u32 expert_set;
    u32 logit_stride;
    u32 x_stride;
    u32 rows;
};

// One layer's experts, as one step sees them.
struct Layer {
    u8* address[EXPERTS];  // in its slot, or else on the host
    float heat[EXPERTS];
    u32 slot[EXPERTS];
    u32 rows[EXPERTS];  // a bit for each row that uses it
    u16 first_output[EXPERTS];
    u8 place[EXPERTS];
    bool is_prefetched[EXPERTS];
    u32 chosen[MAX_USES];
    u16 misses[MAX_USES];
    u16 ranked_misses[MAX_USES];
    u32 hit_count, reachable, gpu_uses, cpu_uses, cpu_rows;
    u32 hottest_unreachable;  // its heat, with the expert in the low ten bits
};

// The hottest misses cross PCIe. They get the first jobs, so that the PCIe link starts at once.
DEVICE void place_expert(const RouteArgs& args, Layer& layer, u32 expert, u32 pcie_jobs) {
    Place place = IN_VRAM;
    u32 job = 0;
    if (layer.slot[expert] < FILLING) {
        job = pcie_jobs + atomicAdd(&layer.hit_count, 1u);
    } else if (layer.address[expert]) {
        for (u32 i = 0; i < layer.reachable; ++i) {
            const u32 other = layer.misses[i];
            job += layer.heat[other] > layer.heat[expert] ||
                   (layer.heat[other] == layer.heat[expert] && other < expert);
        }
        layer.ranked_misses[job] = expert;
        place = job < pcie_jobs ? OVER_PCIE : ON_CPU;
    } else {
        place = ON_CPU;
        atomicMax(&layer.hottest_unreachable, (order_key(layer.heat[expert]) & ~1023u) | expert);
    }
    const u32 uses = __popc(layer.rows[expert]),
              first = atomicAdd(place == ON_CPU ? &layer.cpu_uses : &layer.gpu_uses, uses);
    layer.place[expert] = place, layer.first_output[expert] = first;
    if (place == ON_CPU) atomicOr(&layer.cpu_rows, layer.rows[expert]);
    else args.jobs[job] = {layer.address[expert], nullptr, first, uses};
}

DEVICE void post_misses(const RouteArgs& args, const Layer& layer, u32 ticket) {
    for (u32 rows = layer.cpu_rows; rows != 0; rows &= rows - 1) {
        const u32 row = __ffs(rows) - 1;
        const float4* from = reinterpret_cast<const float4*>(args.x + row * args.x_stride);
        for (u32 at = threadIdx.x; at < HIDDEN / 4; at += ROUTE_THREADS)
            reinterpret_cast<float4*>(args.mailbox.inputs + row * HIDDEN)[at] = from[at];
    }
    if (threadIdx.x == 0)
        args.mailbox.header->expert_set = args.expert_set, args.mailbox.header->misses = layer.cpu_uses;
    __syncthreads();
    // The last thread, because the first warps go on to look for victims.
    if (threadIdx.x == ROUTE_THREADS - 1) store_release_system(&args.mailbox.header->request, ticket);
}

// Gives slots to the experts that cross PCIe, and to the hottest one that does not.
DEVICE void assign_slots(const RouteArgs& args, const Layer& layer, const Policy& policy, u32 pcie_jobs) {
    const bool admits_unreachable = policy.admit_unreachable && layer.hottest_unreachable != 0;
    const u32 wanted =
        admits_unreachable ? pcie_jobs + 1 : min(pcie_jobs + policy.admit_reachable, layer.reachable);
    const auto in_use = [&](u32 owner) {
        return owner - args.first_expert < EXPERTS && layer.rows[owner - args.first_expert] != 0;
    };
    for (u32 job = warp_id(); job < wanted; job += ROUTE_THREADS / 32) {
        const u32 expert = job == pcie_jobs && admits_unreachable ? layer.hottest_unreachable % 1024
                                                                  : layer.ranked_misses[job];
        const u32 numbered = args.first_expert + expert;
        if (layer.slot[expert] == FILLING) continue;
        const Victim victim = find_victim(args.cache, args.pool, policy.step, policy.step * 251 + args.expert_set,
                                          job, wanted, in_use);
        if (lane_id() != 0 || victim.slot == NOWHERE) continue;
        if (job < pcie_jobs) {
            args.jobs[job].fill = args.cache.slot_address[victim.slot];
            give_slot(args.cache, victim.slot, numbered);
        } else if (victim.heat < layer.heat[expert]) {
            evict(args.cache, victim.slot);
            args.cache.owner[victim.slot] = args.cache.slot_of[numbered] = FILLING;
            *args.admission = {numbered, victim.slot};
        }
    }
}

// For decode rows. One block.
KERNEL(route, ROUTE_THREADS, 1, RouteArgs) {
    __shared__ Layer layer;
    const Policy policy = *args.policy;
    const u32 ticket = args.routed->ticket + 1, uses = args.rows * USED;
    for (u32 expert = threadIdx.x; expert < EXPERTS; expert += ROUTE_THREADS) {
        const u32 numbered = args.first_expert + expert, slot = args.cache.slot_of[numbered];
        layer.heat[expert] = args.cache.heat[numbered].at(policy.step);
        layer.address[expert] =
            slot < FILLING ? args.cache.slot_address[slot] : args.cache.host_address[numbered];
        layer.slot[expert] = slot, layer.rows[expert] = 0, layer.is_prefetched[expert] = false;
    }
    if (threadIdx.x == 0)
        layer.hit_count = layer.reachable = layer.gpu_uses = layer.cpu_uses = layer.cpu_rows =
            layer.hottest_unreachable = 0;
    __syncthreads();
    if (args.prefetches && threadIdx.x < MAX_PREFETCHES) {
        const Prefetch prefetch = args.prefetches->list[threadIdx.x];
        if (prefetch.to) layer.is_prefetched[prefetch.expert] = true;
    }
    await_predecessor(args.stamp);

    for (u32 row = warp_id(); row < args.rows; row += ROUTE_THREADS / 32) {
        pick_experts(args.logits + row * args.logit_stride, layer.chosen + row * USED,
                     args.weights + row * USED);
        for (u32 rank = lane_id(); rank < USED; rank += 32) {
            const u32 expert = layer.chosen[row * USED + rank];
            const bool is_first = atomicOr(&layer.rows[expert], 1u << row) == 0;
            if (is_first && layer.slot[expert] >= FILLING && layer.address[expert])
                layer.misses[atomicAdd(&layer.reachable, 1u)] = expert;
        }
    }
    __syncthreads();
    const u32 pcie_jobs = u32(float(layer.reachable) * policy.pcie_share + 0.5f);
    for (u32 use = threadIdx.x; use < uses; use += ROUTE_THREADS) {
        const u32 expert = layer.chosen[use];
        if (u32(__ffs(layer.rows[expert]) - 1) == use / USED) place_expert(args, layer, expert, pcie_jobs);
    }
    __syncthreads();
    for (u32 use = threadIdx.x; use < uses; use += ROUTE_THREADS) {
        const u32 expert = layer.chosen[use], row = use / USED,
                  earlier = __popc(layer.rows[expert] & ((1u << row) - 1));
        const u32 output = layer.first_output[expert] + earlier, place = layer.place[expert];
        if (place == ON_CPU) args.mailbox.misses[output] = {expert, row, output};
        else args.inputs[output] = row;
        args.outputs[use] = place == ON_CPU ? output | ON_HOST : output;
        args.routing[use] = u16(expert | (layer.is_prefetched[expert] ? u32(OVER_PCIE) : place) << 14);
        if (earlier > 0) continue;
        const float heat = layer.heat[expert] += float(__popc(layer.rows[expert]));
        args.cache.heat[args.first_expert + expert] = {heat, policy.step};
    }
    if (threadIdx.x == 0) {
        args.routed->pcie_jobs = pcie_jobs;
        args.routed->jobs = pcie_jobs + layer.hit_count, args.routed->posted = layer.cpu_uses > 0;
        if (layer.cpu_uses > 0) args.routed->ticket = ticket;
    }
    if (layer.cpu_uses > 0) post_misses(args, layer, ticket);
    assign_slots(args, layer, policy, pcie_jobs);
}

struct SHARED_WITH_HOST PublishArgs {
    u64* stamp;
    CacheTable cache;
    const Admission* admissions;
    u32 count;
};

// Follows the background copies in their stream. A step that runs meanwhile may see either state of a word.
KERNEL(publish_admissions, 64, 1, PublishArgs) {
    for (u32 i = threadIdx.x; i < args.count; i += 64) {
        const Admission admission = args.admissions[i];
        args.cache.slot_of[admission.expert] = admission.slot;
        __threadfence();
        args.cache.owner[admission.slot] = admission.expert;
    }
}

struct SHARED_WITH_HOST CombineArgs {
    u64* stamp;
    const u32* outputs;
    const float* weights;
    const float* gpu_outputs;
    const float* host_outputs;
    const float* shared_outputs;  // null without a shared expert
    const float* shared_logits;
    Output residual;
    u32 shared_stride;
};

// Adds the experts in routing order, wherever they were computed. Grid: (HIDDEN / 128, rows).
KERNEL(combine, 128, 1, CombineArgs) {
    const u32 row = blockIdx.y, column = min(blockIdx.x * 128 + threadIdx.x, u32(HIDDEN - 1));
    const float* sources[USED];
    float weights[USED], values[USED], sum = 0.0f;
#pragma unroll
    for (int rank = 0; rank < USED; ++rank) {
        const u32 output = args.outputs[row * USED + rank];
        sources[rank] =
            (output & ON_HOST ? args.host_outputs : args.gpu_outputs) + u64(output & ~ON_HOST) * HIDDEN;
        weights[rank] = args.weights[row * USED + rank];
    }
    const float shared_weight =
        args.shared_outputs ? sigmoid(args.shared_logits[u64(row) * args.shared_stride]) : 0.0f;
    await_predecessor(args.stamp);
#pragma unroll
    for (int rank = 0; rank < USED; ++rank) values[rank] = __ldcv(sources[rank] + column);
    const float shared = args.shared_outputs ? args.shared_outputs[u64(row) * HIDDEN + column] : 0.0f;
#pragma unroll
    for (int rank = 0; rank < USED; ++rank) sum = fmaf(weights[rank], values[rank], sum);
    if (blockIdx.x * 128 + threadIdx.x < HIDDEN)
        args.residual.put(row, column, HIDDEN, fmaf(shared_weight, shared, sum));
}
