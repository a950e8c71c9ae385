//! Converts a Hugging Face checkpoint to a Q8_0 GGUF in llama.cpp's layout, a few rows at a time.

mod config;
mod granitemoe;
mod llama;
mod safetensors;
mod vocabulary;

use std::fs::{self, File};
use std::io::BufWriter;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use varve_gguf::{Gguf, Metadata, TensorInfo, Writer};
use varve_quant::{Format, GROUP_VALUES, encode_q8_0};

use crate::files::if_found;
use crate::{Error, Progress, Result};
use config::{Architecture, Config};
use safetensors::{Source, SourceTensors};
pub(crate) use safetensors::{check_tensor_table, holds_tensor_table};

/// The values of `model_type` that can be imported.
pub(crate) const MODEL_TYPES: [&str; 2] = ["granitemoe", "llama"];
const CONFIG: &str = "config.json";
/// Values converted at a time; whole blocks.
const BATCH_VALUES: usize = 1 << 18;
/// `general.file_type` of a file that is mostly Q8_0.
const FILE_TYPE_Q8_0: u32 = 7;

/// One tensor of the GGUF, and where its rows come from.
struct Conversion {
    info: TensorInfo,
    origin: Origin,
    /// Runs of the source's rows, in the order that they are written.
    rows: Vec<Range<usize>>,
}

enum Origin {
    Checkpoint(Source),
    Computed(Vec<f32>),
}

impl Conversion {
    /// A vector that the checkpoint does not store.
    fn of_values(name: String, values: Vec<f32>) -> Self {
        let info = TensorInfo { name, shape: vec![values.len()], format: Format::F32 };
        let only_row = 0..1;
        Conversion { info, origin: Origin::Computed(values), rows: vec![only_row] }
    }

    /// All of `source`, in order. Matrices become Q8_0 if their rows are whole blocks; the rest is F32.
    fn new(name: String, source: Source) -> Self {
        let shape: Vec<usize> = source.shape.iter().rev().copied().collect();
        let is_quantised = shape.len() > 1 && shape[0].is_multiple_of(GROUP_VALUES);
        let all_rows = 0..shape[1..].iter().product();
        let format = if is_quantised { Format::Q8_0 } else { Format::F32 };
        Conversion {
            info: TensorInfo { name, shape, format },
            origin: Origin::Checkpoint(source),
            rows: vec![all_rows],
        }
    }

    /// The ranges of source values to read, none longer than a batch.
    fn batches(&self) -> impl Iterator<Item = Range<usize>> {
        let width = self.info.shape[0];
        self.rows.iter().flat_map(move |rows| {
            let end = rows.end * width;
            (rows.start * width..end)
                .step_by(BATCH_VALUES)
                .map(move |start| start..end.min(start + BATCH_VALUES))
        })
    }

    fn read(&self, range: Range<usize>) -> Result<Vec<f32>> {
        match &self.origin {
            Origin::Checkpoint(source) => source.read(range),
            Origin::Computed(values) => Ok(values[range].to_vec()),
        }
    }

    fn encode(&self, values: &[f32]) -> Vec<u8> {
        if self.info.format == Format::F32 {
            return values.iter().flat_map(|value| value.to_le_bytes()).collect();
        }
        let mut blocks = vec![0; Format::Q8_0.row_bytes(values.len()).expect("a batch is whole blocks")];
        encode_q8_0(values, &mut blocks);
        blocks
    }
}

/// Whether `path` is a folder that holds safetensors and no GGUF.
pub fn is_checkpoint(path: &Path) -> bool {
    let files = files(path).unwrap_or_default();
    let has = |extension| files.iter().any(|file| has_extension(file, extension));
    has("safetensors") && !has("gguf")
}

/// Writes the checkpoint in `folder` to the file `out`, under the name `title`.
pub(crate) fn convert(folder: &Path, title: &str, out: &Path, progress: Progress) -> Result<()> {
    #[derive(serde::Deserialize)]
    struct Kind {
        model_type: String,
    }
    let Kind { model_type } = read_json(&folder.join(CONFIG))?;
    let architecture: Box<dyn Architecture> = match model_type.as_str() {
        "granitemoe" => Box::new(read_json::<granitemoe::GraniteMoe>(&folder.join(CONFIG))?),
        "llama" => Box::new(llama::Llama),
        other => {
            let known = MODEL_TYPES.join(" and ");
            let cause =
                format!("only {known} safetensors are supported, not {other}; use a GGUF of this model");
            return Err(Error::import(folder, cause));
        }
    };
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", model_type);
    metadata.set("general.name", title);
    metadata.set("general.file_type", FILE_TYPE_Q8_0);
    metadata.set("general.quantization_version", 2u32);
    let mut tensors = SourceTensors::open(folder)?;
    let config: Config = read_json(&folder.join(CONFIG))?;
    let conversions = config
        .plan(&*architecture, &mut tensors, &mut metadata)
        .map_err(|cause| Error::import(folder, cause))?;
    vocabulary::add(folder, config.vocab_size as usize, &mut metadata)?;
    write(&metadata, &conversions, out, progress)
}

fn write(metadata: &Metadata, conversions: &[Conversion], out: &Path, progress: Progress) -> Result<()> {
    let unwritable = Error::file("write", out);
    let infos: Vec<TensorInfo> = conversions.iter().map(|conversion| conversion.info.clone()).collect();
    let total = infos.iter().filter_map(TensorInfo::byte_len).sum::<usize>() as u64;
    let file = File::create(out).map_err(&unwritable)?;
    let mut writer = Writer::new(BufWriter::new(&file), metadata, &infos).map_err(&unwritable)?;
    let mut done = 0;
    for conversion in conversions {
        for batch in conversion.batches() {
            let bytes = conversion.encode(&conversion.read(batch)?);
            writer.write(&bytes).map_err(&unwritable)?;
            done += bytes.len() as u64;
            progress("importing", done, total);
        }
    }
    writer.finish().and_then(|_| file.sync_all()).map_err(&unwritable)
}

/// The files in `folder`, sorted, without those that an operating system leaves there.
pub(crate) fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).map_err(Error::file("read", folder))? {
        let entry = entry.map_err(Error::file("read", folder))?;
        let path = entry.path();
        if !Gguf::is_system_file(&entry.file_name().to_string_lossy())
            && if_found(fs::metadata(&path))
                .map_err(Error::file("read", &path))?
                .is_some_and(|found| found.is_file())
        {
            paths.push(path);
        }
    }
    paths.sort();
    Ok(paths)
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = fs::read(path).map_err(Error::file("read", path))?;
    serde_json::from_slice(&bytes).map_err(|cause| Error::import(path, cause))
}
