//! A request's body, offered to every API of a server in this process. Nothing opens a socket: no host is allowed
//! for images.
//!
//! The body's member `server` picks the chat format. It is answered with the text in its member `answer`, as far as its
//! grammar allows. Some bodies also go through the routes and the engine.
//!
//! An input may also be an image's file, since few changes of its base64 in a body would reach the decoder.
#![no_main]

use std::fs;
use std::sync::LazyLock;
use std::time::Duration;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use serde_json::Value;
use varve_fuzz::chat_formats::{HARMONY, INKLING, THINKER};
use varve_fuzz::server::{RUNTIME, post, start};
use varve_fuzz::{json::mutate, write_seeds};
use varve_image::Reader;
use varve_server::fuzzing::Server;

const ROUTES: &str = "/v1/chat/completions /v1/completions /v1/responses /v1/responses/input_tokens /v1/messages \
                      /v1/messages/count_tokens /tokenize /detokenize /apply-template /infill /web/connect";
/// One body in so many goes through the routes.
const ROUTED: u32 = 32;
/// The client then hangs up.
const PATIENCE: Duration = Duration::from_millis(50);
/// For each of the last two servers, an answer with reasoning, a reply and a call.
const MESSAGES: [&str; 2] = [
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Yes é!<|end|>\
     <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{\"n\":1}<|call|>",
    "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>Yes é!<|end_message|>\
     <|message_model|>f<|content_invoke_tool_json|>{\"name\":\"f\",\"args\":{\"n\":1}}<|end_message|><|im_end|>",
];
const IMAGES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data/images");
const IMAGE_SEEDS: &str = "alpha.png deep.png palette.png turned.png cmyk.jpg grey.jpg turned.jpg frames.gif \
                           lossless.webp lossy.webp";
const CELL_SIDE: usize = 8;
/// Larger images are only measured, since decoding one can take seconds.
const DECODED_CELLS: usize = 256;

static SERVERS: LazyLock<[Server; 4]> =
    LazyLock::new(|| [None, Some(&THINKER), Some(&HARMONY), Some(&INKLING)].map(start));

/// Each body of `requests.json`, for each server that accepts it.
static SEEDS: LazyLock<Value> = LazyLock::new(|| {
    let bodies: Vec<Value> = serde_json::from_str(include_str!("requests.json")).unwrap();
    let mut seeds = Vec::new();
    for mut body in bodies {
        let before = seeds.len();
        for (number, server) in SERVERS.iter().enumerate() {
            body["server"] = number.into();
            if let Some(format) = number.checked_sub(2) {
                body["answer"] = MESSAGES[format].into();
            }
            seeds.extend((server.rehearse(body.to_string().as_bytes()) > 0).then(|| body.clone()));
        }
        assert!(seeds.len() > before, "refused: {body}");
    }
    seeds.into()
});

/// Whether the file is decoded. A prompt is laid out from the header alone, so the pixels must fit that.
fn check_image(file: &[u8]) -> bool {
    let reader = Reader::new(CELL_SIDE, 4..=4 * DECODED_CELLS);
    let Some(grid) = reader.measure(file).ok().filter(|grid| grid.tokens() <= DECODED_CELLS) else {
        return false;
    };
    let Ok(image) = reader.read(file) else { return false };
    assert_eq!((image.grid(), image.rgb().len()), (grid, grid.tokens() * CELL_SIDE * CELL_SIDE * 3));
    true
}

fn init() {
    let bodies = SEEDS.as_array().unwrap().iter().map(|body| body.to_string().into_bytes());
    let images = IMAGE_SEEDS.split(' ').map(|name| fs::read(format!("{IMAGES}/{name}")).unwrap());
    write_seeds("request", bodies.chain(images.inspect(|file| assert!(check_image(file)))));
}

fuzz_target!(init: init(), |data: &[u8]| {
    check_image(data);
    let number = serde_json::from_slice::<Value>(data).ok().and_then(|body| body["server"].as_u64());
    let server = &SERVERS[number.unwrap_or(0) as usize % SERVERS.len()];
    server.rehearse(data);
    if crc32fast::hash(data).is_multiple_of(ROUTED) {
        let router = server.router();
        for route in ROUTES.split(' ') {
            let _ = RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, post(&router, route, data)).await });
        }
    }
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate(data, size, max_size, seed, &SEEDS)
});
