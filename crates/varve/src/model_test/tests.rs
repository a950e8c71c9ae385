use varve_engine::{CacheStatus, GpuSelection, Options, Request};
use varve_model::testing::Blueprint;
use varve_text::{ChatFormat, ChatTemplate, Tokenizer};

use super::*;

fn engine() -> Engine {
    let mut options = Options::default();
    options.plan.gpus = GpuSelection::None;
    options.plan.threads = Some(1);
    Engine::start(Blueprint::granitemoe().model(), &options, &|_| {}).unwrap()
}

/// A task whose words are the model's own greedy answer, two tokens each. They count as so many bytes that they pass.
fn own_answer(engine: &mut Engine) -> Task {
    let prompt: Vec<u32> = (0..100).collect();
    let request = Request { cache: false, ..Request::new(prompt.clone(), 8) };
    let (answer, _) = engine.without_recording(|engine| engine.generate(request)?.wait()).unwrap();
    Task { prompt, pieces: answer.chunks(2).map(Vec::from).collect(), bytes: 100 }
}

fn tasks(text: Vec<Task>, copy: Vec<Task>) -> Tasks {
    let in_formats =
        |tasks: Vec<Task>| [PromptFormat::Chat, PromptFormat::Plain].into_iter().zip(tasks).collect();
    Tasks { text: in_formats(text), copy: in_formats(copy), far_copy: Vec::new() }
}

#[test]
fn a_part_passes_in_either_format_and_a_word_needs_all_its_tokens() {
    let engine = &mut engine();
    let [easy, mut hard, right, mut one_wrong] = [(); 4].map(|()| own_answer(engine));
    hard.bytes = 1;
    one_wrong.pieces[3][1] ^= 1;
    one_wrong.pieces.drain(..1).for_each(|word| one_wrong.prompt.extend(word));
    let outcome = run(engine, &tasks(vec![hard, easy], vec![one_wrong, right]), None, &|_| {});
    assert!(outcome.failures().next().is_none() && !outcome.is_cut_short, "{outcome:?}");
    assert!(outcome.findings[0].fact.contains("as plain text"), "{outcome:?}");
    assert_eq!(
        outcome.findings[1].fact,
        "2 of 3 words in a chat, 4 of 4 words as plain text; at least 75% passes"
    );
}

#[test]
fn the_score_is_the_cross_entropy_that_sampling_reports() {
    let engine = &mut engine();
    let task = own_answer(engine);
    let response =
        engine.generate(Request { logprobs: Some(0), ..Request::new(task.prompt.clone(), 8) }).unwrap();
    let chosen = response.filter_map(|event| match event.unwrap() {
        varve_engine::Event::Token { logprobs, .. } => Some(f64::from(logprobs?.chosen)),
        _ => None,
    });
    let expected = -chosen.sum::<f64>() / 2f64.ln() / 100.0;
    let measured = Scorer { engine, deadline: None }.bits_per_byte(&task).unwrap();
    assert!((measured / expected - 1.0).abs() < 1e-4, "{measured} is not {expected}");
}

#[test]
fn the_test_leaves_no_trace_and_later_requests_do() {
    let engine = &mut engine();
    let tasks = tasks(vec![own_answer(engine)], vec![own_answer(engine)]);
    assert_eq!(run(engine, &tasks, None, &|_| {}).findings.len(), 3);
    let is_blank = |engine: &Engine| {
        [
            engine.ranking().is_empty(),
            engine.intervals().is_empty(),
            engine.status().cache == CacheStatus::default(),
        ]
    };
    assert_eq!(is_blank(engine), [true; 3]);
    engine.generate(Request::new(tasks.text[0].1.prompt.clone(), 2)).unwrap().wait().unwrap();
    assert_eq!(is_blank(engine), [false; 3]);
}

#[test]
fn a_deadline_is_no_failure_and_an_error_is_one() {
    let engine = &mut engine();
    let mut tasks = tasks(vec![own_answer(engine)], vec![own_answer(engine)]);
    let late = run(engine, &tasks, Some(Instant::now()), &|_| {});
    assert!(late.is_cut_short && late.findings.is_empty(), "{late:?}");
    tasks.text[0].1.pieces[3][1] = 300;
    let failures: Vec<_> = run(engine, &tasks, None, &|_| {}).failures().map(|it| it.fact.clone()).collect();
    assert!(matches!(&failures[..], [fact] if fact.contains("outside the vocabulary")), "{failures:?}");
}

#[test]
fn the_words_go_on_from_the_start_of_the_models_own_reply() {
    let metadata = Blueprint::granitemoe().file().metadata;
    let tokenizer = Tokenizer::load(&metadata).unwrap();
    let chat = ChatFormat::new(ChatTemplate::load(&metadata).unwrap(), &tokenizer).unwrap();
    let tasks = Tasks::new(&tokenizer, Some(&chat));
    assert!(tasks.tokens() <= FirstStart::CONTEXT);
    let (PromptFormat::Chat, task) = &tasks.copy[0] else { panic!("the chat comes first") };
    let text = tokenizer.decode(&[task.prompt.clone(), task.pieces.concat()].concat());
    let (question, reply) = text.split_once("<|im_start|>assistant\n").unwrap();
    assert!(reply.starts_with("Words: ") && question.contains(&format!("{reply}\n")), "{text}");
    for (_, task) in tasks.text.iter().chain(&tasks.copy) {
        assert_eq!(task.bytes, tokenizer.decode(&task.pieces.concat()).len());
    }
}
