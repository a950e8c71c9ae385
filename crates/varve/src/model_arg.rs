//! Finds the files that a typed model, draft head or vision encoder stands for.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use varve_engine::{Model, Options};
use varve_gguf::Gguf;
use varve_hub::{Addition, Entry, FoundFile, FoundFiles, Hub, Name, is_page_address, redact_urls};

use crate::console::Progress;
use crate::store;

/// The model that a verb works on.
#[derive(clap::Args)]
pub struct ModelArg {
    /// A name from `varve list`; owner/repo[:QUANT] or an address on Hugging Face; a GGUF file, any shard or their
    /// folder; or a folder of safetensors
    model: PathBuf,
}

impl ModelArg {
    pub fn new(model: PathBuf) -> Self {
        ModelArg { model }
    }

    /// Where the GGUF is, after a download or an import if that is needed.
    pub fn path(&self) -> Result<PathBuf> {
        let progress = Progress::of_bytes();
        self.path_with(&|task, done, total| progress.show(task, done, total))
    }

    /// As [`path`](Self::path), with the progress going to `report`.
    pub fn path_with(&self, report: varve_hub::Progress) -> Result<PathBuf> {
        if let Some(file) = found(&self.model) {
            tracing::info!("using {} from the folder of {}", file.name, file.program);
            return Ok(file.path);
        }
        match self.name()? {
            Some(name) => Ok(store::open()?.with_header_check(store::check_model).pull(
                &name,
                &Hub::from_environment(),
                report,
            )?),
            None if varve_hub::is_checkpoint(&self.model) => Ok(store::open()?.import(&self.model, report)?),
            None => Ok(self.model.clone()),
        }
    }

    /// Fails if what was typed can stand for no model. Nothing is opened or downloaded.
    pub fn check_name(&self) -> Result<()> {
        self.name().map(drop).or_else(|error| found(&self.model).map(drop).ok_or(error))
    }

    /// `None` for a path.
    fn name(&self) -> Result<Option<Name>> {
        match name_of(&self.model)? {
            Some(Name::Listed(Entry { name, is_extra: true, summary, .. })) => {
                bail!("{name} is no model, but {summary}")
            }
            name => Ok(name),
        }
    }

    /// The catalogue's entry for the model: the one that was named, or else the one whose files have the same sizes,
    /// wherever they lie.
    pub fn catalogue_entry(&self, model: &Model) -> Option<&'static Entry> {
        if let Ok(Some(Name::Listed(entry))) = self.name() {
            return Some(entry);
        }
        let is_here = |size: u64| model.weights.files.iter().any(|file| file.len() as u64 == size);
        let mut models = varve_hub::catalogue().iter().filter(|entry| !entry.is_extra);
        models.find(|entry| entry.files.iter().all(|file| is_here(file.size)))
    }

    /// Gives the model the vision encoder that the options ask for, after a download if that is needed.
    pub fn load_vision_encoder(&self, model: &mut Model, options: &Options) -> Result<()> {
        let progress = Progress::of_bytes();
        self.load_vision_encoder_with(model, options, &|task, done, total| progress.show(task, done, total))
    }

    /// As [`load_vision_encoder`](Self::load_vision_encoder), with the progress going to `report`.
    pub fn load_vision_encoder_with(
        &self,
        model: &mut Model,
        options: &Options,
        report: varve_hub::Progress,
    ) -> Result<()> {
        let mut options = options.clone();
        if let Some(source) = self.own_vision_encoder(model, &options) {
            options.model.mmproj = Some(fetch_addition(&source, Addition::VisionEncoder, report)?);
        }
        Ok(varve_engine::choose_vision_encoder(model, &options)?)
    }

    /// The name or the path of the vision encoder that belongs to the model, if the options ask for one and name none.
    /// `None` also if there is one beside a model that is not from the catalogue, since the engine finds that itself.
    pub fn own_vision_encoder(&self, model: &Model, options: &Options) -> Option<PathBuf> {
        if !options.model.vision || options.model.mmproj.is_some() {
            return None;
        }
        if let Some(path) = found(&self.model).and_then(|file| file.vision_encoder) {
            return Some(path);
        }
        let name = self.name().ok()??;
        let is_beside = matches!(name, Name::Repository { .. })
            && !varve_engine::vision_encoders_beside(model).is_empty();
        name.addition(Addition::VisionEncoder).filter(|_| !is_beside).map(|name| name.to_string().into())
    }

    /// The model if it is here, or else its outline. Nothing is downloaded.
    pub fn header(&self) -> Result<Gguf> {
        if found(&self.model).is_none() && self.name()?.is_some() { header(&self.model) } else { self.open() }
    }

    pub fn open(&self) -> Result<Gguf> {
        Ok(Gguf::open(self.path()?)?)
    }

    pub fn load(&self) -> Result<Model> {
        Ok(Model::load(&self.open()?)?)
    }
}

