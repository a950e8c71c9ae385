//! A panic on the engine's own thread, with a real engine.

use std::sync::Arc;

use tokio::select;
use varve_engine::{Constraint, Request};

use super::*;
use crate::generation;
use crate::protocols::Completions;
use crate::state::ServerState;

/// The scheduler drops it, outside the calls in which it expects a panic.
struct Bomb;

impl Constraint for Bomb {
    fn mask(&mut self) -> Result<Option<&[u32]>, String> {
        Ok(None)
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        Ok(())
    }
}

impl Drop for Bomb {
    fn drop(&mut self) {
        panic!("a broken scheduler");
    }
}

#[tokio::test]
async fn an_engine_that_crashes_while_idle_is_given_up_and_costs_no_request() {
    let server = Arc::new(ServerState::new(Config::for_tests(), vec![offer(Blueprint::qwen4exp())]));
    let registry = &server.registry;
    let ask = async |constraint| {
        let served = registry.served(0).await?;
        let job = Completions::read(&Field::root(&json!({"prompt": "a", "max_tokens": 1})))?.0;
        let tokenized = TokenizedJob::new(job, &served, served.context())?;
        let mut prepared = prepare(tokenized, &served, &server.config, Caller::default()).await?;
        prepared.request.constraint = constraint;
        let mut events = generation::start(
            Arc::clone(&server),
            served,
            prepared,
            server.admit()?,
            "",
            std::time::Instant::now(),
        );
        while !matches!(events.recv().await.unwrap()?, Event::Finished(_)) {}
        ApiResult::Ok(())
    };
    let requests = async {
        while registry.check_started().is_err() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        for _ in 0..2 {
            let engine = registry.view(0).engine.unwrap();
            // Its own answer is complete by then.
            ask(Some(Box::new(Bomb))).await.unwrap();
            while registry.view(0).engine.is_some() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            let late = engine.generate(Request::new(vec![1], 1)).unwrap().wait();
            assert!(late.unwrap_err().to_string().contains("a broken scheduler"));
            drop(engine);
            ask(None).await.unwrap();
        }
    };
    select! {
        () = requests => {}
        () = tokio::time::sleep(Duration::from_secs(120)) => panic!("the crash went unnoticed"),
        error = registry.manage(&server.config) => panic!("{error}"),
    }
}
