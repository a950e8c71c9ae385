// The body of `/monitor`; `monitor/report.rs` in the server says what each field means.

/**
 * @typedef {object} Counters
 * @property {{vram: number, pcie: number, cpu: number, file: number}} experts
 * @property {{block_reads: number, vram_hits: number, ram_bytes: number}} kv
 * @property {{proposed: number, accepted: number}} drafts
 *
 * @typedef {Counters & {stages: Counters[]}} Stats
 * @typedef {{tok_s: number | null, stats: Stats, history: (number | null)[]}} Throughput
 * @typedef {{tiers: string, heat: string}} Layer
 * @typedef {{device: string, first_layer: number, busy: number | null, prompt_busy: number | null, layers: Layer[]}} Stage
 * @typedef {{name: string, capacity_bytes: number | null, parts: {name: string, bytes: number}[]}} Store
 * @typedef {Record<"load" | "watts" | "watts_limit" | "celsius", number | null> & {index: number, name: string}} Gpu
 * @typedef {{prompt_tokens: number, read_tokens: number, generated_tokens: number}} Running
 * @typedef {{slots: number, running: Running[], waiting: number, pages_in_use: number, pages: number}} Queue
 *
 * @typedef {object} Finished
 * @property {number} number
 * @property {number} age_s
 * @property {string} route
 * @property {string} model
 * @property {string} finish
 * @property {number} queued_ms
 * @property {number} prompt_tokens
 * @property {number} cached_tokens
 * @property {number} generated_tokens
 * @property {number | null} prompt_tok_s
 * @property {number | null} decode_tok_s
 *
 * @typedef {{task: string, done: number, total: number}} LoadProgress
 * @typedef {{ram_to_vram: number, vram_to_ram: number, file_to_ram: number, ssd_to_ram: number | null}} Traffic
 *
 * @typedef {object} Model
 * @property {string} name
 * @property {"unloaded" | "loading" | "loaded" | "unloading"} state
 * @property {LoadProgress | null} progress
 * @property {number | null} context
 * @property {number | null} idle_s
 * @property {string | null} failure
 * @property {number} vram_bytes
 * @property {number} ram_bytes
 * @property {number} running
 * @property {number} waiting
 *
 * @typedef {object} Report
 * @property {string | null} model
 * @property {Model[]} models
 * @property {{kind: string, sentence: string}} bottleneck
 * @property {Throughput} decode
 * @property {Throughput} prompt
 * @property {Traffic | null} traffic
 * @property {{prompt_tokens: number, cached_tokens: number, conversations: number}} prefix_cache
 * @property {Stats} stats
 * @property {Stage[]} stages
 * @property {Store[]} memory
 * @property {Gpu[]} cards The GPUs; the key keeps its documented name.
 * @property {Queue} queue
 * @property {Finished[]} recent
 */

export {};