/// What the user typed, if it names something on the hub.
pub fn name_of(path: &Path) -> Result<Option<Name>> {
    let text = path.to_string_lossy();
    if is_page_address(&text) && !path.exists() {
        return Ok(Some(text.parse()?));
    }
    ensure!(
        !text.contains("://") || path.exists(),
        "{} is a URL that is not on Hugging Face; download the file, or set HF_ENDPOINT to a mirror and name the model as \
         owner/repo[:QUANT]",
        redact_urls(&text)
    );
    // A catalogue name means the same everywhere; `owner/repo` only where there is no such path.
    let may_be_name = !path.exists() && path.extension().is_none_or(|extension| extension != "gguf");
    match text.parse() {
        Ok(name) if may_be_name || matches!(name, Name::Listed(_)) => Ok(Some(name)),
        Err(unknown) if may_be_name && !path.is_absolute() => {
            bail!("there is no such file or folder, and {unknown}")
        }
        _ => Ok(None),
    }
}

/// The intact file in another program's folder that was typed, unless that is a path, a name of the catalogue's own, or
/// a model that has been pulled.
pub fn found(typed: &Path) -> Option<FoundFile> {
    if typed.exists() { None } else { found_among(&FoundFiles::scan(), typed) }
}

/// As [`found`], after a scan.
pub fn found_among(files: &FoundFiles, typed: &Path) -> Option<FoundFile> {
    let text = typed.to_str()?;
    let is_own = |name: Name| match name {
        Name::Listed(entry) if entry.name.eq_ignore_ascii_case(text) => true,
        name => store::open().is_ok_and(|store| store.held(&name).is_some()),
    };
    files.find(text).filter(|file| !text.parse().is_ok_and(is_own) && Gguf::open(&file.path).is_ok()).cloned()
}

/// What `--mtp` or `--mmproj` stands for, if it is a name and no path. A model's name stands for its file of this kind.
fn name_of_addition(typed: &Path, kind: Addition) -> Option<Name> {
    // A relative path that is mistyped must not be looked for on the hub.
    let is_in_a_folder = typed.parent().is_some_and(|folder| folder.is_dir());
    name_of(typed).ok()?.filter(|_| !is_in_a_folder)?.addition(kind)
}

/// The GGUF for `--mtp` or `--mmproj`, after a download if that is needed.
pub fn fetch_addition(typed: &Path, kind: Addition, report: varve_hub::Progress) -> Result<PathBuf> {
    let Some(name) = name_of_addition(typed, kind) else { return Ok(typed.to_owned()) };
    match found(name.to_string().as_ref()) {
        Some(file) => Ok(file.path),
        None => Ok(store::open()?.pull(&name, &Hub::from_environment(), report)?),
    }
}

/// A GGUF by its path or name: the file if it is here, the catalogue's outline, or the header from the hub.
fn header(path: &Path) -> Result<Gguf> {
    if let Some(file) = found(path) {
        return Ok(Gguf::open(file.path)?);
    }
    let Some(name) = name_of(path)? else { return Ok(Gguf::open(path)?) };
    let listed = if let Name::Listed(entry) = name { entry.outline() } else { None };
    Ok(match (store::open()?.held(&name), listed) {
        (Some(path), _) => Gguf::open(path)?,
        (None, Some(outline)) => outline,
        (None, None) => Hub::from_environment().outline(&name)?,
    })
}

/// As [`header`], for `--mtp` or `--mmproj`.
pub fn header_of_addition(typed: &Path, kind: Addition) -> Result<Gguf> {
    match name_of_addition(typed, kind) {
        Some(name) => header(name.to_string().as_ref()),
        None => Ok(Gguf::open(typed)?),
    }
}
