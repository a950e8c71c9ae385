//! A panic on the engine's own thread, with a real engine.

use std::sync::Arc;

use tokio::select;
use varve_engine::{Constraint, GpuSelection, Request};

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
    let mut bench = Bench::new(BARE, "<|pad|>");
    bench.config.engine.plan.gpus = GpuSelection::None;
    bench.config.engine.plan.threads = Some(1);
    let server = Arc::new(ServerState::new(bench.config.clone()));
    let blueprint = Blueprint::qwen4exp();
    let ask = async |constraint| {
        let job = Completions::read(&Field::root(&json!({"prompt": "a", "max_tokens": 1})))?.0;
        let tokenized = TokenizedJob::new(job, &bench.served, &bench.config, bench.served.context)?;
        let mut prepared = prepare(tokenized, &bench.served, &bench.config, Caller::default()).await?;
        prepared.request.constraint = constraint;
        let mut events = generation::start(Arc::clone(&server), prepared, server.admit()?, "");
        while !matches!(events.recv().await.unwrap()?, Event::Finished(_)) {}
        ApiResult::Ok(())
    };
    let requests = async {
        while server.served().is_err() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        for _ in 0..2 {
            let engine = server.engine_holder.lease().engine().await.unwrap();
            // Its own answer is complete by then.
            ask(Some(Box::new(Bomb))).await.unwrap();
            while server.engine_holder.status().is_some() {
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
        error = server.manage_engine(Box::new(move |_| Ok((blueprint.file().to_gguf(), blueprint.model())))) => panic!("{error}"),
    }
}
