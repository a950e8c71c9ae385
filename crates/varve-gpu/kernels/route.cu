// MoE routing: picks each row's experts, decides where each expert is computed, and adds up their outputs.
//
// A use is one row going through one expert, numbered `row * USED + rank`. A job is one expert with its
// uses. In decode, an expert that misses the cache is either read by the GPU over PCIe or computed by the
// CPU. It is reachable if it lies in pinned memory, where the GPU can read it.
//
// Constants, besides those of routing.cuh:
//   HIDDEN: the model's width.
#include "activations.cuh"
#include "expert_cache.cuh"
#include "mailbox.cuh"
#include "routing.cuh"

constexpr int ROUTE_THREADS = 512;

struct SHARED_WITH_HOST PickArgs {
    u64* stamp;
    const float* logits;  // [row][stride]
    const float* biases;  // see `pick_experts`
    u32* experts;         // [row][USED]
    float* weights;       // [row][USED]
    u32 stride;
    u32 rows;
};

// Prefill: picks each row's experts, and leaves their placement to the host. A warp takes one row.
// Grid: rows / 4.
KERNEL(pick, 128, 1, PickArgs) {
    await_predecessor(args.stamp);
    const u32 row = blockIdx.x * 4 + warp_id();
    if (row < args.rows)
        pick_experts(args.logits + u64(row) * args.stride, args.biases, args.experts + row * USED,
                     args.weights + row * USED);
}

// How this step treats cache misses. The host writes it before each step.
struct SHARED_WITH_HOST Policy {
    u32 step;  // the step's number, which is the clock of `Heat`
    // The fraction of the reachable misses that the GPU reads over PCIe. If it is negative, misses are split
    // so that PCIe and the CPU finish together, by the next three times.
    float pcie_share;
    float pcie_seconds;     // for an expert to cross PCIe
    float cpu_seconds;      // for an expert with one use on the CPU
    float cpu_use_seconds;  // for each further use there
    // How many of the CPU's misses each layer may admit to the cache by background copies: reachable ones,
    // and at most one unreachable one. Together they are at most MAX_ADMISSIONS.
    u32 admit_reachable;
    u32 admit_unreachable;
};

// Where an expert's weights are read from, or that the CPU computes it.
enum Place { IN_VRAM, OVER_PCIE, ON_CPU };

struct SHARED_WITH_HOST RouteArgs {
    u64* stamp;
    const float* logits;  // [row][logit_stride]
    const float* biases;  // see `pick_experts`
    const float* x;       // [row][x_stride]: the experts' input, which is sent to the CPU for its misses
    const Policy* policy;
    Routed* routed;
    ExpertJob* jobs;
    u32* inputs;     // for each output row of the GPU: the row of `x` that it is computed from
    u32* outputs;    // for each use: its output row, with ON_HOST if the CPU computes it
    float* weights;  // for each use: its routing weight
    // For each use, for the host's counters: its expert, with its `Place` from bit 14 on.
    u16* routing;
    SlotEntry* admissions;   // [MAX_ADMISSIONS]: receives the experts to copy in the background
    Prefetches* prefetches;  // null if nothing was fetched ahead for this layer
    CacheTable cache;
    Mailbox mailbox;
    SlotPool pool;
    u32 first_expert;  // the number of this layer's first expert in `cache`
    u32 expert_set;    // names this layer's experts to the CPU
    u32 expert_bytes;
    u32 posts_always;  // whether the host needs a request even for a layer without misses
    u32 logit_stride;
    u32 x_stride;
    u32 rows;
};

