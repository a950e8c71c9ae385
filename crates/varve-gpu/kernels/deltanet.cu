// Gated DeltaNet. A head's state is stored as [key / 4][value column][key % 4].
//
// KEY_HEADS, VALUE_HEADS, HEAD, TAPS, EPSILON, SILU_GATE.
#include "activations.cuh"

constexpr int KEYS = KEY_HEADS * HEAD, VALUES = VALUE_HEADS * HEAD, CHANNELS = 2 * KEYS + VALUES;
// A row of the projection: q, k and v before the convolution, then the gate, beta and alpha.
constexpr int GATE = CHANNELS, BETA = GATE + VALUES, ALPHA = BETA + VALUE_HEADS,
              PROJECTED = ALPHA + VALUE_HEADS;
// A prepared row of a prompt: q, k and v, then (decay, beta, 0, 0) per head.
constexpr int PREPARED = CHANNELS + 4 * VALUE_HEADS;

// A draft's update of one head: its key, each column's delta, then (decay, 0, 0, 0).
constexpr int LOGGED = 2 * HEAD + 4;

struct SHARED_WITH_HOST DeltaNetArgs {
    u64* stamp;
    const Row* rows;
    const u32* run_starts;
    const float* projected;
    const float* conv;
    const float* alpha_bias;
    const float* decay;
    const float* norm;
    float* states;
    float* prepared;
    History history;
    Activations output;
    float* logs;  // [slot][value head][most_drafts][LOGGED]
    u32 max_drafts;
    u32 settled_slot;  // for deltanet_settle
    u32 accepted;

    DEVICE float* log(u32 slot, u32 head) const {
        return logs + (u64(slot) * VALUE_HEADS + head) * max_drafts * LOGGED;
    }
};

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
    float alpha_bias, decay;

    DEVICE HeadConstants(const DeltaNetArgs& args, u32 head)
        : alpha_bias(args.alpha_bias[head]), decay(args.decay[head]) {}

    // The factors of the head's state and of its update.
    DEVICE float2 decay_and_beta(const float* projected, u32 head) const {
        const float alpha = projected[ALPHA + head] + alpha_bias, beta = projected[BETA + head];
        return make_float2(expf(decay * (alpha > 20.0f ? alpha : log1pf(expf(alpha)))), sigmoid(beta));
    }
};

DEVICE float unit_factor(float squares, bool is_query) {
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

DEVICE float gated_output(float value, float squares, float norm, float gate) {
    return value * rsqrtf(squares * (1.0f / HEAD) + EPSILON) * norm * sigmoid(gate) *
           (SILU_GATE ? gate : 1.0f);
}

// One column of a head's state, spread over LANES lanes. Neighbouring lanes hold the same keys of different
// columns, so their reads of q and k merge.
template <int LANES> struct StateColumn {
    static constexpr int WARP_COLUMNS = 32 / LANES, QUADS = HEAD / LANES / 4;
    float4 quads[QUADS];

    DEVICE static int column() { return warp_id() * WARP_COLUMNS + lane_id() % WARP_COLUMNS; }
    DEVICE static int part() { return lane_id() / WARP_COLUMNS; }

    DEVICE static float4* in(const DeltaNetArgs& args, u32 slot, u32 head, u32 column) {
        return reinterpret_cast<float4*>(args.states + (u64(slot) * VALUE_HEADS + head) * HEAD * HEAD) +
               part() * HEAD + column;
    }

    DEVICE void load(const float4* from, bool fresh) {
#pragma unroll
        for (int i = 0; i < QUADS; ++i) quads[i] = fresh ? make_float4(0, 0, 0, 0) : from[i * LANES * HEAD];
    }

    DEVICE void store(float4* to) const {
#pragma unroll
        for (int i = 0; i < QUADS; ++i) to[i * LANES * HEAD] = quads[i];
    }

    DEVICE float dot(const float* vector) const {
        float4 sum = make_float4(0, 0, 0, 0);
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            const float4 s = quads[i], v = reinterpret_cast<const float4*>(vector)[i * LANES + part()];
            sum = make_float4(fmaf(s.x, v.x, sum.x), fmaf(s.y, v.y, sum.y), fmaf(s.z, v.z, sum.z),
                              fmaf(s.w, v.w, sum.w));
        }
        return lanes_sum<LANES, WARP_COLUMNS>((sum.x + sum.y) + (sum.z + sum.w));
    }

    DEVICE void update(const float* key, float decay, float delta) {
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            const float4 s = quads[i], k = reinterpret_cast<const float4*>(key)[i * LANES + part()];
            quads[i] = make_float4(fmaf(k.x, delta, s.x * decay), fmaf(k.y, delta, s.y * decay),
                                   fmaf(k.z, delta, s.z * decay), fmaf(k.w, delta, s.w * decay));
        }
    }

    // Repeats the updates of the first `accepted` drafts, bit for bit.
    DEVICE void replay(const float* log, u32 accepted) {
        for (; accepted > 0; --accepted, log += LOGGED) update(log, log[2 * HEAD], log[HEAD + column()]);
    }
};

