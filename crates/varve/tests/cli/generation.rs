//! Generating through the engine's API.

use varve_engine::{Engine, Error, Event, Feed, Finish, LogitsRequest, Request, Sampling, Summary};
use varve_model::testing::Blueprint;

use crate::harness::{Backend, some_tokens};

on_every_backend!(
    a_batch_gives_the_tokens_of_each_request_alone,
    the_device_picks_the_best_adjusted_logit,
    an_answer_ends_for_the_stated_reason,
    a_later_request_continues_from_the_kept_state,
    bad_requests_are_refused_before_they_are_queued,
);

const CONTEXT: usize = 200;

fn start(backend: Backend, blueprint: &Blueprint, batch: usize) -> Engine {
    backend.engine(blueprint.model(), |options| {
        options.batch = Some(batch);
        options.prefill = Some(32);
        options.max_context = Some(CONTEXT);
    })
}

fn sampled(prompt: Vec<u32>, max_tokens: usize, seed: u64) -> Request {
    let sampling = Sampling { temperature: 0.9, top_k: 20, top_p: 0.9, seed: Some(seed), ..Sampling::GREEDY };
    Request { sampling, ..Request::new(prompt, max_tokens) }
}

fn answer(engine: &Engine, request: &Request) -> (Vec<u32>, Summary) {
    engine.generate(request.clone()).unwrap().wait().unwrap()
}

fn a_batch_gives_the_tokens_of_each_request_alone(backend: Backend) {
    let mut requests: Vec<_> = (0..)
        .zip([5, 70, 1, 33, 90, 12])
        .map(|(seed, len)| sampled(some_tokens(len, seed), 12, seed.into()))
        .collect();
    requests[1].sampling = Sampling::GREEDY;
    requests[2].sampling.top_k = 0;
    (requests[3].sampling.repeat_penalty, requests[3].sampling.presence_penalty) = (1.3, 1.5);
    for blueprint in [Blueprint::qwen4exp(), Blueprint::granitemoe()] {
        let (alone, together) = (start(backend, &blueprint, 1), start(backend, &blueprint, 4));
        for (request, response) in requests.iter().zip(together.generate_all(requests.clone()).unwrap()) {
            let ((tokens, summary), (expected, _)) = (response.wait().unwrap(), answer(&alone, request));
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
    let events =
        engine.logits(LogitsRequest { tokens: prompt.clone(), feed: Feed::Prompt, first_row: 19 }).unwrap();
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
}

fn an_answer_ends_for_the_stated_reason(backend: Backend) {
    let engine = start(backend, &Blueprint::qwen4exp(), 1);
    let request = sampled(some_tokens(50, 0), 10, 1);
    let events: Vec<_> = engine.generate(request.clone()).unwrap().map(Result::unwrap).collect();
    assert_eq!(events[..3], [0, 25, 50].map(|done| Event::Prompt { done, total: 50 }));
    let (tokens, summary) = answer(&engine, &request);
    assert_eq!((tokens.len(), summary.finish), (10, Finish::Length));

    let stop = tokens[6];
    let (stopped, summary) = answer(&engine, &Request { stop_tokens: vec![stop], ..request.clone() });
    assert_eq!(stopped, tokens.iter().copied().take_while(|&token| token != stop).collect::<Vec<_>>());
    assert_eq!((summary.generated_tokens, summary.finish), (stopped.len() + 1, Finish::Stop(stop)));

    let (none, summary) = answer(&engine, &Request { max_tokens: 0, ..request });
    assert_eq!((none.len(), summary.finish), (0, Finish::Length));
    let (cut, summary) = answer(&engine, &Request::new(some_tokens(CONTEXT - 2, 1), usize::MAX));
    assert_eq!((cut.len(), summary.finish), (3, Finish::ContextFull));
}

fn a_later_request_continues_from_the_kept_state(backend: Backend) {
    let (warm, cold) = (start(backend, &Blueprint::qwen4exp(), 2), start(backend, &Blueprint::qwen4exp(), 1));
    let text = some_tokens(90, 0);
    let (expected, _) = answer(&cold, &sampled(text.clone(), 12, 1));

    answer(&warm, &sampled(text[..62].to_vec(), 0, 1));
    answer(&warm, &sampled(some_tokens(30, 1), 3, 1));
    let (first, summary) = answer(&warm, &sampled(text.clone(), 5, 1));
    assert_eq!((&first[..], summary.reused_tokens), (&expected[..5], 62));

    let (second, summary) = answer(&warm, &sampled([&text[..], &first].concat(), 7, 1));
    assert_eq!((&second[..], summary.reused_tokens), (&expected[5..], 94));

    let next_turn = [&text[..], &expected, &[1, 2, 3]].concat();
    assert_eq!(answer(&warm, &sampled(next_turn.clone(), 2, 1)).1.reused_tokens, 101);
    assert_eq!(answer(&warm, &sampled(next_turn, 2, 1)).1.reused_tokens, 0, "state cannot be rewound");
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