// The state of routing one layer, in shared memory.
struct Layer {
    u8* address[EXPERTS];  // in its slot, or else on the host
    float heat[EXPERTS];
    u32 slot[EXPERTS];
    u32 rows[EXPERTS];          // a bit for each row that uses it
    u16 first_output[EXPERTS];  // the output row of its first use
    u16 rank[EXPERTS];          // a reachable miss's place in `ranked_misses`
    u8 place[EXPERTS];
    bool is_prefetched[EXPERTS];
    u32 chosen[MAX_USES];         // for each use: its expert
    u16 misses[MAX_USES];         // the reachable misses, in any order
    u16 ranked_misses[MAX_USES];  // the same, in the order in which PCIe takes them
    u32 heavy_hits;               // the chosen experts that are cached and have many uses
    u32 placed_heavy;             // those of them that have their job
    u32 light_hits;               // the other cached ones that have their job
    u32 reachable;                // the length of `misses`
    u32 unreachable;              // the other misses, and their uses
    u32 unreachable_uses;
    u32 pcie_jobs;
    u32 gpu_uses;
    u32 cpu_uses;
    u32 cpu_rows;             // a bit for each row whose input the CPU needs
    u32 hottest_unreachable;  // its heat, with the expert in the low ten bits
    // The prefetch that was stopped midway, and the bytes that it has brought. They are 0 if there is none.
    Prefetch unfinished;
    u32 unfinished_bytes;
    u32 all_prefetched_bytes;

    DEVICE bool is_unfinished(u32 expert) const {
        return unfinished_bytes != 0 && unfinished.expert == expert;
    }
    // Whether `use` is its expert's first, whose thread decides for that expert.
    DEVICE bool is_first(u32 use) const { return u32(__ffs(rows[chosen[use]]) - 1) == use / USED; }
};

// A warp stops the prefetching for this layer, and enters the experts that have been copied in the cache.
// Their last chunks arrive before the next kernel starts.
DEVICE void stop_prefetching(const RouteArgs& args, Layer& layer) {
    const u32 chunks_each = ceil_div(args.expert_bytes, PREFETCH_CHUNK_BYTES);
    const u32 stopped_at = lane_id() == 0 ? atomicExch(&args.prefetches->chunks, PREFETCH_STOPPED) : 0;
    const u32 begun = __shfl_sync(FULL_WARP, stopped_at, 0);
    if (lane_id() >= args.prefetches->count || begun <= lane_id() * chunks_each) return;
    const Prefetch prefetch = args.prefetches->list[lane_id()];
    const u32 own_chunks = begun - lane_id() * chunks_each;
    if (!prefetch.to) return;
    atomicAdd(&layer.all_prefetched_bytes,
              own_chunks < chunks_each ? own_chunks * PREFETCH_CHUNK_BYTES : args.expert_bytes);
    if (own_chunks < chunks_each) {
        layer.unfinished = prefetch;
        layer.unfinished_bytes = own_chunks * PREFETCH_CHUNK_BYTES;
        return;
    }
    give_slot(args.cache, prefetch.slot, args.first_expert + prefetch.expert);
    layer.slot[prefetch.expert] = prefetch.slot;
    layer.address[prefetch.expert] = prefetch.to;
    layer.is_prefetched[prefetch.expert] = true;
}

// Notes a chosen expert that misses the cache.
DEVICE void list_miss(const RouteArgs& args, Layer& layer, u32 expert) {
    if (layer.address[expert]) {
        layer.misses[atomicAdd(&layer.reachable, 1u)] = expert;
        if (layer.is_unfinished(expert))
            give_slot(args.cache, layer.unfinished.slot, args.first_expert + expert);
    } else {
        atomicAdd(&layer.unreachable, 1u);
        atomicAdd(&layer.unreachable_uses, u32(__popc(layer.rows[expert])));
        atomicMax(&layer.hottest_unreachable, (order_key(layer.heat[expert]) & ~1023u) | expert);
    }
}

