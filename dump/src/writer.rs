//! Streams a dump to disk: private, never through a symlink, and recognisable if it is interrupted.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, Mode, OFlags};

use crate::error::{Error, InFile, Result};
use crate::manifest::MANIFEST_FILE;
use crate::side::{self, SideFile, SideKind, TOP_K, UNFINISHED_FILE};
use crate::tensor::Bytes;
use crate::{Dtype, Manifest, Tap};

/// Writes one dump. Dropped before [`finish`](Self::finish), it leaves a folder that readers refuse as unfinished.
#[derive(Debug)]
pub struct DumpWriter {
    dir: PathBuf,
    /// Holds the lock on the `.unfinished` file.
    _lock: File,
    shapes: BTreeMap<String, Vec<usize>>,
    pictures: Vec<String>,
}

impl DumpWriter {
    /// Takes the folder, making it if need be, and removes the files of an earlier dump from it.
    pub fn create(dir: impl AsRef<Path>) -> Result<Self> {
        // Without a trailing slash, which would make the system follow a link.
        let dir: PathBuf = dir.as_ref().components().collect();
        if dir.is_symlink() {
            return Err(Error::new(&dir, "is a symlink, and dumps are not written through one; give the real folder"));
        }
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&dir);
        made.map_err(|error| format!("can't be made a dump folder: {error}")).in_file(&dir)?;
        refuse_foreign_files(&dir)?;
        let lock = lock(&dir)?;
        remove_earlier_dump(&dir)?;
        Ok(Self { dir, _lock: lock, shapes: BTreeMap::new(), pictures: Vec::new() })
    }

    /// Adds rows of `width` values to a float tap. No values at all make an empty tap of that width.
    pub fn append_rows(&mut self, tap: impl Into<Tap>, values: &[f32], width: usize) -> Result<()> {
        self.append(&tap.into().to_string(), Dtype::F32, bytemuck::cast_slice(values), &[width])
    }

    /// Adds rows to `ids` or `argmax`.
    pub fn append_ids(&mut self, tap: impl Into<Tap>, ids: &[i32]) -> Result<()> {
        self.append(&tap.into().to_string(), Dtype::I32, bytemuck::cast_slice(ids), &[])
    }

    /// Adds rows of `k` expert ids to `layer.N.experts`.
    pub fn append_experts(&mut self, tap: impl Into<Tap>, ids: &[i32], k: usize) -> Result<()> {
        self.append(&tap.into().to_string(), Dtype::I32, bytemuck::cast_slice(ids), &[k])
    }

    /// Adds rows to `layer.N.margin`, which [`Dump::route_margins`](crate::Dump::route_margins) describes.
    pub fn append_route_margins(&mut self, layer: usize, decode: bool, margins: &[f32]) -> Result<()> {
        self.append(&SideKind::Margin(layer).file(decode).to_string(), Dtype::F32, bytemuck::cast_slice(margins), &[])
    }

    /// Adds rows of [`TOP_K`] token ids and their logits, best first.
    pub fn append_top_k(&mut self, decode: bool, ids: &[i32], logits: &[f32]) -> Result<()> {
        let [ids_name, logits_name] = [SideKind::TopIds, SideKind::TopLogits].map(|kind| kind.file(decode).to_string());
        self.append(&ids_name, Dtype::I32, bytemuck::cast_slice(ids), &[TOP_K])?;
        self.append(&logits_name, Dtype::F32, bytemuck::cast_slice(logits), &[TOP_K])
    }

    /// Writes a whole float tap of any shape, as `pixels` needs.
    pub fn write_tensor(&mut self, tap: impl Into<Tap>, values: &[f32], shape: &[usize]) -> Result<()> {
        self.write_whole(tap.into(), Dtype::F32, bytemuck::cast_slice(values), shape)
    }

    /// Writes `positions` or `decode.positions`: the whole t plane, then h, then w.
    pub fn write_positions(&mut self, tap: impl Into<Tap>, planes: &[i32]) -> Result<()> {
        self.write_whole(tap.into(), Dtype::I32, bytemuck::cast_slice(planes), &[3, planes.len() / 3])
    }

    /// Keeps a copy of the next picture. `extension` has no dot.
    pub fn add_picture(&mut self, bytes: &[u8], extension: &str) -> Result<()> {
        let plain = !extension.is_empty() && extension.chars().all(|c| c.is_ascii_alphanumeric());
        let name = format!("picture.{}.{}", self.pictures.len(), if plain { extension } else { "img" });
        self.write_file(&name, OFlags::CREATE | OFlags::EXCL, bytes)?;
        self.pictures.push(name);
        Ok(())
    }

    /// Writes the manifest, with the shapes and picture names filled in, and marks the dump as finished.
    pub fn finish(self, mut manifest: Manifest) -> Result<()> {
        manifest.shapes.clone_from(&self.shapes);
        manifest.request.pictures.clone_from(&self.pictures);
        let json = manifest.to_json().in_file(self.dir.join(MANIFEST_FILE))?;
        self.write_file(MANIFEST_FILE, OFlags::CREATE | OFlags::EXCL, &json)?;
        let marker = self.dir.join(UNFINISHED_FILE);
        fs::remove_file(&marker).in_file(&marker)
    }

    fn append(&mut self, stem: &str, dtype: Dtype, bytes: &[u8], row_shape: &[usize]) -> Result<()> {
        let name = format!("{stem}.{dtype}");
        let row_bytes = row_shape.iter().product::<usize>() * dtype.size();
        let earlier = self.shapes.get(stem);
        if row_bytes == 0
            || !bytes.len().is_multiple_of(row_bytes)
            || earlier.is_some_and(|shape| shape.get(1..) != Some(row_shape))
        {
            return Err(Error::new(self.dir.join(name), "was given values that are not whole rows of its width"));
        }
        // Opened anew each time: a deep model has more taps than a process may have open files.
        let mode = if earlier.is_some() { OFlags::APPEND } else { OFlags::CREATE | OFlags::EXCL };
        self.write_file(&name, mode, bytes)?;
        self.shapes.entry(stem.to_owned()).or_insert_with(|| [&[0], row_shape].concat())[0] += bytes.len() / row_bytes;
        Ok(())
    }

    fn write_whole(&mut self, tap: Tap, dtype: Dtype, bytes: &[u8], shape: &[usize]) -> Result<()> {
        let name = format!("{tap}.{dtype}");
        if shape.iter().product::<usize>() * dtype.size() != bytes.len() {
            return Err(Error::new(self.dir.join(name), format!("was given values that don't fill {shape:?}")));
        }
        self.write_file(&name, OFlags::CREATE | OFlags::EXCL, bytes)?;
        self.shapes.insert(tap.to_string(), shape.to_vec());
        Ok(())
    }

    fn write_file(&self, name: &str, mode: OFlags, bytes: &[u8]) -> Result<()> {
        let path = self.dir.join(name);
        open_private(&path, mode)?.write_all(bytes).in_file(&path)
    }
}

