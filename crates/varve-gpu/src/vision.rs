//! Runs the vision encoder, in scratch that is borrowed from the expert cache. Its weights stay in RAM, and each
//! block's cross PCIe while the block before it runs.

use std::io;
use std::sync::Arc;

use half::f16;
use half::slice::HalfFloatSliceExt;
use memmap2::MmapMut;
use varve_device::{DeviceError, Image, VisionEncoder};

use crate::Result;
use crate::driver::{Context, Event, Registration, Stream};
use crate::kernels::NULL;
use crate::lower::{TargetLimits, VisionEncoderPass, VisionWeight};
use crate::stage::LoadedStage;

/// The events of one of the two weight buffers in VRAM.
struct BufferEvents {
    arrived: Event,
    used: Event,
}

/// What the vision encoder keeps between images.
pub struct VisionRunner {
    copy_stream: Stream,
    events: [BufferEvents; 2],
    /// Fields are dropped in order, so the registration ends before its memory is freed.
    _registration: Option<Registration>,
    /// The groups of weights, one after the other.
    weights: MmapMut,
}

impl VisionRunner {
    /// The weights are pinned unless they exceed `pin_limit`. `progress` gets the bytes done and in all.
    pub fn new(
        context: &Arc<Context>,
        encoder: &VisionEncoder,
        pin_limit: Option<u64>,
        progress: &dyn Fn(u64, u64),
    ) -> Result<Self> {
        let failed = |error| DeviceError::Failed(format!("cannot load the vision encoder into RAM: {error}"));
        let pass = VisionEncoderPass::largest(encoder, TargetLimits::CUDA);
        let mut weights = MmapMut::map_anon(pass.weight_bytes()).map_err(failed)?;
        let mut group_start = 0;
        for group in &pass.groups {
            for &(offset, weight) in &group.weights {
                load(weight, &mut weights[group_start + offset..][..weight.bytes()]).map_err(failed)?;
            }
            group_start += group.bytes;
            progress(group_start as u64, weights.len() as u64);
        }
        let may_pin = pin_limit.is_none_or(|limit| weights.len() as u64 <= limit);
        // SAFETY: the mapping is writable and outlives the registration, and the GPU only reads it.
        let registration =
            may_pin.then(|| unsafe { Registration::new(context, weights.as_mut_ptr(), weights.len()) });
        if let Some(Err(error)) = &registration {
            tracing::warn!("the vision encoder is not pinned, so images take longer: {error}");
        }
        let events =
            || Result::Ok(BufferEvents { arrived: Event::new(context)?, used: Event::new(context)? });
        Ok(VisionRunner {
            copy_stream: Stream::new(context)?,
            events: [events()?, events()?],
            _registration: registration.and_then(|outcome| outcome.ok()),
            weights,
        })
    }

    pub fn encode(
        &self,
        stage: &mut LoadedStage,
        encoder: &VisionEncoder,
        image: &Image,
    ) -> Result<Vec<f32>> {
        let scratch_bytes =
            VisionEncoderPass::lower(encoder, image.grid(), NULL, stage.layout.limits).scratch_bytes;
        let scratch = stage.borrow_scratch(scratch_bytes)?.address;
        let pass = VisionEncoderPass::lower(encoder, image.grid(), scratch, stage.layout.limits);
        let queue = &mut stage.queue;
        queue.stream.upload(pass.rgb, image.rgb())?;

        let mut remaining = &self.weights[..];
        for (index, group) in pass.groups.into_iter().enumerate() {
            let BufferEvents { arrived, used } = &self.events[index % 2];
            if index >= 2 {
                self.copy_stream.wait(used)?;
            }
            let weights;
            (weights, remaining) = remaining.split_at(group.bytes);
            // SAFETY: the weights are never written again, and outlive the stream's work.
            unsafe { self.copy_stream.copy_to_device(group.address, weights.as_ptr(), weights.len())? };
            self.copy_stream.record(arrived)?;
            queue.stream.wait(arrived)?;
            queue.submit(group.calls)?;
            queue.stream.record(used)?;
        }
        queue.finish()?;
        let mut embeddings = vec![0.0; image.grid().tokens() * encoder.merge_out.bias.len()];
        queue.stream.download(pass.products, bytemuck::cast_slice_mut(&mut embeddings))?;
        Ok(embeddings)
    }
}

impl Drop for VisionRunner {
    fn drop(&mut self) {
        // After a failure, copies may still be reading the weights.
        let _ = self.copy_stream.synchronize();
    }
}

/// Writes a weight in the format that the kernels read.
fn load(weight: VisionWeight, to: &mut [u8]) -> io::Result<()> {
    match weight {
        VisionWeight::Floats(values) => to.copy_from_slice(bytemuck::cast_slice(values)),
        VisionWeight::Matrix(matrix) if VisionWeight::format_of(matrix) == matrix.format => {
            matrix.bytes.read_at(0, to)?
        }
        VisionWeight::Matrix(matrix) => {
            let mut stored = vec![0; matrix.bytes.len()];
            matrix.bytes.read_at(0, &mut stored)?;
            let mut values = vec![0.0; matrix.rows * matrix.columns];
            varve_quant::decode(matrix.format, &stored, &mut values);
            bytemuck::cast_slice_mut::<u8, f16>(to).convert_from_f32_slice(&values);
        }
    }
    Ok(())
}
