//! Generating through the engine's API.

use varve_engine::{
    Constraint, Engine, Error, Event, Feed, Finish, Request, Sampling, ScoreRequest, Summary,
};
use varve_model::testing::Blueprint;

use crate::harness::{Backend, some_tokens};

on_every_backend!(
    a_batch_gives_the_tokens_of_each_request_alone,
    the_device_picks_the_best_adjusted_logit,
    an_answer_ends_for_the_stated_reason,
    a_later_request_continues_from_the_kept_state,
    a_constraint_limits_the_picks_and_fails_only_its_request,
    bad_requests_are_refused_before_they_are_queued,
);

const CONTEXT: usize = 200;

fn start(backend: Backend, blueprint: &Blueprint, batch: usize) -> Engine {
    backend.engine(blueprint.model(), |options| {
        options.plan.batch = Some(batch);
        options.plan.window = Some(1);
        options.plan.prefill = Some(32);
        options.plan.max_context = Some(CONTEXT);
    })
}

pub fn sampled(prompt: Vec<u32>, max_tokens: usize, seed: u64) -> Request {
    let sampling = Sampling { temperature: 0.9, top_k: 20, top_p: 0.9, seed: Some(seed), ..Sampling::GREEDY };
    Request { sampling, ..Request::new(prompt, max_tokens) }
}

/// A request with the same prompt, sampling and ends.
fn again(request: &Request) -> Request {
    let sampling = request.sampling.clone();
    let stop_tokens = request.stop_tokens.clone();
    Request { sampling, stop_tokens, ..Request::new(request.prompt.clone(), request.max_tokens) }
}

/// Allows anything for a few tokens, then only multiples of three for as many, and so on.
pub struct Alternating {
    pub accepted: usize,
    pub panics_at: usize,
}

impl Constraint for Alternating {
    fn mask(&mut self) -> Result<Option<&[u32]>, String> {
        assert_ne!(self.accepted, self.panics_at, "a broken grammar");
        Ok((self.accepted / 5 % 2 == 1).then_some(&[0x4924_9249, 0x9249_2492, 0x2492_4924]))
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        self.accepted += 1;
        Ok(())
    }
}

fn answer(engine: &Engine, request: &Request) -> (Vec<u32>, Summary) {
    engine.generate(again(request)).unwrap().wait().unwrap()
}

fn a_batch_gives_the_tokens_of_each_request_alone(backend: Backend) {
    let mut requests: Vec<_> = (0..)
        .zip([5, 70, 1, 33, 90, 12])
        .map(|(seed, len)| sampled(some_tokens(len, seed), 12, seed.into()))
        .collect();
    requests[1].sampling = Sampling::GREEDY;
    requests[2].sampling.top_k = 0;
    requests[3].sampling.repeat_penalty = 1.3;
    requests[3].sampling.presence_penalty = 1.5;
    for blueprint in [Blueprint::qwen4exp(), Blueprint::granitemoe()] {
        let alone = start(backend, &blueprint, 1);
        let together = start(backend, &blueprint, 4);
        for (request, response) in
            requests.iter().zip(together.generate_all(requests.iter().map(again)).unwrap())
        {
            let (tokens, summary) = response.wait().unwrap();
            let (expected, _) = answer(&alone, request);
            assert_eq!(tokens, expected);
            let rows = request.prompt.len() + request.max_tokens - 1;
            assert_eq!(
                summary.stats.total.experts.total() as usize,
                rows * blueprint.layers * blueprint.experts_used
            );
        }
        let reseeded = sampled(requests[0].prompt.clone(), 12, 99);
        assert_ne!(answer(&alone, &reseeded).0, answer(&alone, &requests[0]).0);
    }
}

fn the_device_picks_the_best_adjusted_logit(backend: Backend) {
    let engine = start(backend, &Blueprint::qwen4exp(), 1);
    let prompt = some_tokens(20, 0);
    let events = engine
        .logits(ScoreRequest {
            images: Vec::new(),
            tokens: prompt.clone(),
            feed: Feed::Prefill,
            first_row: 19,
            with_drafts: false,
        })
        .unwrap();
    let rows: Vec<_> = events
        .filter_map(|event| if let Event::Logits(row) = event.unwrap() { Some(row) } else { None })
        .collect();
    let [logits] = &rows[..] else { panic!("expected one row, got {}", rows.len()) };
    let mut ranking: Vec<u32> = (0..logits.len() as u32).collect();
    ranking.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));

    let pick = |logit_bias| {
        let sampling = Sampling { logit_bias, ..Sampling::GREEDY };
        answer(&engine, &Request { sampling, ..Request::new(prompt.clone(), 1) }).0[0]
    };
    assert_eq!(pick(vec![]), ranking[0]);
    assert_eq!(pick(vec![(ranking[0], f32::NEG_INFINITY)]), ranking[1]);
    assert_eq!(pick(vec![(ranking[200], 100.0)]), ranking[200]);

    let sampling = Sampling { logit_bias: vec![(ranking[200], 100.0)], ..Sampling::GREEDY };
    let mut events =
        engine.generate(Request { sampling, logprobs: Some(2), ..Request::new(prompt, 1) }).unwrap();
    let scored = |event: Result<_, _>| {
        if let Event::Token { logprobs, .. } = event.unwrap() { logprobs } else { None }
    };
    let logprobs = events.find_map(scored).unwrap();
    let total: f32 = logits.iter().map(|logit| logit.exp()).sum();
    for (rank, (token, logprob)) in
        [0, 1, 200].into_iter().zip(logprobs.best.into_iter().chain([(ranking[200], logprobs.chosen)]))
    {
        assert_eq!(token, ranking[rank]);
        assert!((logprob - (logits[token as usize] - total.ln())).abs() < 1e-4);
    }
}