// A decode row on its way through one head. Each output replaces its v.
struct __align__(16) HeadRow {
    float qkv[3][HEAD];
    float squares[2][4];  // of each 32 values of q and k
    float2 factors;
};

// Everything between the two projections, for decode rows. Grid: (value heads, rows); a run's first row
// does the whole run. The stored state stops before the run's drafts, whose updates are logged instead.
KERNEL(deltanet_step, 4 * HEAD, 2, DeltaNetArgs) {
    using State = StateColumn<4>;
    HeadRow* rows = reinterpret_cast<HeadRow*>(dynamic_shared());
    // A quarter of the threads each makes q, k and v; the last one makes the factors.
    const u32 head = blockIdx.x, role = uniform_warp_id() / (HEAD / 32), within = threadIdx.x % HEAD;
    const u32 channel = (role < 2 ? role * KEYS + head % KEY_HEADS * HEAD : 2 * KEYS + head * HEAD) + within;
    const Row row = args.rows[blockIdx.y];
    if (row.offset != 0) return;
    State state;
    state.load(State::in(args, row.slot, head, State::column()), row.index == 0);
    float taps[TAPS], inputs[TAPS];
#pragma unroll
    for (u32 tap = 0, back = TAPS - 1; tap < TAPS; ++tap, --back) {
        taps[tap] = args.conv[channel * TAPS + tap];
        inputs[tap] =
            back == 0 || back > row.index ? 0.0f : args.history.at(row.slot, row.index - back)[channel];
    }
    const float norm = args.norm[within];
    const HeadConstants constants(args, head);
    state.replay(args.log(row.slot, head), row.accepted);
    await_predecessor(args.stamp);

    const float* projected = args.projected + u64(blockIdx.y) * PROJECTED;
    const auto gate_of = [&](u32 offset) {
        return projected[min(offset, row.run_rows - 1) * PROJECTED + GATE + head * HEAD + within];
    };
    float gate = gate_of(role);
    if (role == 3 && within < row.run_rows)
        rows[within].factors = constants.decay_and_beta(projected + within * PROJECTED, head);
#pragma unroll 1
    for (u32 first = 0; role < 3 && first < row.run_rows; first += 4) {
        float raw[4];
#pragma unroll
        for (u32 i = 0; i < 4; ++i)
            raw[i] = projected[min(first + i, row.run_rows - 1) * PROJECTED + channel];
#pragma unroll
        for (u32 i = 0, offset = first; i < 4; ++i, ++offset) {
            if (offset >= row.run_rows) break;
            float sum = 0.0f;
            inputs[TAPS - 1] = raw[i];
#pragma unroll
            for (int tap = 0; tap < TAPS; ++tap)
                sum = fmaf(taps[tap], inputs[tap], sum), inputs[tap] = inputs[min(tap + 1, TAPS - 1)];
            const float value = rows[offset].qkv[role][within] = sum * sigmoid(sum),
                        square = warp_sum(value * value);
            if (role < 2 && lane_id() == 0) rows[offset].squares[role][within / 32] = square;
            if (role == 2 || head < KEY_HEADS)
                args.history.at(row.slot, row.index + offset)[channel] = raw[i];
        }
    }
    __syncthreads();

    // Each warp takes its columns through all rows without waiting for the others.
    const u32 certain = row.run_rows - row.drafts;
#pragma unroll 1
    for (u32 offset = 0; offset < row.run_rows; ++offset) {
        HeadRow& own = rows[offset];
        float query_squares = 0.0f, key_squares = 0.0f;
#pragma unroll
        for (int i = 0; i < HEAD / 32; ++i)
            query_squares += own.squares[0][i], key_squares += own.squares[1][i];
        const float key_factor = unit_factor(key_squares, false), decay = own.factors.x;
        const float delta = own.factors.y *
                            (own.qkv[2][State::column()] - state.dot(own.qkv[1]) * key_factor * decay) *
                            key_factor;
        // The barriers make the compiler read k and q again, rather than hold them and spill the state.
        __syncwarp();
        state.update(own.qkv[1], decay, delta);
        __syncwarp();
        const float output = state.dot(own.qkv[0]) * unit_factor(query_squares, true);
        if (State::part() == 0) own.qkv[2][State::column()] = output;
        if (offset >= certain) {
            float* log = args.log(row.slot, head) + (offset - certain) * LOGGED;
            if (role == 1) log[within] = own.qkv[1][within];
            if (State::part() == 0) log[HEAD + State::column()] = delta;
            if (threadIdx.x == 0) log[2 * HEAD] = decay;
        }
        if (offset + 1 == certain) state.store(State::in(args, row.slot, head, State::column()));
    }
    __syncthreads();

    for (u32 offset = role; offset < row.run_rows; offset += 4) {
        if (offset >= 4) gate = gate_of(offset);
        const float* outputs = rows[offset].qkv[2];
        args.output.store(blockIdx.y + offset, head * HEAD + within,
                          gated_output(outputs[within], head_squares(outputs), norm, gate));
    }
}

