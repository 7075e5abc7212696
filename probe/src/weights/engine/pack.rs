//! The engine's weight files: GGUF, or safetensors under the checkpoint's names.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anamnesis::{F32Out, GgufTensorInfo, GgufType, dequantize_gguf, parse_gguf_front_matter_from_reader};
use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use tch::{Kind, Tensor};

use super::names::{gguf_names, is_text, is_text_in_gguf};
use crate::checkpoint::{Config, map};
use crate::progress;
use crate::weights::files::{self, Stored};

/// The projectors whose tensors gguf_names.txt lists.
const PROJECTORS: [&str; 3] = ["idefics3", "qwen3vl_merger", "minicpmv4_6"];
const ADVICE: &str = "--weights wants a whole GGUF or safetensors file";

#[derive(Clone)]
pub struct Entry {
    pub name: String,
    /// Such as Q4_0. `None` for safetensors, which don't say how they were quantised.
    pub kind: Option<String>,
    shape: Vec<i64>,
    read: Rc<dyn Fn() -> Result<Tensor>>,
}

impl Entry {
    /// The values in f32.
    pub fn read(&self) -> Result<Tensor> {
        (self.read)()
    }
}

#[derive(Default)]
pub struct Pack {
    /// llama.cpp's name for the text model.
    pub architecture: String,
    pub is_gguf: bool,
    entries: BTreeMap<String, Entry>,
    taken: BTreeSet<String>,
    /// For each side that the files hold any of, whether it is the text model.
    sides: BTreeSet<bool>,
    deepstack_layers: Vec<usize>,
}

impl Pack {
    pub fn open(paths: &[PathBuf], config: &Config) -> Result<Self> {
        let deepstack_layers = config.section("vision_config").or("deepstack_visual_indexes", Vec::new())?;
        let mut pack = Self { deepstack_layers, ..Self::default() };
        for (index, path) in paths.iter().enumerate() {
            let bytes = map(path).context("--weights")?;
            let is_gguf = bytes.starts_with(b"GGUF");
            ensure!(
                index == 0 || is_gguf == pack.is_gguf,
                "--weights: give either GGUF or safetensors files, not both"
            );
            pack.is_gguf = is_gguf;
            let entries = if is_gguf { pack.gguf_entries(path, bytes) } else { safetensors_entries(path, bytes) };
            for entry in entries.with_context(|| format!("{} can't be read ({ADVICE})", path.display()))? {
                let name = entry.name.clone();
                pack.sides.insert(if is_gguf { is_text_in_gguf(&name) } else { is_text(&name) });
                let is_new = pack.entries.insert(name.clone(), entry).is_none();
                ensure!(is_new, "{} holds {name}, and so does another file of --weights", path.display());
            }
        }
        Ok(pack)
    }

    /// Whether the files hold any of the side, text model or tower, that this checkpoint tensor is on.
    pub fn covers(&self, name: &str) -> bool {
        self.sides.contains(&is_text(name)) && !self.names_of(name).is_empty()
    }

    /// The entry for a checkpoint tensor.
    pub fn take(&mut self, name: &str, shape: &[i64]) -> Option<Entry> {
        let found = self.names_of(name).into_iter().filter_map(|name| self.entries.get(&name));
        let entry = found.min_by_key(|entry| entry.shape != shape)?.clone();
        self.taken.insert(entry.name.clone());
        // A convolution over two frames is stored frame by frame.
        let Some(second) = self.entries.get(&format!("{}.1", entry.name)).cloned() else { return Some(entry) };
        self.taken.insert(second.name.clone());
        let first = entry.clone();
        let read = Rc::new(move || Ok(Tensor::f_stack(&[first.read()?, second.read()?], 2)?));
        Some(Entry { read, ..entry })
    }

    pub fn unread(&self) -> Vec<&str> {
        self.entries.keys().filter(|name| !self.taken.contains(*name)).map(String::as_str).collect()
    }

    fn names_of(&self, name: &str) -> Vec<String> {
        if self.is_gguf { gguf_names(name, &self.deepstack_layers) } else { vec![name.to_owned()] }
    }

    fn gguf_entries(&mut self, path: &Path, bytes: &'static [u8]) -> Result<Vec<Entry>> {
        let header = parse_gguf_front_matter_from_reader(Cursor::new(bytes))?;
        let text = |key: &str| header.metadata.get(key).and_then(|value| value.as_string()).unwrap_or_default();
        match (text("general.architecture"), text("clip.projector_type")) {
            ("clip", projector) if !PROJECTORS.contains(&projector) => {
                let consequence = "so the tower keeps the checkpoint's weights";
                progress::note(format!("{}: the projector `{projector}` is not known, {consequence}", path.display()));
                return Ok(Vec::new());
            }
            // Of a split file, only the first part has an architecture.
            ("clip" | "", _) => {}
            (architecture, _) => self.architecture = architecture.into(),
        }
        let is_made_from_the_config = |info: &GgufTensorInfo| info.name.starts_with("rope_");
        let infos = header.tensor_infos.into_iter().filter(|info| !is_made_from_the_config(info));
        infos.map(|info| gguf_entry(path, bytes, info)).collect()
    }
}

fn gguf_entry(path: &Path, file: &'static [u8], info: GgufTensorInfo) -> Result<Entry> {
    let length = info.byte_len.with_context(|| format!("{} has the unknown type {}", info.name, info.dtype))?;
    let bytes = file.get(info.data_offset as usize..).and_then(|rest| rest.get(..length as usize));
    let bytes = bytes.with_context(|| format!("it ends within {}", info.name))?;
    let shape: Vec<i64> = info.shape.iter().rev().map(|&size| size as i64).collect();
    let (place, sizes) = (format!("{}: {} can't be dequantised", path.display(), info.name), shape.clone());
    let read = Rc::new(move || dequantise(bytes, info.dtype, &sizes).with_context(|| place.clone()));
    Ok(Entry { name: info.name, kind: Some(format!("{:?}", info.dtype)), shape, read })
}

fn dequantise(bytes: &'static [u8], kind: GgufType, shape: &[i64]) -> Result<Tensor> {
    let dtype = match kind {
        GgufType::F64 => Dtype::F64,
        GgufType::F32 => Dtype::F32,
        GgufType::F16 => Dtype::F16,
        GgufType::BF16 => Dtype::BF16,
        _ => {
            let values = dequantize_gguf::<F32Out>(bytes, kind, shape.iter().product::<i64>() as usize)?;
            return Ok(Tensor::from_data_size(&values, shape, Kind::Float));
        }
    };
    floats(&Stored::new(dtype, shape.to_vec(), bytes))
}

fn safetensors_entries(path: &Path, bytes: &'static [u8]) -> Result<Vec<Entry>> {
    let entry = |(name, stored): (String, Stored)| {
        let (place, shape) = (format!("{}: {name}", path.display()), stored.shape.clone());
        Entry { name, kind: None, shape, read: Rc::new(move || floats(&stored).with_context(|| place.clone())) }
    };
    Ok(files::parse(bytes)?.into_iter().map(entry).collect())
}

fn floats(stored: &Stored) -> Result<Tensor> {
    let view =
        stored.view().with_context(|| format!("is stored as {:?}; --weights wants dequantised values", stored.dtype));
    Ok(view?.to_kind(Kind::Float))
}