fn a_constraint_limits_the_picks_and_fails_only_its_request(backend: Backend) {
    let engine = start(backend, &Blueprint::granitemoe(), 3);
    let constrained = |top_k, panics_at| {
        let mut request = sampled(some_tokens(9, 0), 20, 1);
        request.sampling.top_k = top_k;
        request.constraint = Some(Box::new(Alternating { accepted: 0, panics_at }));
        request
    };
    let mut responses =
        engine.generate_all([constrained(20, 99), constrained(0, 99), constrained(20, 7)]).unwrap();
    assert!(matches!(responses.pop().unwrap().wait(), Err(Error::Constraint(_))));
    for response in responses {
        let (tokens, _) = response.wait().unwrap();
        let obeys = tokens.chunks(5).map(|tokens| tokens.iter().all(|token| token % 3 == 0 && *token < 96));
        assert_eq!(obeys.collect::<Vec<_>>(), [false, true, false, true]);
    }
}

fn an_answer_ends_for_the_stated_reason(backend: Backend) {
    let engine = start(backend, &Blueprint::qwen4exp(), 1);
    let request = sampled(some_tokens(50, 0), 10, 1);
    let events: Vec<_> = engine.generate(again(&request)).unwrap().map(Result::unwrap).collect();
    assert_eq!(events[..3], [0, 25, 50].map(|done| Event::Prompt { done, total: 50 }));
    let (tokens, summary) = answer(&engine, &request);
    assert_eq!((tokens.len(), summary.finish), (10, Finish::Length));

    let stop = tokens[6];
    let (stopped, summary) = answer(&engine, &Request { stop_tokens: vec![stop], ..again(&request) });
    assert_eq!(stopped, tokens.iter().copied().take_while(|&token| token != stop).collect::<Vec<_>>());
    assert_eq!((summary.generated_tokens, summary.finish), (stopped.len() + 1, Finish::Stop(stop)));

    let (none, summary) = answer(&engine, &Request { max_tokens: 0, ..request });
    assert_eq!((none.len(), summary.finish), (0, Finish::Length));
    let (cut, summary) = answer(&engine, &Request::new(some_tokens(CONTEXT - 2, 1), usize::MAX));
    assert_eq!((cut.len(), summary.finish), (3, Finish::ContextFull));
}

fn a_later_request_continues_from_the_kept_state(backend: Backend) {
    let warm = start(backend, &Blueprint::qwen4exp(), 2);
    let cold = start(backend, &Blueprint::qwen4exp(), 1);
    let text = some_tokens(90, 0);
    let (expected, _) = answer(&cold, &sampled(text.clone(), 12, 1));

    answer(&warm, &sampled(text[..62].to_vec(), 0, 1));
    answer(&warm, &sampled(some_tokens(30, 1), 3, 1));
    let (first, summary) = answer(&warm, &sampled(text.clone(), 5, 1));
    assert_eq!((&first[..], summary.reused_tokens), (&expected[..5], 62));

    let (second, summary) = answer(&warm, &sampled([&text[..], &first].concat(), 7, 1));
    assert_eq!((&second[..], summary.reused_tokens), (&expected[5..], 94));

    let next_turn = [&text[..], &expected, &[1, 2, 3]].concat();
    assert_eq!(answer(&warm, &sampled(next_turn, 2, 1)).1.reused_tokens, 101);
}

fn bad_requests_are_refused_before_they_are_queued(backend: Backend) {
    let engine = start(backend, &Blueprint::granitemoe(), 1);
    let refusal = |request| engine.generate(request).unwrap_err();
    let too_long = refusal(Request::new(vec![1; CONTEXT + 1], 1));
    assert!(matches!(too_long, Error::PromptTooLong { tokens: 201, limit: CONTEXT }));

    let with = |sampling| Request { sampling, ..Request::new(vec![1], 1) };
    let cases = [
        (Request::new(vec![], 1), "no tokens"),
        (Request::new(vec![300], 1), "token 300"),
        (Request { forced: vec![301], ..Request::new(vec![1], 2) }, "token 301"),
        (with(Sampling { logit_bias: vec![(302, 1.0)], ..Sampling::GREEDY }), "token 302"),
        (with(Sampling { logit_bias: vec![(3, f32::NAN)], ..Sampling::GREEDY }), "logit bias"),
        (with(Sampling { temperature: -1.0, ..Sampling::GREEDY }), "temperature"),
        (with(Sampling { top_p: f32::NAN, ..Sampling::GREEDY }), "top-p"),
    ];
    for (request, cause) in cases {
        let message = refusal(request).to_string();
        assert!(message.contains(cause), "expected {cause:?} in: {message}");
    }
}