// Applies a slot's accepted drafts, before a prompt or a copy. Grid: (value heads).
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

// The convolution and the norms of a prompt, a warp per head of q, k or v. Grid: (heads / ROW_WARPS, rows).
KERNEL(deltanet_prepare, 32 * ROW_WARPS, 1, DeltaNetArgs) {
    await_predecessor(args.stamp);
    const u32 unit = blockIdx.x * ROW_WARPS + warp_id();
    if (unit >= CHANNELS / HEAD) return;
    const Row row = args.rows[blockIdx.y];
    const float* projected = args.projected + u64(blockIdx.y) * PROJECTED;
    float* prepared = args.prepared + u64(blockIdx.y) * PREPARED;
    float values[HEAD / 32], squares = 0.0f;
#pragma unroll
    for (int i = 0; i < HEAD / 32; ++i) {
        values[i] = convolve(args, row, projected, unit * HEAD + 32 * i + lane_id());
        squares = fmaf(values[i], values[i], squares);
    }
    const float factor = unit < 2 * KEY_HEADS ? unit_factor(warp_sum(squares), unit < KEY_HEADS) : 1.0f;
#pragma unroll
    for (int i = 0; i < HEAD / 32; ++i) prepared[unit * HEAD + 32 * i + lane_id()] = values[i] * factor;
    if (unit > 0) return;
    for (u32 head = lane_id(); head < VALUE_HEADS; head += 32) {
        const float2 factors = HeadConstants(args, head).decay_and_beta(projected, head);
        reinterpret_cast<float4*>(prepared + CHANNELS)[head] = make_float4(factors.x, factors.y, 0, 0);
    }
}

constexpr int SCAN_COLUMNS = 16, SCAN_THREADS = 8 * SCAN_COLUMNS, SCAN_TOKENS = 8;