// Ranks a reachable miss, and counts it if it is to cross PCIe. An unfinished prefetch comes first. Then come
// the experts with the most uses, which cost the CPU more and PCIe the same, and among those the hottest,
// since what crosses PCIe stays in the cache.
DEVICE void rank_miss(const RouteArgs& args, Layer& layer, const Policy& policy, u32 expert) {
    const auto key_of = [&](u32 miss) {
        const u32 uses = layer.is_unfinished(miss) ? 63 : __popc(layer.rows[miss]);
        return u64(uses) << 48 | u64(__float_as_uint(layer.heat[miss])) << 16 | miss;
    };
    const u64 key = key_of(expert);
    u32 rank = 0;
    u32 cpu_uses = layer.unreachable_uses;
    u32 prefetched_bytes = 0;
    for (u32 i = 0; i < layer.reachable; ++i) {
        const u32 other = layer.misses[i];
        if (key_of(other) > key) ++rank;
        else cpu_uses += __popc(layer.rows[other]);
        if (layer.is_unfinished(other)) prefetched_bytes = layer.unfinished_bytes;
    }
    layer.rank[expert] = rank;
    layer.ranked_misses[rank] = expert;

    // The times of PCIe if it takes this miss with those before it, and of the CPU if it takes it with the
    // rest.
    const u32 cpu_experts = layer.unreachable + layer.reachable - rank;
    const float on_pcie =
        policy.pcie_seconds * (float(rank + 1) - float(prefetched_bytes) / float(args.expert_bytes));
    const float on_cpu =
        policy.cpu_seconds * float(cpu_experts) + policy.cpu_use_seconds * float(cpu_uses - cpu_experts);
    const bool is_for_pcie = policy.pcie_share < 0.0f
                                 ? on_pcie < on_cpu
                                 : rank < u32(float(layer.reachable) * policy.pcie_share + 0.5f);
    if (is_for_pcie || layer.is_unfinished(expert)) atomicMax(&layer.pcie_jobs, rank + 1);
}

// An expert with many uses takes long, so its job comes early, and shorter ones fill the GPU at the end.
DEVICE bool is_heavy(const Layer& layer, u32 expert) { return __popc(layer.rows[expert]) > 2; }

// Decides where a chosen expert is computed, and writes its job unless the CPU computes it. The misses that
// are read over PCIe get the first jobs, so that their transfers start at once.
DEVICE void place_expert(const RouteArgs& args, Layer& layer, u32 expert) {
    Place place = ON_CPU;
    u32 job = 0;
    if (layer.slot[expert] < RESERVED) {
        place = IN_VRAM;
        job =
            layer.pcie_jobs + (is_heavy(layer, expert) ? atomicAdd(&layer.placed_heavy, 1u)
                                                       : layer.heavy_hits + atomicAdd(&layer.light_hits, 1u));
    } else if (layer.address[expert] && layer.rank[expert] < layer.pcie_jobs) {
        place = OVER_PCIE;
        job = layer.rank[expert];
    }
    const u32 uses = __popc(layer.rows[expert]);
    const u32 first = atomicAdd(place == ON_CPU ? &layer.cpu_uses : &layer.gpu_uses, uses);
    layer.place[expert] = place;
    layer.first_output[expert] = first;
    if (place == ON_CPU) atomicOr(&layer.cpu_rows, layer.rows[expert]);
    else
        args.jobs[job] = {layer.address[expert],
                          layer.is_unfinished(expert) ? layer.unfinished.to : nullptr,
                          first,
                          uses,
                          expert,
                          0};
}

// Copies the inputs that the CPU needs to the mailbox, and posts the request.
DEVICE void post_misses(const RouteArgs& args, const Layer& layer, u32 ticket) {
    for (u32 rows = layer.cpu_rows; rows != 0; rows &= rows - 1) {
        const u32 row = __ffs(rows) - 1;
        const float4* from = reinterpret_cast<const float4*>(args.x + row * args.x_stride);
        for (u32 at = threadIdx.x; at < HIDDEN / 4; at += ROUTE_THREADS)
            reinterpret_cast<float4*>(args.mailbox.inputs + row * HIDDEN)[at] = from[at];
    }
    if (threadIdx.x == 0) {
        args.mailbox.header->expert_set = args.expert_set;
        args.mailbox.header->misses = layer.cpu_uses;
    }
    __syncthreads();
    // The last thread does this slow store, because the first warps go on to `assign_slots`.
    if (threadIdx.x == ROUTE_THREADS - 1) store_release_system(&args.mailbox.header->request, ticket);
}

