//! Finds the files of a model and joins them into one set of tensors.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use varve_os::MappedFile;

use crate::header::Header;
use crate::{Bytes, Fault, Metadata, Result, Tensor, TensorInfo};

/// An open model: the metadata of its first shard and the tensors of all, mapped in place.
#[derive(Debug)]
pub struct Gguf {
    metadata: Metadata,
    tensors: Vec<Tensor>,
    by_name: HashMap<String, usize>,
    paths: Vec<PathBuf>,
}

impl Gguf {
    /// Opens a single file, any shard of a split model, or a folder that holds one model.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let first = Shard::first(path.as_ref())?;
        let count = first.count;
        let path = first.path.clone();
        let mut shards = vec![first];
        for number in 1..count {
            shards.push(Shard::sibling(&path, number, count)?);
        }
        Self::join(shards)
    }

    /// Reads a single-file model from memory.
    pub fn from_bytes(file: impl Into<Bytes>) -> Result<Self> {
        Self::join(vec![Shard::parse(Path::new("(memory)"), file.into())?])
    }

    /// Joins shards that are given in order, with their names. They may be [outlines](Bytes::outline).
    pub fn from_shards(files: Vec<(PathBuf, Bytes)>) -> Result<Self> {
        let shards =
            files.into_iter().map(|(path, file)| Shard::parse(&path, file)).collect::<Result<Vec<_>>>()?;
        if shards.is_empty() {
            return Err(Fault::Shards("there is no shard".to_owned()).at(Path::new("(memory)")));
        }
        Self::join(shards)
    }

    /// Whether this is a file that an operating system puts beside others, such as macOS's `._model.gguf`.
    pub fn is_system_file(name: &str) -> bool {
        let name = name.to_lowercase();
        // Windows' `NAME:Zone.Identifier` becomes a file on other file systems, where the colon may be replaced.
        name.starts_with("._")
            || name.ends_with("zone.identifier")
            || [".ds_store", ".directory", "thumbs.db", "ehthumbs.db", "desktop.ini"].contains(&name.as_str())
    }

    /// Whether more of a file's start might complete its header.
    pub fn is_cut_short(outline: &Bytes) -> bool {
        matches!(Header::parse(outline.clone()).and_then(|header| header.tensors()), Err(Fault::Truncated(_)))
    }

    /// A model with no files, whose tensors are [outlines](Bytes::outline). `None` if one has no valid size.
    pub fn outline(metadata: Metadata, infos: Vec<TensorInfo>) -> Option<Self> {
        let by_name = infos.iter().enumerate().map(|(at, info)| (info.name.clone(), at)).collect();
        let tensor =
            |info: TensorInfo| Some(Tensor { data: Bytes::outline(Vec::new(), info.byte_len()?), info });
        Some(Self {
            metadata,
            tensors: infos.into_iter().map(tensor).collect::<Option<_>>()?,
            by_name,
            paths: Vec::new(),
        })
    }

    /// Reads only the metadata of the model at `path`, which works without its weights.
    pub fn read_metadata(path: impl AsRef<Path>) -> Result<Metadata> {
        Ok(Shard::first(path.as_ref())?.header.metadata)
    }

    /// The model's metadata.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Every tensor, in the order of the data.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The tensor of this name, in whichever shard it is.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(name).map(|&at| &self.tensors[at])
    }

    /// The files, first shard first.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// The files that its tensors are mapped from.
    pub fn mapped_files(&self) -> Vec<Arc<MappedFile>> {
        let mut files: Vec<_> =
            self.tensors.iter().filter_map(|tensor| tensor.data.file()).cloned().collect();
        files.dedup_by(|a, b| Arc::ptr_eq(a, b));
        files
    }

    fn join(mut shards: Vec<Shard>) -> Result<Self> {
        let mut tensors = Vec::new();
        let mut by_name = HashMap::new();
        for shard in &shards {
            for tensor in shard.header.tensors().map_err(|fault| fault.at(&shard.path))? {
                let name = &tensor.info.name;
                if by_name.insert(name.clone(), tensors.len()).is_some() {
                    return Err(Fault::Header(format!("duplicate tensor `{name}`")).at(&shard.path));
                }
                tensors.push(tensor);
            }
        }
        for shard in shards.iter().filter(|shard| shard.count > 1) {
            let stated = shard.header.metadata.optional::<usize>("split.tensors.count")?;
            if let Some(stated) = stated.filter(|&stated| stated != tensors.len()) {
                let problem = format!(
                    "the shards hold {} tensors, but this one belongs to a split of {stated}",
                    tensors.len()
                );
                return Err(Fault::Shards(problem).at(&shard.path));
            }
        }
        let paths = shards.iter().map(|shard| shard.path.clone()).collect();
        Ok(Self { metadata: shards.swap_remove(0).header.metadata, tensors, by_name, paths })
    }
}

