//! A model's files, wherever they are: a folder, the Hugging Face cache or this binary.

mod builtin;
mod config;
mod environment;
mod hub;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;

pub use builtin::{DEFAULT_PICTURE, DEFAULT_PROMPT};
pub use config::Config;

/// What a manifest calls the model that is compiled in.
pub const BUILT_IN: &str = "built-in";

/// The weights are in one file, or in the shards that an index names.
pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";

pub struct Checkpoint {
    /// What a manifest records: a hub id, an absolute folder or [`BUILT_IN`].
    pub name: String,
    pub folder: Option<PathBuf>,
}

impl Checkpoint {
    /// Finds a folder or a hub id. Without either, it is the built-in model.
    pub fn open(model: Option<&str>, revision: Option<&str>) -> Result<Self> {
        let model = model.unwrap_or(BUILT_IN);
        ensure!(
            revision.is_none() || Self::is_on_the_hub(model),
            "--revision is for a Hugging Face id, and {model} is not one"
        );
        if model == BUILT_IN {
            return Ok(Self { name: BUILT_IN.into(), folder: None });
        }
        if Path::new(model).is_dir() {
            let folder = std::fs::canonicalize(model).with_context(|| format!("cannot open {model}"))?;
            return Ok(Self { name: folder.display().to_string(), folder: Some(folder) });
        }
        if !hub::is_id(model) {
            bail!("{model} is not a folder or a Hugging Face id; MODEL is the folder that holds config.json");
        }
        Ok(Self { name: model.into(), folder: Some(hub::fetch(model, revision)?) })
    }

    pub fn is_on_the_hub(model: &str) -> bool {
        model != BUILT_IN && hub::is_id(model) && !Path::new(model).is_dir()
    }

    /// The hub's commit, for an id and for a folder of the cache.
    pub fn revision(&self) -> Option<String> {
        hub::commit_of(self.folder.as_deref()?)
    }

    /// The revision, if the checkpoint was asked for by its id on the hub.
    pub fn hub_revision(&self) -> Option<String> {
        self.revision().filter(|_| Self::is_on_the_hub(&self.name))
    }

    /// `None` for the built-in model.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// The file's name as an error should give it.
    pub fn describe(&self, file: &str) -> String {
        self.folder.as_deref().unwrap_or(Path::new(BUILT_IN)).join(file).display().to_string()
    }

    /// A file's bytes, or `None` if the checkpoint has no such file.
    pub fn find(&self, file: &str) -> Result<Option<&'static [u8]>> {
        match &self.folder {
            None => Ok(builtin::file(file)),
            Some(folder) => Some(folder.join(file)).filter(|path| path.exists()).map(|path| map(&path)).transpose(),
        }
    }

    pub fn need(&self, file: &str) -> Result<&'static [u8]> {
        let advice = "MODEL must be a whole checkpoint, as transformers saves it";
        self.find(file)?.with_context(|| format!("{} is missing; {advice}", self.describe(file)))
    }

    /// A JSON file's settings, which are empty if there is no such file.
    pub fn settings(&self, file: &str) -> Result<Config> {
        Config::parse(self.describe(file), self.find(file)?.unwrap_or(b"{}"))
    }

    pub fn config(&self) -> Result<Config> {
        Config::parse(self.describe("config.json"), self.need("config.json")?)
    }

    /// The image processor's settings. Newer checkpoints nest them in the processor's.
    pub fn image_settings(&self) -> Result<Config> {
        let nested = self.settings("processor_config.json")?;
        if nested.has("image_processor") {
            return Ok(nested.section("image_processor"));
        }
        self.need("preprocessor_config.json")?;
        self.settings("preprocessor_config.json")
    }

    /// The video processor's settings, from the first of the places where transformers looks.
    pub fn video_settings(&self) -> Result<Config> {
        let nested = self.settings("processor_config.json")?;
        if nested.has("video_processor") {
            return Ok(nested.section("video_processor"));
        }
        let own = "video_preprocessor_config.json";
        self.settings(if self.find(own)?.is_some() { own } else { "preprocessor_config.json" })
    }
}

/// Maps a file for the rest of the process, so that tensors can point into it without a lifetime.
pub fn map(path: &Path) -> Result<&'static [u8]> {
    let unreadable = || format!("cannot read {}", path.display());
    ensure!(path.metadata().with_context(unreadable)?.is_file(), "{} is not a regular file", path.display());
    File::open(path).and_then(|file| map_file(&file)).with_context(unreadable)
}

pub fn map_file(file: &File) -> std::io::Result<&'static [u8]> {
    // SAFETY: the mapping is read-only. Like every mapped reader, we rely on nobody truncating the file meanwhile.
    let mapping = unsafe { Mmap::map(file) }?;
    Ok(Box::leak(Box::new(mapping)))
}
