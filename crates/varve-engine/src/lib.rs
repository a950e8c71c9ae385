//! Stages, scheduler and sampling: the public Rust API.
//!
//! An [`Engine`] runs a model on threads of its own. A [`Request`] is tokens in and tokens out; nothing here
//! knows about text. Requests from any number of threads share the engine's steps.
//!
//! ```no_run
//! use varve_engine::{Engine, Event, Options, Request, Sampling};
//!
//! let engine = Engine::open("model.gguf", &Options::default(), &|_| {})?;
//! let model = engine.model();
//! let request = Request {
//!     sampling: Sampling::from(model.sampling),
//!     stop_tokens: model.stop_tokens.clone(),
//!     ..Request::new(vec![1, 2, 3], 100)
//! };
//! for event in engine.generate(request)? {
//!     if let Event::Token { token, .. } = event? {
//!         println!("{token}");
//!     }
//! }
//! # Ok::<(), varve_engine::Error>(())
//! ```

mod adapt;
mod answer;
mod batching;
mod cache;
mod constraint;
mod devices;
mod drafts;
mod engine;
mod error;
mod guard;
mod images;
mod inputs;
mod machine;
mod monitor;
mod options;
mod pipeline;
mod request;
mod response;
mod routing;
mod sampler;
mod sampling;
mod scheduler;
mod seats;
mod sequence;
mod snapshot;
mod stage;
mod status;
mod survey;
#[cfg(test)]
mod tests;
mod threads;

pub use cache::CacheSalt;
pub use constraint::Constraint;
pub use engine::{Engine, Loading, plan};
pub use error::{Error, Result};
pub use images::{PlacedImage, choose_vision_encoder, image_reader, image_tokens, place_images};
pub use machine::Machine;
pub use monitor::{GpuReading, Interval, Observation, StageReading, Work};
pub use options::{ExpertProfile, MachineOptions, ModelOptions, Options, RoutingOptions};
pub use request::{Feed, Request, ScoreRequest, Script};
pub use response::{Canceller, Event, Finish, Logprobs, Response, Summary};
pub use sampling::Sampling;
pub use status::{CacheStatus, SlotStatus, Status};
pub use survey::survey;
pub use varve_device::KvFormat;
pub use varve_device::{Counters, ExpertLayout, MissCosts, Residency, Tier};
pub use varve_device::{Grid, Image, KernelTime, Sensors, Stats};
pub use varve_image::Reader as ImageReader;
pub use varve_memory::Ranking;
pub use varve_model::{Model, PartialSampling};
pub use varve_plan::{
    CpuRates, Gpu, GpuPlan, GpuSelection, Hardware, Plan, PlanOptions, Predicted, RamBudget,
};
