// Gated DeltaNet: a causal convolution, the delta-rule recurrence, and a gated RMSNorm.
//
// For each token and value head, with q and k normalized and the state S indexed by [key][value column]:
//   delta = beta * (v - decay * k S)
//   S = decay * S + outer(k, delta)
//   output = q S
// The columns of S are independent of each other. Value head h uses the q and k of head `key_head(h)`.
//
// A row is one token of the step, a run is the consecutive rows of one sequence, and a slot holds one
// sequence's state.
//
// Decode does all of it in `deltanet_step`. Prefill runs `deltanet_prepare`, `deltanet_scan` and
// `deltanet_finish`. A head's state is a HEAD x HEAD matrix, stored as [key / 4][value column][key % 4].
//
// Draft tokens may be rejected, so their updates are not applied to the stored state. They are logged, and
// the next step replays those that were accepted.
//
// Constants:
//   KEY_HEADS, VALUE_HEADS, HEAD: the numbers of q/k heads and of v heads, and the size of a head.
//   ADJACENT_VALUE_HEADS: whether the v heads that share a q/k head are neighbours, or KEY_HEADS apart.
//   TAPS: the length of the convolution.
//   EPSILON: the epsilon of the output's RMSNorm.
//   SILU_GATE: whether the output gate is a SiLU, rather than a sigmoid.
#include "activations.cuh"

// The value heads that share a head of q and k.
constexpr int SHARING_HEADS = VALUE_HEADS / KEY_HEADS;
DEVICE u32 key_head(u32 head) { return ADJACENT_VALUE_HEADS ? head / SHARING_HEADS : head % KEY_HEADS; }

constexpr int KEYS = KEY_HEADS * HEAD;
constexpr int VALUES = VALUE_HEADS * HEAD;
constexpr int CHANNELS = 2 * KEYS + VALUES;
// Offsets in a row of the input projection. It holds q, k and v before the convolution, then the gate, beta
// and alpha. PROJECTED is its width.
constexpr int GATE = CHANNELS;
constexpr int BETA = GATE + VALUES;
constexpr int ALPHA = BETA + VALUE_HEADS;
constexpr int PROJECTED = ALPHA + VALUE_HEADS;
// The width of a row of `DeltaNetArgs::prepared`: q, k and v, then (decay, beta, 0, 0) for each head.
constexpr int PREPARED = CHANNELS + 4 * VALUE_HEADS;

// The log of a draft token's update of one head: the key, each column's delta, then (decay, 0, 0, 0).
constexpr int LOGGED = 2 * HEAD + 4;

struct SHARED_WITH_HOST DeltaNetArgs {
    u64* stamp;
    const Row* rows;
    const u32* run_starts;    // for prefill: the first row of each run
    const float* projected;   // [row][PROJECTED]
    const float* conv;        // [CHANNELS][TAPS]
    const float* alpha_bias;  // [value head]: dt_bias
    const float* decay;       // [value head]: -exp(A_log)
    const float* norm;        // [HEAD]: the weights of the output's RMSNorm
    float* states;            // [slot][value head][HEAD * HEAD]
    float* prepared;          // for prefill: [row][PREPARED]
    History history;          // the convolution's earlier inputs
    Activations output;       // the input of the output projection
    float* logs;              // [slot][value head][max_drafts][LOGGED]
    u32 max_drafts;
    u32 settled_slot;  // for `deltanet_settle`: the slot to bring up to date
    u32 accepted;      // for `deltanet_settle`: how many logged drafts to apply

    DEVICE float* log(u32 slot, u32 head) const {
        return logs + (u64(slot) * VALUE_HEADS + head) * max_drafts * LOGGED;
    }
};

// The causal convolution of one channel, followed by SiLU.
DEVICE float convolve(const DeltaNetArgs& args, const Row& row, const float* projected, u32 channel) {
    float sum = 0.0f;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
        const float value =
            args.history.earlier(row, projected + channel, PROJECTED, channel, TAPS - 1 - tap);
        sum = fmaf(args.conv[channel * TAPS + tap], value, sum);
    }
    return sum * sigmoid(sum);
}

struct HeadConstants {
    float alpha_bias;
    float decay;

    DEVICE HeadConstants(const DeltaNetArgs& args, u32 head)
        : alpha_bias(args.alpha_bias[head]), decay(args.decay[head]) {}

