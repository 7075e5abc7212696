//! The one place that weights come from. They stay mapped in their stored type; see [`Weight`] for widening.

mod engine;
mod files;
mod one_row;
mod weight;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use layerbisect_dump::words::some_of;
use tch::Device;

use crate::checkpoint::Checkpoint;
pub use engine::EngineWeights;
use files::Stored;
use weight::Budget;
pub use weight::Weight;

pub struct Store {
    origin: String,
    tensors: BTreeMap<String, Stored>,
    used: RefCell<BTreeSet<String>>,
    budget: Rc<Budget>,
}

/// A cheap handle on the tensors under one prefix, which a layer asks for its weights by short name.
#[derive(Clone)]
pub struct Scope<'a> {
    store: &'a Store,
    prefix: String,
}

impl Store {
    /// `budget` is how many bytes of widened copies may be kept.
    pub fn open(checkpoint: &Checkpoint, device: Device, budget: usize) -> Result<Self> {
        Ok(Self {
            origin: checkpoint.name.clone(),
            tensors: files::read(checkpoint)?,
            used: RefCell::default(),
            budget: Rc::new(Budget::new(device, budget)),
        })
    }

    /// Checks an engine's weight files against the tensors, and hands out the engine's values from then on.
    pub fn adopt(&mut self, checkpoint: &Checkpoint, paths: &[PathBuf]) -> Result<EngineWeights> {
        engine::adopt(&mut self.tensors, checkpoint, paths, self.budget.bytes_left())
    }

    pub fn root(&self) -> Scope<'_> {
        Scope { store: self, prefix: String::new() }
    }

    /// The scope that holds the tensor `name`, wherever the checkpoint nests it.
    pub fn holder_of(&self, name: &str) -> Option<Scope<'_>> {
        let prefix = self.tensors.keys().filter_map(|key| key.strip_suffix(name)).min_by_key(|prefix| prefix.len())?;
        Some(Scope { store: self, prefix: prefix.into() })
    }

    /// Fails if no layer asked for some tensor, since the model then does something that we don't.
    pub fn check_all_used(&self, is_ignored: impl Fn(&str) -> bool) -> Result<()> {
        let used = self.used.borrow();
        let unused: Vec<&str> =
            self.tensors.keys().filter(|name| !used.contains(*name) && !is_ignored(name)).map(|name| &**name).collect();
        ensure!(
            unused.is_empty(),
            "{}: unused tensor {}; nothing in the model that config.json describes reads it",
            self.origin,
            some_of(&unused)
        );
        Ok(())
    }
}

impl Scope<'_> {
    pub fn at(&self, name: impl std::fmt::Display) -> Self {
        Self { store: self.store, prefix: format!("{}{name}.", self.prefix) }
    }

    pub fn has(&self, name: &str) -> bool {
        self.store.tensors.contains_key(&format!("{}{name}", self.prefix))
    }

    pub fn get(&self, name: &str, shape: &[i64]) -> Result<Weight> {
        let (origin, name) = (&self.store.origin, format!("{}{name}", self.prefix));
        let Some(stored) = self.store.tensors.get(&name) else {
            bail!("{origin}: missing tensor {name}, which config.json calls for with shape {shape:?}");
        };
        ensure!(
            stored.shape == shape,
            "{origin}: tensor {name} has shape {:?}, but config.json calls for {shape:?}",
            stored.shape
        );
        let Some(tensor) = stored.view() else {
            bail!("{origin}: tensor {name} is stored as {:?}; use an unquantised checkpoint", stored.dtype);
        };
        self.store.used.borrow_mut().insert(name);
        Ok(Weight::new(tensor, stored.origin, self.store.budget.clone()))
    }
}