fn open_private(path: &Path, mode: OFlags) -> Result<File> {
    let flags = mode | OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR).map(File::from).in_file(path)
}

/// Writing a dump removes the files that have a dump's names, so those must be an earlier dump's.
fn refuse_foreign_files(dir: &Path) -> Result<()> {
    let (mut names, manifest) = (file_names(dir)?, dir.join(MANIFEST_FILE));
    names.sort();
    let has_taps = names.iter().any(|name| is_tensor_file(name));
    // An interrupted writer may have left half a manifest, and a link is only unlinked.
    let foreign = if dir.join(UNFINISHED_FILE).exists() {
        None
    } else if manifest.exists() && !manifest.is_symlink() {
        (!Manifest::recognises(&Bytes::map(&manifest)?, has_taps)).then_some(MANIFEST_FILE)
    } else {
        let is_bare_dump = has_taps && names.iter().all(|name| is_dump_file(name));
        names.iter().map(String::as_str).find(|name| !is_bare_dump && *name != MANIFEST_FILE && is_dump_file(name))
    };
    // No writer of ours makes these.
    let saved = names.iter().map(String::as_str).find(|name| name.ends_with(".npy") && is_tensor_file(name));
    match foreign.or(saved) {
        Some(name) => Err(Error::new(dir.join(name), "is not a dump's, and would be lost; dump to another folder")),
        None => Ok(()),
    }
}

fn file_names(dir: &Path) -> Result<Vec<String>> {
    let name = |entry: std::io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    fs::read_dir(dir).and_then(|entries| entries.map(name).collect()).in_file(dir)
}

fn lock(dir: &Path) -> Result<File> {
    let path = dir.join(UNFINISHED_FILE);
    let file = open_private(&path, OFlags::CREATE)?;
    let locked = match rustix::fs::flock(&file, FlockOperation::NonBlockingLockExclusive) {
        Err(rustix::io::Errno::WOULDBLOCK) => false,
        result => result.map(|()| true).in_file(&path)?,
    };
    // A writer that finished between the open and the lock has unlinked the file that is now locked.
    if !locked || file.metadata().in_file(&path)?.nlink() == 0 {
        return Err(Error::new(dir, "another program is writing a dump here; wait for it, or use another folder"));
    }
    Ok(file)
}

fn remove_earlier_dump(dir: &Path) -> Result<()> {
    let (mut ours, others): (Vec<_>, Vec<_>) =
        file_names(dir)?.into_iter().filter(|name| name != UNFINISHED_FILE).partition(|name| is_dump_file(name));
    ours.sort_by_key(|name| name != MANIFEST_FILE);
    for path in ours.iter().map(|name| dir.join(name)) {
        fs::remove_file(&path).in_file(&path)?;
    }
    // A folder that holds other things is the user's, and keeps its mode.
    if others.is_empty() {
        fs::set_permissions(dir, fs::Permissions::from_mode(0o700)).in_file(dir)?;
    }
    Ok(())
}

fn is_dump_file(name: &str) -> bool {
    name == MANIFEST_FILE || is_picture_file(name) || is_tensor_file(name)
}

fn is_picture_file(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(stem, _)| side::is_picture(stem))
}

fn is_tensor_file(name: &str) -> bool {
    let Some((stem, suffix)) = name.rsplit_once('.') else { return false };
    (suffix == "npy" || Dtype::from_suffix(suffix).is_some())
        && (stem.parse::<Tap>().is_ok() || SideFile::named(stem).is_some())
}