// The recurrence over a prompt, token by token, so that chunk borders leave no trace. Each output replaces
// its v. Grid: (HEAD / SCAN_COLUMNS, value heads, runs).
KERNEL(deltanet_scan, SCAN_THREADS, 4, DeltaNetArgs) {
    await_predecessor(args.stamp);
    using State = StateColumn<8>;
    constexpr int V = 2 * HEAD, FACTORS = V + SCAN_COLUMNS, TOKEN = FACTORS + 4;
    __shared__ __align__(16) float staged[2][SCAN_TOKENS][TOKEN];
    const u32 head = blockIdx.y, start = args.run_starts[blockIdx.z];
    const u32 first_value = 2 * KEYS + head * HEAD + blockIdx.x * SCAN_COLUMNS;
    const Row row = args.rows[start];
    float* prepared = args.prepared + u64(start) * PREPARED;
    const auto fetch = [&](u32 first) {
#pragma unroll
        for (u32 at = threadIdx.x * 4; at < TOKEN; at += SCAN_THREADS * 4) {
            const u32 column = at < V         ? at / HEAD * KEYS + head % KEY_HEADS * HEAD + at % HEAD
                               : at < FACTORS ? first_value + at - V
                                              : CHANNELS + 4 * head;
#pragma unroll
            for (u32 token = 0; token < SCAN_TOKENS; ++token) {
                if (first + token >= row.run_rows) break;
                copy_async16(&staged[first / SCAN_TOKENS % 2][token][at],
                             prepared + u64(first + token) * PREPARED + column);
            }
        }
        copy_async_commit();
    };
    fetch(0);
    float4* stored = State::in(args, row.slot, head, blockIdx.x * SCAN_COLUMNS + State::column());
    State state;
    state.load(stored, row.index == 0);

    for (u32 first = 0; first < row.run_rows; first += SCAN_TOKENS) {
        copy_async_wait<0>();
        __syncthreads();
        fetch(first + SCAN_TOKENS);
        float kept = 0.0f;
        const auto advance = [&](int token) {
            const float* inputs = staged[first / SCAN_TOKENS % 2][token];
            const float decay = inputs[FACTORS], beta = inputs[FACTORS + 1];
            state.update(inputs + HEAD, decay,
                         beta * (inputs[V + State::column()] - state.dot(inputs + HEAD) * decay));
            const float output = state.dot(inputs);
            if (token == State::part()) kept = output;
        };
        // Unrolled without tests, one token's output overlaps the next one's update.
        if (first + SCAN_TOKENS <= row.run_rows) {
#pragma unroll
            for (int token = 0; token < SCAN_TOKENS; ++token) advance(token);
        } else {
            for (int token = 0; first + token < row.run_rows; ++token) advance(token);
        }
        if (first + State::part() < row.run_rows)
            prepared[u64(first + State::part()) * PREPARED + first_value + State::column()] = kept;
    }
    state.store(stored);
}

// Norms and gates a prompt's outputs, a warp per head. Grid: (value heads / ROW_WARPS, rows).
KERNEL(deltanet_finish, 32 * ROW_WARPS, 1, DeltaNetArgs) {
    await_predecessor(args.stamp);
    const u32 head = blockIdx.x * ROW_WARPS + warp_id();
    if (head >= VALUE_HEADS) return;
    const float* outputs = args.prepared + u64(blockIdx.y) * PREPARED + 2 * KEYS + head * HEAD;
    const float* gates = args.projected + u64(blockIdx.y) * PROJECTED + GATE + head * HEAD;
    const float squares = head_squares(outputs);
    float values[HEAD / 32];
#pragma unroll
    for (int i = 0, at = lane_id(); i < HEAD / 32; ++i, at += 32)
        values[i] = gated_output(outputs[at], squares, args.norm[at], gates[at]);
#pragma unroll
    for (int i = 0; i < HEAD / 32; ++i)
        args.output.store(blockIdx.y, head * HEAD + 32 * i + lane_id(), values[i]);
}