    // Returns the factor by which the head's state decays, and the factor of its update.
    DEVICE float2 decay_and_beta(const float* projected, u32 head) const {
        const float alpha = projected[ALPHA + head] + alpha_bias;
        const float beta = projected[BETA + head];
        const float softplus = alpha > 20.0f ? alpha : log1pf(expf(alpha));
        return make_float2(expf(decay * softplus), sigmoid(beta));
    }
};

// The factor of the L2 norm of q or k. That of q includes 1 / sqrt(HEAD).
DEVICE float l2_norm_factor(float squares, bool is_query) {
    return rsqrtf((squares + 1e-6f) * (is_query ? HEAD : 1));
}

// A warp's sum of squares over one head.
DEVICE float head_squares(const float* values) {
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < HEAD / 32; ++i)
        squares = fmaf(values[32 * i + lane_id()], values[32 * i + lane_id()], squares);
    return warp_sum(squares);
}

// The RMSNorm of one output value, times its gate. `squares` is the sum over the value's head.
DEVICE float gated_output(float value, float squares, float norm, float gate) {
    return value * rsqrtf(squares * (1.0f / HEAD) + EPSILON) * norm * sigmoid(gate) *
           (SILU_GATE ? gate : 1.0f);
}

// One column of a head's state, spread over LANES lanes. Neighbouring lanes hold the same keys of different
// columns, so their reads of q and k merge.
template <int LANES> struct StateColumn {
    static constexpr int WARP_COLUMNS = 32 / LANES;
    static constexpr int QUADS = HEAD / LANES / 4;
    float4 quads[QUADS];

    // This thread's column among those of its block, and which of the column's LANES parts it holds.
    DEVICE static int column() { return warp_id() * WARP_COLUMNS + lane_id() % WARP_COLUMNS; }
    DEVICE static int part() { return lane_id() / WARP_COLUMNS; }

    // Where this thread's first quad of the column lies in the stored state.
    DEVICE static float4* in(const DeltaNetArgs& args, u32 slot, u32 head, u32 column) {
        return reinterpret_cast<float4*>(args.states + (u64(slot) * VALUE_HEADS + head) * HEAD * HEAD) +
               part() * HEAD + column;
    }

    DEVICE void load(const float4* from, bool is_new_sequence) {
#pragma unroll
        for (int i = 0; i < QUADS; ++i)
            quads[i] = is_new_sequence ? make_float4(0, 0, 0, 0) : from[i * LANES * HEAD];
    }

    DEVICE void store(float4* to) const {
#pragma unroll
        for (int i = 0; i < QUADS; ++i) to[i * LANES * HEAD] = quads[i];
    }

    // This thread's part of a dot product.
    DEVICE float own_dot(const float* vector) const {
        float2 sum = make_float2(0, 0);
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            const float4 s = quads[i];
            const float4 v = reinterpret_cast<const float4*>(vector)[i * LANES + part()];
            sum = make_float2(fmaf(s.z, v.z, fmaf(s.x, v.x, sum.x)), fmaf(s.w, v.w, fmaf(s.y, v.y, sum.y)));
        }
        return sum.x + sum.y;
    }

    DEVICE float dot(const float* vector) const { return lanes_sum<LANES, WARP_COLUMNS>(own_dot(vector)); }

    DEVICE void update(const float* key, float decay, float delta) {
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            const float4 s = quads[i];
            const float4 k = reinterpret_cast<const float4*>(key)[i * LANES + part()];
            quads[i] = make_float4(fmaf(k.x, delta, s.x * decay), fmaf(k.y, delta, s.y * decay),
                                   fmaf(k.z, delta, s.z * decay), fmaf(k.w, delta, s.w * decay));
        }
    }

    // Repeats the updates of the first `accepted` drafts, bit for bit.
    DEVICE void replay(const float* log, u32 accepted) {
        for (; accepted > 0; --accepted) {
            const float decay = log[2 * HEAD];
            const float delta = log[HEAD + column()];
            update(log, decay, delta);
            log += LOGGED;
        }
    }
};

// One head of one decode row, in shared memory. The outputs overwrite v.
struct __align__(16) HeadRow {
    float qkv[3][HEAD];
    float squares[2][4];  // of each 32 values of q and k
    float2 factors;       // decay and beta
};

