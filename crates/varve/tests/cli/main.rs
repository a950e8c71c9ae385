//! Tests of the whole product, through the binary and through the engine's API.

#[macro_use]
mod harness;

#[cfg(unix)]
mod ablations;
mod accidents;
mod architectures;
mod combinations;
mod conversations;
mod damaged;
mod dense_quant;
mod drafts;
mod exactness;
#[cfg(target_os = "linux")]
mod faults;
mod forced_acceptance;
mod generation;
mod images;
mod monitor;
mod oracle;
mod placement;
mod planning;
#[cfg(target_os = "linux")]
mod radeons;
#[cfg(unix)]
mod saved_conversations;
#[cfg(unix)]
mod serve;
#[cfg(target_os = "linux")]
mod setup;
mod shared_machine;
mod splits;
mod text;
mod tiers;
mod verbs;
#[cfg(target_os = "linux")]
mod windows_driver;
