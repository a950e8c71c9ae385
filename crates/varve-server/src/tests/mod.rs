//! Requests and scripted answers go through every layer but the engine and the socket.

mod constrained;
mod crashes;
mod harmony;
mod history;
mod images;
mod infill;
mod inkling;
mod logprobs;
mod requests;
mod stops;
mod streams;
mod unfinished;

use std::time::Duration;

use serde_json::{Value, json};
use varve_engine::{Finish, GpuSelection, Logprobs, Options, Stats, Summary};
use varve_model::testing::Blueprint;

use crate::caller::Caller;
use crate::error::ApiResult;
use crate::fuzzing::block_on;
use crate::prepare::{PreparedRequest, TokenizedJob, prepare};
use crate::protocols::{Field, Protocol, response_fields::merged};
use crate::reply::{Event, Progress, Reply};
use crate::served_model::ServedModel;
use crate::{Config, ModelConfig};

/// Thinks and writes calls as XML.
const THINKER: &str = include_str!("thinker.jinja");
/// Knows no tools, so that calls are JSON.
const BARE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}";
const STOP: u32 = 258;
/// One token with white space on both sides, which tags and stop strings can cut.
const WORD: &str = " wörd\n";
const CACHED: usize = 3;

struct Bench {
    served: ServedModel,
    config: Config,
}

/// What a client would get, as a stream and plainly.
struct Answer {
    events: Vec<Value>,
    body: Value,
}

impl Bench {
    /// A byte-level model with `template`, and with `control` as a further control token.
    fn new(template: &str, control: &str) -> Self {
        Self::with_controls(template, &[control])
    }

    fn with_controls(template: &str, controls: &[&str]) -> Self {
        let mut file = Blueprint { context_length: 4096, ..Blueprint::qwen4exp() }.file();
        let mut tokens: Vec<String> = file
            .metadata
            .get::<Vec<&str>>("tokenizer.ggml.tokens")
            .unwrap()
            .into_iter()
            .map(String::from)
            .collect();
        let mut kinds: Vec<i32> = file.metadata.get("tokenizer.ggml.token_type").unwrap();
        let added = [
            ("<think>", 4),
            ("</think>", 4),
            ("<tool_call>", 4),
            ("</tool_call>", 4),
            (controls[0], 3),
            (WORD, 4),
        ];
        let further = controls[1..].iter().map(|&control| (control, 3));
        for (id, (text, kind)) in (STOP as usize + 1..).zip(added.into_iter().chain(further)) {
            tokens[id] = text.to_owned();
            kinds[id] = kind;
        }
        file.metadata.set("tokenizer.ggml.tokens", tokens);
        file.metadata.set("tokenizer.ggml.token_type", kinds);
        let model = ModelConfig { chat_template: Some(template.to_owned()), ..offer(Blueprint::qwen4exp()) };
        let served = ServedModel::new(file.load().unwrap(), &file.metadata, &model, 0).unwrap();
        Bench { served, config: Config::for_tests() }
    }

    fn thinker() -> Self {
        Self::new(THINKER, "<|pad|>")
    }

    fn prepare<P: Protocol>(&self, body: &Value) -> ApiResult<(PreparedRequest, P)> {
        let (job, protocol) = P::read(&Field::root(body))?;
        let tokenized = TokenizedJob::new(job, &self.served, self.served.context())?;
        Ok((block_on(prepare(tokenized, &self.served, &self.config, Caller::default()))?, protocol))
    }

    fn prompt<P: Protocol>(&self, body: &Value) -> String {
        self.served.tokenizer.decode(&self.prepare::<P>(body).unwrap().0.request.prompt)
    }

    /// Answers `body` as if the model wrote `script` and then ended with `finish`.
    fn answer<P: Protocol>(&self, body: &Value, script: &str, finish: Finish) -> Answer {
        self.answer_tokens::<P>(body, &self.served.tokenizer.encode(script), finish)
    }

    fn answer_tokens<P: Protocol>(&self, body: &Value, tokens: &[u32], finish: Finish) -> Answer {
        let (PreparedRequest { request, mut output }, mut protocol) = self.prepare::<P>(body).unwrap();
        let mut events =
            vec![Event::Queued, Event::Progress(Progress { cached: CACHED, ..Progress::default() })];
        for &token in tokens {
            let logprobs =
                request.logprobs.map(|count| Logprobs { chosen: -0.5, best: vec![(token, -0.5); count] });
            events.extend(output.push(token, logprobs));
        }
        let (last, outcome) = output.finish(Summary {
            encoded_images: 0,
            finish,
            prompt_tokens: request.prompt.len(),
            reused_tokens: CACHED,
            generated_tokens: tokens.len(),
            queue_time: Duration::ZERO,
            prompt_time: Duration::ZERO,
            decode_time: Duration::ZERO,
            stats: Stats::default(),
        });
        let mut reply = Reply::new("m".to_owned(), request.prompt.len());
        let mut stream = String::new();
        for event in events.into_iter().chain(last).chain([Event::Finished(outcome)]) {
            reply.apply(&event);
            stream += &protocol.frames(&reply, &event);
        }
        let data =
            stream.lines().filter_map(|line| line.strip_prefix("data: ")).filter(|&data| data != "[DONE]");
        Answer {
            events: data.map(|data| serde_json::from_str(data).unwrap()).collect(),
            body: protocol.body(&reply),
        }
    }
}

impl Answer {
    /// The strings at `pointer` in all events, joined.
    fn streamed(&self, pointer: &str) -> String {
        self.events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
    }

    /// The events' types, with runs of one type shown once.
    fn order(&self) -> String {
        let mut names: Vec<_> = self.events.iter().map(|event| event["type"].as_str().unwrap()).collect();
        names.dedup();
        names.join(" ").replace("response.", "")
    }
}

/// A model that runs on one thread of the CPU.
fn offer(blueprint: Blueprint) -> ModelConfig {
    let mut options = Options::default();
    options.plan.gpus = GpuSelection::None;
    options.plan.threads = Some(1);
    ModelConfig::new(Box::new(move |_| Ok((blueprint.file().to_gguf(), blueprint.model()))), options)
}

/// A request of one message, which all three APIs accept, with `more` fields.
fn hello(more: Value) -> Value {
    merged(json!({"messages": [{"role": "user", "content": "Hi"}], "input": "Hi"}), more)
}

fn count_schema() -> Value {
    json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": false})
}

/// A call of `name` with the argument `n`.
fn xml_call(name: &str, n: &str) -> String {
    format!("<tool_call>\n<function={name}>\n<parameter=n>\n{n}\n</parameter>\n</function>\n</tool_call>")
}