// Does everything between the input and output projections for decode rows.
//
// Grid: (VALUE_HEADS, rows). The block of a run's first row processes the whole run, and the other blocks
// return at once. Dynamic shared memory holds a `HeadRow` for each row of a run.
KERNEL(deltanet_step, 4 * HEAD, 2, DeltaNetArgs) {
    using State = StateColumn<4>;
    HeadRow* rows = reinterpret_cast<HeadRow*>(dynamic_shared());
    const u32 head = blockIdx.x;
    // The first three quarters of the block compute q, k and v. The last quarter computes decay and beta.
    const u32 quarter = uniform_warp_id() / (HEAD / 32);
    const u32 element = threadIdx.x % HEAD;
    const u32 channel =
        (quarter < 2 ? quarter * KEYS + key_head(head) * HEAD : 2 * KEYS + head * HEAD) + element;
    const Row row = args.rows[blockIdx.y];
    if (row.offset != 0) return;

    // Load all that does not depend on the input projection, while its kernel may still be running.
    State state;
    state.load(State::in(args, row.slot, head, State::column()), row.index == 0);
    float taps[TAPS];
    float inputs[TAPS];
#pragma unroll
    for (u32 tap = 0; tap < TAPS; ++tap) {
        const u32 back = TAPS - 1 - tap;
        taps[tap] = args.conv[channel * TAPS + tap];
        inputs[tap] =
            back == 0 || back > row.index ? 0.0f : args.history.at(row.slot, row.index - back)[channel];
    }
    const float norm = args.norm[element];
    const HeadConstants constants(args, head);
    state.replay(args.log(row.slot, head), row.accepted);
    await_predecessor(args.stamp);

    // Convolve this thread's channel over the run, four rows at a time, into shared memory.
    const float* projected = args.projected + u64(blockIdx.y) * PROJECTED;
    const auto gate_of = [&](u32 offset) {
        return projected[min(offset, row.run_rows - 1) * PROJECTED + GATE + head * HEAD + element];
    };
    // The last loop gives each quarter every fourth row. The gate of its first one is loaded early.
    float gate = gate_of(quarter);
    if (quarter == 3 && element < row.run_rows)
        rows[element].factors = constants.decay_and_beta(projected + element * PROJECTED, head);
#pragma unroll 1
    for (u32 first = 0; quarter < 3 && first < row.run_rows; first += 4) {
        float raw[4];
#pragma unroll
        for (u32 i = 0; i < 4; ++i)
            raw[i] = projected[min(first + i, row.run_rows - 1) * PROJECTED + channel];
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            const u32 offset = first + i;
            if (offset >= row.run_rows) break;
            float sum = 0.0f;
            inputs[TAPS - 1] = raw[i];
#pragma unroll
            for (int tap = 0; tap < TAPS; ++tap) {
                sum = fmaf(taps[tap], inputs[tap], sum);
                inputs[tap] = inputs[min(tap + 1, TAPS - 1)];
            }
            const float value = sum * sigmoid(sum);
            rows[offset].qkv[quarter][element] = value;
            const float square = warp_sum(value * value);
            if (quarter < 2 && lane_id() == 0) rows[offset].squares[quarter][element / 32] = square;
            // Several value heads share a head of q and k, and only the first of them stores its inputs.
            if (quarter == 2 || (ADJACENT_VALUE_HEADS ? head % SHARING_HEADS == 0 : head < KEY_HEADS))
                args.history.at(row.slot, row.index + offset)[channel] = raw[i];
        }
    }
    __syncthreads();

    // The recurrence. Each warp takes its columns through all rows without waiting for the others.
    const u32 committed_rows = row.run_rows - row.drafts;
