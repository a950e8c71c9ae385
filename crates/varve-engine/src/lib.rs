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

mod batching;
mod constraint;
mod devices;
mod draft_head;
mod drafts;
mod engine;
mod error;
mod folder_lock;
mod generation;
mod guard;
mod image_encoder;
mod images;
mod inputs;
mod machine;
mod model_options;
mod monitor;
mod options;
mod pipeline;
mod planning;
mod prefix_cache;
mod queues;
mod reads;
mod request;
mod response;
mod routing;
mod salt;
mod sampler;
mod sampling_params;
mod scheduler;
mod self_test;
mod sequence;
mod snapshot;
mod stage_runner;
mod status;
mod survey;
#[cfg(test)]
mod tests;
mod threads;

pub use constraint::Constraint;
pub use devices::Loading;
pub use engine::{Engine, plan};
pub use error::{Error, Result};
pub use images::{
    PlacedImage, choose_vision_encoder, image_reader, image_tokens, place_images, vision_encoders_beside,
};
pub use machine::{Machine, Suspended};
pub use monitor::{GpuReading, Interval, KEPT_INTERVALS, Observation, StageReading, StageWork, Work};
pub use options::{ExpertProfile, MachineOptions, ModelOptions, Options, RoutingOptions};
pub use planning::Replanner;
pub use reads::{DecodeReads, Reads};
pub use request::{Feed, Request, ScoreRequest, Script};
pub use response::{Canceller, Event, Finish, Logprobs, Response, Summary};
pub use salt::CacheSalt;
pub use sampling_params::Sampling;
pub use self_test::{SelfTestReport, SelfTestResult, self_test};
pub use status::{CacheStatus, SlotStatus, Status};
pub use survey::survey;
pub use varve_device::{Counters, ExpertLayout, Residency, Tier, TierActivity};
pub use varve_device::{Grid, Image, KernelTime, Sensors, Stats};
pub use varve_device::{KvFormat, MAX_DECODE_ROWS};
pub use varve_image::Reader as ImageReader;
pub use varve_memory::Ranking;
pub use varve_model::{DenseQuant, Model, PartialSampling};
pub use varve_plan::{
    CpuRates, Gpu, GpuPlan, GpuSelection, Hardware, Plan, PlanOptions, Predicted, RamBudget,
};
