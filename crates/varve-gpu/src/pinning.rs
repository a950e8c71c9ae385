//! Pins the host's experts, so that the GPU can read them by itself.

use std::ops::Range;
use std::sync::Arc;

use varve_device::{ExpertHost, ExpertLayout};

use crate::cache::Expert;
use crate::driver::{Context, Registration};
use crate::stage::Stage;

/// Where pinning is limited, the experts leave this much for buffers and later stages, besides streamed KV.
const OTHER_PINNED_BYTES: usize = 512 << 20;

/// Pins as much of the host's memory as the system allows, and lists the experts.
pub fn pin_experts(
    context: &Arc<Context>,
    stage: &Stage,
    host: &dyn ExpertHost,
) -> (Vec<Registration>, Vec<Expert>) {
    let mut pinned = Vec::<(Range<*const u8>, _)>::new();
    for region in host.regions() {
        // SAFETY: the cache keeps the host, and so its regions, until after the registrations are dropped,
        // and the GPU only reads them.
        match unsafe { Registration::new(context, region.as_ptr().cast_mut(), region.len()) } {
            Ok(registration) => pinned.push((region.as_ptr_range(), registration)),
            Err(error) => {
                tracing::warn!(
                    "only part of the experts could be pinned, so the CPU computes more misses: {error}"
                );
                let mut wanted = stage.host_kv_bytes() + OTHER_PINNED_BYTES;
                while let Some((range, _)) = pinned.pop_if(|_| wanted > 0) {
                    wanted = wanted.saturating_sub(range.end.addr() - range.start.addr());
                }
                break;
            }
        }
    }
    let address_of = |bytes: &[u8]| {
        let (range, registration) = pinned.iter().find(|(range, _)| range.contains(&bytes.as_ptr()))?;
        Some(registration.address() + (bytes.as_ptr().addr() - range.start.addr()) as u64)
    };
    let mut experts = Vec::new();
    for (layer, moe) in stage.moes() {
        let bytes = ExpertLayout::of(moe).bytes;
        let host_address = |index| host.resident(layer, index).and_then(address_of).unwrap_or(0);
        experts.extend((0..moe.experts()).map(|index| Expert {
            layer,
            index,
            bytes,
            is_in_ram: host.resident(layer, index).is_some(),
            host_address: host_address(index),
        }));
    }
    (pinned.into_iter().map(|(_, registration)| registration).collect(), experts)
}