struct Shard {
    path: PathBuf,
    header: Header,
    /// From 0.
    number: usize,
    count: usize,
}

impl Shard {
    fn parse(path: &Path, file: Bytes) -> Result<Self> {
        let header = Header::parse(file).map_err(|fault| fault.at(path))?;
        let number = header.metadata.optional("split.no")?.unwrap_or(0);
        let count = header.metadata.optional("split.count")?.unwrap_or(1);
        Ok(Self { path: path.to_owned(), header, number, count })
    }

    fn open(path: &Path) -> Result<Self> {
        Self::parse(path, Bytes::map(path).map_err(|error| Fault::Io(error).at(path))?)
    }

    /// The shard with the metadata, given any shard or the folder.
    fn first(path: &Path) -> Result<Self> {
        let given = if path.is_dir() { Self::open(&only_model(path)?)? } else { Self::open(path)? };
        if given.count <= 1 || given.number == 0 {
            Ok(given)
        } else {
            Self::sibling(&given.path, 0, given.count)
        }
    }

    /// Shard `number` of `count`, from beside the shard at `known`.
    fn sibling(known: &Path, number: usize, count: usize) -> Result<Self> {
        let Some((stem, extension)) = split_name(known) else {
            let problem =
                format!("one of {count} shards, but not named like `NAME-00001-of-{count:05}.gguf`");
            return Err(Fault::Shards(problem).at(known));
        };
        let path = known.with_file_name(format!("{stem}-{:05}-of-{count:05}.{extension}", number + 1));
        let place = format!("shard {} of {count}", number + 1);
        if !path.exists() {
            return Err(
                Fault::Shards(format!("{place} is missing; download it into the same folder")).at(&path)
            );
        }
        let shard = Self::open(&path)?;
        if (shard.number, shard.count) != (number, count) {
            let found = format!("shard {} of {}", shard.number.saturating_add(1), shard.count);
            return Err(
                Fault::Shards(format!("expected {place}, but this is {found} of another split")).at(&path)
            );
        }
        Ok(shard)
    }
}

/// `STEM` and `EXTENSION` of a file named `STEM-00001-of-00002.EXTENSION`.
fn split_name(path: &Path) -> Option<(&str, &str)> {
    let (name, extension) = path.file_name()?.to_str()?.rsplit_once('.')?;
    let (name, count) = name.rsplit_once("-of-")?;
    let (stem, number) = name.rsplit_once('-')?;
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    (is_number(number) && is_number(count)).then_some((stem, extension))
}

/// A file of the one model in `folder`. Vision encoders and draft heads lie beside models, and do not count.
fn only_model(folder: &Path) -> Result<PathBuf> {
    let mut models = BTreeMap::new();
    for entry in fs::read_dir(folder).map_err(|error| Fault::Io(error).at(folder))? {
        let path = entry.map_err(|error| Fault::Io(error).at(folder))?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let lower = name.to_lowercase();
        let is_addition = lower.contains("mmproj") || lower.starts_with("mtp");
        if lower.ends_with(".gguf") && !is_addition && !Gguf::is_system_file(&name) {
            models.insert(split_name(&path).map_or(name, |(stem, _)| stem.to_owned()), path);
        }
    }
    let names = models.keys().cloned().collect::<Vec<_>>().join(", ");
    let problem = match models.pop_first() {
        Some((_, path)) if models.is_empty() => return Ok(path),
        Some(_) => format!("the folder holds several models ({names}); name one file"),
        None => "the folder holds no GGUF model".to_owned(),
    };
    Err(Fault::Shards(problem).at(folder))
}