// Gives cache slots to the experts that are read over PCIe. If the policy allows, the first other misses get
// slots too, for the host to fill in the background.
DEVICE void assign_slots(const RouteArgs& args, const Layer& layer, const Policy& policy) {
    const u32 pcie_jobs = layer.pcie_jobs;
    const u32 reachable = min(pcie_jobs + policy.admit_reachable, layer.reachable);
    const u32 wanted = reachable + min(policy.admit_unreachable, layer.unreachable);
    const auto in_use = [&](u32 owner) {
        return owner - args.first_expert < EXPERTS && layer.rows[owner - args.first_expert] != 0;
    };
    for (u32 job = warp_id(); job < wanted; job += ROUTE_THREADS / 32) {
        const u32 expert = job < reachable ? layer.ranked_misses[job] : layer.hottest_unreachable % 1024;
        const u32 global_id = args.first_expert + expert;
        if (layer.slot[expert] == RESERVED || layer.is_unfinished(expert)) continue;
        const Victim victim = find_victim(args.cache, args.pool, policy.step,
                                          policy.step * 251 + args.expert_set, job, wanted, in_use);
        if (lane_id() != 0 || victim.slot == NOWHERE) continue;
        if (job < pcie_jobs) {
            args.jobs[job].fill = args.cache.slot_address[victim.slot];
            give_slot(args.cache, victim.slot, global_id);
        } else if (victim.heat < layer.heat[expert]) {
            evict(args.cache, victim.slot);
            args.cache.owner[victim.slot] = args.cache.slot_of[global_id] = RESERVED;
            args.admissions[job - pcie_jobs] = {global_id, victim.slot};
        }
    }
}