#pragma unroll 1
    for (u32 offset = 0; offset < row.run_rows; ++offset) {
        HeadRow& own = rows[offset];
        float query_squares = 0.0f;
        float key_squares = 0.0f;
#pragma unroll
        for (int i = 0; i < HEAD / 32; ++i) {
            query_squares += own.squares[0][i];
            key_squares += own.squares[1][i];
        }
        const float key_factor = l2_norm_factor(key_squares, false);
        const float decay = own.factors.x;
        // k is not normalized in shared memory. Its factor applies once to the dot product, and once more
        // to delta, for the update.
        const float delta = own.factors.y *
                            (own.qkv[2][State::column()] - state.dot(own.qkv[1]) * key_factor * decay) *
                            key_factor;
        // The barriers make the compiler read k and q again, rather than hold them and spill the state.
        __syncwarp();
        state.update(own.qkv[1], decay, delta);
        __syncwarp();
        const float output = state.dot(own.qkv[0]) * l2_norm_factor(query_squares, true);
        if (State::part() == 0) own.qkv[2][State::column()] = output;
        if (offset >= committed_rows) {
            float* log = args.log(row.slot, head) + (offset - committed_rows) * LOGGED;
            if (quarter == 1) log[element] = own.qkv[1][element];
            if (State::part() == 0) log[HEAD + State::column()] = delta;
            if (threadIdx.x == 0) log[2 * HEAD] = decay;
        }
        if (offset + 1 == committed_rows) state.store(State::in(args, row.slot, head, State::column()));
    }
    __syncthreads();

    // The gated RMSNorm.
    for (u32 offset = quarter; offset < row.run_rows; offset += 4) {
        if (offset >= 4) gate = gate_of(offset);
        const float* outputs = rows[offset].qkv[2];
        args.output.store(blockIdx.y + offset, head * HEAD + element,
                          gated_output(outputs[element], head_squares(outputs), norm, gate));
    }
}

// Applies a slot's accepted drafts to its stored state, before a prefill or a copy of that state.
// Grid: VALUE_HEADS.
KERNEL(deltanet_settle, 4 * HEAD, 1, DeltaNetArgs) {
    await_predecessor(args.stamp);
    using State = StateColumn<4>;
    float4* stored = State::in(args, args.settled_slot, blockIdx.x, State::column());
    State state;
    state.load(stored, false);
    state.replay(args.log(args.settled_slot, blockIdx.x), args.accepted);
    state.store(stored);
}

constexpr int ROW_WARPS = 8;

// Prefill: computes the convolution, the L2 norms, decay and beta, and writes `prepared`.
// A warp takes one head of q, k or v. Grid: (all those heads / ROW_WARPS, rows).
KERNEL(deltanet_prepare, 32 * ROW_WARPS, 1, DeltaNetArgs) {
    await_predecessor(args.stamp);
    const u32 unit = blockIdx.x * ROW_WARPS + warp_id();
    if (unit >= CHANNELS / HEAD) return;
    const Row row = args.rows[blockIdx.y];
    const float* projected = args.projected + u64(blockIdx.y) * PROJECTED;
    float* prepared = args.prepared + u64(blockIdx.y) * PREPARED;
    float values[HEAD / 32];
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < HEAD / 32; ++i) {
        values[i] = convolve(args, row, projected, unit * HEAD + 32 * i + lane_id());
        squares = fmaf(values[i], values[i], squares);
    }
    const float factor = unit < 2 * KEY_HEADS ? l2_norm_factor(warp_sum(squares), unit < KEY_HEADS) : 1.0f;
#pragma unroll
    for (int i = 0; i < HEAD / 32; ++i) prepared[unit * HEAD + 32 * i + lane_id()] = values[i] * factor;
    // The first warp also computes decay and beta, for all heads.
    if (unit > 0) return;
    for (u32 head = lane_id(); head < VALUE_HEADS; head += 32) {
        const float2 factors = HeadConstants(args, head).decay_and_beta(projected, head);
        reinterpret_cast<float4*>(prepared + CHANNELS)[head] = make_float4(factors.x, factors.y, 0, 0);
    }
}

constexpr int SCAN_COLUMNS = 16;
constexpr int SCAN_THREADS = 8 * SCAN_COLUMNS;
constexpr int SCAN_TOKENS = 16;

