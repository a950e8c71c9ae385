//! Schemas and templates that would take all memory or time are refused.

use std::fs;

use serde_json::{Value, json};

use super::client::Server;
use super::{TEXT, model};
use crate::harness::{Backend, fails};

#[test]
fn a_costly_schema_gets_a_400_before_the_stream_and_the_next_one_works() {
    let (_folder, model) = model();
    let server = Server::start(Backend::CPU, &model, &[]);
    let patterns: Value =
        (0..60).map(|number| json!({"type": "string", "pattern": format!("x{number}")})).collect();
    let refused =
        server.post(TEXT, &json!({"prompt": "a", "stream": true, "json_schema": {"allOf": patterns}}));
    assert_eq!(refused.status, 400);
    assert!(refused.text().contains("json_schema: the schema cannot be enforced: it is too costly"));
    let reply = server.post(TEXT, &json!({"prompt": "a", "json_schema": {"const": "silt"}})).json();
    assert_eq!(reply["choices"][0]["text"], "\"silt\"");
}

#[test]
fn a_template_that_takes_too_much_memory_is_refused_at_the_start() {
    let (folder, model) = model();
    let template = folder.path().join("greedy.jinja");
    fs::write(&template, "{% set s = 'a' * 1000000 %}{{ s.replace('a', s[:500])|upper|length }}").unwrap();
    let mut command = Backend::CPU.command("serve", &model);
    command.env_remove("VARVE_API_KEY").args(["--port", "0", "--chat-template"]).arg(template);
    fails(&mut command, 1, "chat template failed: it is too costly");
}