// Decode: picks each row's experts, writes the GPU's jobs, posts the CPU's share to the mailbox, and updates
// the expert cache. Grid: one block.
KERNEL(route, ROUTE_THREADS, 1, RouteArgs) {
    __shared__ Layer layer;
    const Policy policy = *args.policy;
    const u32 ticket = args.routed->ticket + 1;
    const u32 uses = args.rows * USED;
    for (u32 expert = threadIdx.x; expert < EXPERTS; expert += ROUTE_THREADS) {
        const u32 global_id = args.first_expert + expert;
        const u32 slot = args.cache.slot_of[global_id];
        layer.heat[expert] = args.cache.heat[global_id].at(policy.step);
        layer.address[expert] =
            slot < RESERVED ? args.cache.slot_address[slot] : args.cache.host_address[global_id];
        layer.slot[expert] = slot;
        layer.rows[expert] = 0;
        layer.is_prefetched[expert] = false;
    }
    if (threadIdx.x == 0) {
        layer.heavy_hits = layer.placed_heavy = layer.light_hits = layer.reachable = layer.unreachable =
            layer.unreachable_uses = layer.pcie_jobs = 0;
        layer.gpu_uses = layer.cpu_uses = layer.cpu_rows = layer.hottest_unreachable =
            layer.unfinished_bytes = layer.all_prefetched_bytes = 0;
    }
    __syncthreads();
    await_predecessor(args.stamp);

    if (args.prefetches && warp_id() == ROUTE_THREADS / 32 - 1) stop_prefetching(args, layer);
    for (u32 row = warp_id(); row < args.rows; row += ROUTE_THREADS / 32) {
        pick_experts(args.logits + row * args.logit_stride, args.biases, layer.chosen + row * USED,
                     args.weights + row * USED);
        for (u32 rank = lane_id(); rank < USED; rank += 32)
            atomicOr(&layer.rows[layer.chosen[row * USED + rank]], 1u << row);
    }
    __syncthreads();
    for (u32 use = threadIdx.x; use < uses; use += ROUTE_THREADS) {
        const u32 expert = layer.chosen[use];
        if (!layer.is_first(use)) continue;
        if (layer.slot[expert] >= RESERVED) list_miss(args, layer, expert);
        else if (is_heavy(layer, expert)) atomicAdd(&layer.heavy_hits, 1u);
    }
    __syncthreads();
    for (u32 at = threadIdx.x; at < layer.reachable; at += ROUTE_THREADS)
        rank_miss(args, layer, policy, layer.misses[at]);
    __syncthreads();
    for (u32 use = threadIdx.x; use < uses; use += ROUTE_THREADS) {
        if (layer.is_first(use)) place_expert(args, layer, layer.chosen[use]);
    }
    __syncthreads();
    for (u32 use = threadIdx.x; use < uses; use += ROUTE_THREADS) {
        const u32 expert = layer.chosen[use];
        const u32 row = use / USED;
        const u32 earlier = __popc(layer.rows[expert] & ((1u << row) - 1));
        const u32 output = layer.first_output[expert] + earlier;
        const u32 place = layer.place[expert];
        if (place == ON_CPU) args.mailbox.misses[output] = {expert, row, output};
        else args.inputs[output] = row;
        args.outputs[use] = place == ON_CPU ? output | ON_HOST : output;
        args.routing[use] = u16(expert | (layer.is_prefetched[expert] ? u32(OVER_PCIE) : place) << 14);
        if (earlier > 0) continue;
        const float heat = layer.heat[expert] += float(__popc(layer.rows[expert]));
        args.cache.heat[args.first_expert + expert] = {heat, policy.step};
    }
    const bool posts = layer.cpu_uses > 0;
    if (threadIdx.x == 0) {
        const bool resumes = layer.reachable > 0 && layer.is_unfinished(layer.ranked_misses[0]);
        args.routed->pcie_jobs = layer.pcie_jobs;
        args.routed->jobs = layer.pcie_jobs + layer.heavy_hits + layer.light_hits;
        args.routed->prefetched_bytes = resumes ? layer.unfinished_bytes : 0;
        args.routed->all_prefetched_bytes = layer.all_prefetched_bytes;
        args.routed->began_ns = u32(clock_ns());
        args.routed->posted = posts;
        args.routed->is_timed = layer.pcie_jobs >= 2 && !(args.posts_always && layer.unreachable > 0);
        if (posts || args.posts_always) args.routed->ticket = ticket;
        // An empty request is its ticket alone, so it needs no fence.
        if (!posts && args.posts_always) *static_cast<volatile u32*>(&args.mailbox.header->request) = ticket;
    }
    if (posts) post_misses(args, layer, ticket);
    else __syncthreads();
    assign_slots(args, layer, policy);
}

struct SHARED_WITH_HOST CombineArgs {
    u64* stamp;
    const u32* outputs;  // see `RouteArgs`, as for `weights`
    const float* weights;
    const float* gpu_outputs;     // [output row][HIDDEN]
    const float* host_outputs;    // [output row][HIDDEN], in host memory
    const float* shared_outputs;  // null without a shared expert
    // [row][shared_stride]: the logit of the shared expert's sigmoid gate.
    const float* shared_logits;
    Output residual;
    u32 shared_stride;
};

// Adds up each row's weighted expert outputs and the shared expert's. The order is that of the routing, so
// the result does not depend on where an expert was computed. Grid: (HIDDEN / 128, rows).
KERNEL(combine, 128, 1, CombineArgs) {
    const u32 row = blockIdx.y;
    const u32 column = min(blockIdx.x * 128 + threadIdx.x, u32(HIDDEN - 1));
    const float* sources[USED];
    float weights[USED];
    float values[USED];
    float sum = 0.0f;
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