// Prefill: runs the recurrence token by token, so that the result does not depend on how the prompt is
// chunked. The outputs overwrite v in `prepared`.
//
// A block takes SCAN_COLUMNS columns of one head's state, and double-buffers SCAN_TOKENS tokens at a time.
// Grid: (HEAD / SCAN_COLUMNS, VALUE_HEADS, runs).
KERNEL(deltanet_scan, SCAN_THREADS, 4, DeltaNetArgs) {
    await_predecessor(args.stamp);
    using State = StateColumn<8>;
    // Offsets in a staged token: q, k, the block's columns of v, then decay and beta.
    constexpr int V = 2 * HEAD;
    constexpr int FACTORS = V + SCAN_COLUMNS;
    constexpr int TOKEN = FACTORS + 4;
    __shared__ __align__(16) float staged[2][SCAN_TOKENS][TOKEN];
    const u32 head = blockIdx.y;
    const u32 start = args.run_starts[blockIdx.z];
    const u32 first_value = 2 * KEYS + head * HEAD + blockIdx.x * SCAN_COLUMNS;
    const Row row = args.rows[start];
    float* prepared = args.prepared + u64(start) * PREPARED;
    // Eight threads copy a token. Those past the end repeat the last one.
    static_assert(SCAN_THREADS == 8 * SCAN_TOKENS && SCAN_COLUMNS <= 28);
    const auto fetch = [&](u32 first) {
        const u32 at = threadIdx.x % 8 * 4;
        const float* from = prepared + u64(min(first + threadIdx.x / 8, row.run_rows - 1)) * PREPARED;
        const float* query = from + key_head(head) * HEAD + at;
        float* to = staged[first / SCAN_TOKENS % 2][threadIdx.x / 8] + at;
#pragma unroll
        for (u32 done = 0; done < V; done += 32)
            copy_async16(to + done, query + done / HEAD * KEYS + done % HEAD);
        if (at <= SCAN_COLUMNS)
            copy_async16(to + V, from + (at < SCAN_COLUMNS ? first_value + at : CHANNELS + 4 * head));
        copy_async_commit();
    };
    fetch(0);
    float4* stored = State::in(args, row.slot, head, blockIdx.x * SCAN_COLUMNS + State::column());
    State state;
    state.load(stored, row.index == 0);

    for (u32 first = 0; first < row.run_rows; first += 8) {
        if (first % SCAN_TOKENS == 0) {
            copy_async_wait<0>();
            __syncthreads();
            if (first + SCAN_TOKENS < row.run_rows) fetch(first + SCAN_TOKENS);
        }
        // The outputs of eight tokens are added up together, and each lane of a column stores one.
        float outputs[8] = {};
        const auto advance = [&](int token) {
            const float* inputs = staged[first / SCAN_TOKENS % 2][first % SCAN_TOKENS + token];
            const float2 factors = *reinterpret_cast<const float2*>(inputs + FACTORS);
            const float decay = factors.x;
            state.update(inputs + HEAD, decay,
                         factors.y * fmaf(-decay, state.dot(inputs + HEAD), inputs[V + State::column()]));
            outputs[token] = state.own_dot(inputs);
        };
        // With no branch between tokens, one token's output overlaps the next one's update.
        if (first + 8 <= row.run_rows) {
#pragma unroll
            for (int token = 0; token < 8; ++token) advance(token);
        } else {
#pragma unroll
            for (int token = 0; token < 7; ++token) {
                if (first + token < row.run_rows) advance(token);
            }
        }
        const float output = lanes_sums(outputs);
        if (first + State::part() < row.run_rows)
            prepared[u64(first + State::part()) * PREPARED + first_value + State::column()] = output;
    }
    state.store(stored);
}

// Prefill: applies the gated RMSNorm and writes `output`.
// A warp takes one head. Grid: (VALUE_HEADS / ROW_WARPS, rows).
KERNEL(deltanet_finish, 32 * ROW_WARPS, 1, DeltaNetArgs) {
    await_predecessor(args.stamp);
    const u32 head = blockIdx.x * ROW_WARPS + warp_id();
    if (head >= VALUE_HEADS) return;
    const float* outputs = args.prepared + u64(blockIdx.y) * PREPARED + 2 * KEYS + head * HEAD;
    const float* gates = args.projected + u64(blockIdx.y) * PROJECTED + GATE + head * HEAD;
    const float squares = head_squares(outputs);
    float values[HEAD / 32];
#pragma unroll
    for (int i = 0; i < HEAD / 32; ++i) {
        const int at = 32 * i + lane_id();
        values[i] = gated_output(outputs[at], squares, args.norm[at], gates[at]);
    }
#pragma unroll
    for (int i = 0; i < HEAD / 32; ++i)
        args.output.store(blockIdx.y, head * HEAD + 32 * i + lane_id(), values[i]);
}
