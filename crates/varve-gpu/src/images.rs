//! Runs the vision encoder in memory that is borrowed from the end of the expert cache. Its weights stay in RAM, and
//! each block's cross PCIe while the block before it runs.

use std::io;
use std::sync::Arc;

use half::f16;
use half::slice::HalfFloatSliceExt;
use memmap2::MmapMut;
use varve_device::{DeviceError, Image, VisionEncoder};

use crate::Result;
use crate::driver::{Context, Event, Registration, Stream};
use crate::gpu::Gpu;
use crate::lower::{VisionEncoderPass, Weight};

/// What images keep between them.
pub struct Images {
    stream: Stream,
    /// For each slot: its parcel has arrived, and its parcel has been used.
    events: [(Event, Event); 2],
    // Fields drop in order: the registration ends before its memory.
    _registration: Option<Registration>,
    /// One after the other.
    parcels: MmapMut,
}

impl Images {
    /// `progress` gets the bytes done and in all.
    pub fn new(
        context: &Arc<Context>,
        vision_encoder: &VisionEncoder,
        progress: &dyn Fn(u64, u64),
    ) -> Result<Self> {
        let failed = |error| DeviceError::Failed(format!("cannot load the vision encoder into RAM: {error}"));
        let pass = VisionEncoderPass::largest(vision_encoder);
        let mut parcels = MmapMut::map_anon(pass.weight_bytes()).map_err(failed)?;
        let mut start = 0;
        for parcel in &pass.parcels {
            for &(offset, weight) in &parcel.weights {
                write(weight, &mut parcels[start + offset..][..weight.bytes()]).map_err(failed)?;
            }
            start += parcel.bytes;
            progress(start as u64, parcels.len() as u64);
        }
        // SAFETY: the mapping is writable and outlives the registration, and the GPU only reads it.
        let registration = unsafe { Registration::new(context, parcels.as_mut_ptr(), parcels.len()) };
        let unpinned =
            |error: &_| tracing::warn!("the vision encoder is not pinned, so images take longer: {error}");
        let events = || Result::Ok((Event::new(context)?, Event::new(context)?));
        Ok(Images {
            stream: Stream::new(context)?,
            events: [events()?, events()?],
            _registration: registration.inspect_err(unpinned).ok(),
            parcels,
        })
    }

    pub fn encode(&self, gpu: &mut Gpu, vision_encoder: &VisionEncoder, image: &Image) -> Result<Vec<f32>> {
        let Gpu { stage, queue, cache, .. } = gpu;
        cache.finish_admissions(stage, queue)?;
        let (work, _) = cache
            .lend(&queue.stream, VisionEncoderPass::lower(vision_encoder, image.grid(), 0).work_bytes)?;
        let mut pass = VisionEncoderPass::lower(vision_encoder, image.grid(), work);
        queue.stream.upload(pass.rgb, image.rgb())?;

        let mut from = &self.parcels[..];
        for (index, parcel) in pass.parcels.iter_mut().enumerate() {
            let (arrived, used) = &self.events[index % 2];
            if index >= 2 {
                self.stream.wait(used)?;
            }
            // SAFETY: the parcel lies within `from`, which is never written and outlives the stream's work.
            unsafe {
                self.stream.copy_to_device(parcel.address, from[..parcel.bytes].as_ptr(), parcel.bytes)?
            };
            from = &from[parcel.bytes..];
            self.stream.record(arrived)?;
            queue.stream.wait(arrived)?;
            queue.submit(&mut parcel.calls)?;
            queue.stream.record(used)?;
        }
        queue.finish()?;
        let mut embeddings = vec![0.0; image.grid().tokens() * vision_encoder.merge_out.bias.len()];
        queue.stream.download(pass.products, bytemuck::cast_slice_mut(&mut embeddings))?;
        Ok(embeddings)
    }
}

impl Drop for Images {
    fn drop(&mut self) {
        // After a failure, copies may still be reading the parcels.
        let _ = self.stream.synchronize();
    }
}

fn write(weight: Weight, to: &mut [u8]) -> io::Result<()> {
    match weight {
        Weight::Floats(values) => to.copy_from_slice(bytemuck::cast_slice(values)),
        Weight::Matrix(matrix) if Weight::format_of(matrix) == matrix.format => {
            matrix.bytes.read_at(0, to)?
        }
        Weight::Matrix(matrix) => {
            let (mut stored, mut values) =
                (vec![0; matrix.bytes.len()], vec![0.0; matrix.rows * matrix.columns]);
            matrix.bytes.read_at(0, &mut stored)?;
            varve_quant::decode(matrix.format, &stored, &mut values);
            bytemuck::cast_slice_mut::<u8, f16>(to).convert_from_f32_slice(&values);
        }
    }
    Ok(())
}
