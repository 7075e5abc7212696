//! Finds every tensor in a checkpoint's safetensors files, sharded or not.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use safetensors::{Dtype, SafeTensors};
use tch::{Device, Kind, Tensor};

use super::weight::Origin;
use crate::checkpoint::{Checkpoint, INDEX_FILE, SINGLE_FILE};

pub struct Stored {
    pub dtype: Dtype,
    pub shape: Vec<i64>,
    bytes: &'static [u8],
    pub origin: Origin,
}

impl Stored {
    /// The tensor in its stored type, without a copy where possible. `None` if that is not a plain float type.
    pub fn view(&self) -> Option<Tensor> {
        let kind = match self.dtype {
            Dtype::F64 => Kind::Double,
            Dtype::F32 => Kind::Float,
            Dtype::F16 => Kind::Half,
            Dtype::BF16 => Kind::BFloat16,
            _ => return None,
        };
        if self.bytes.as_ptr().align_offset(kind.elt_size_in_bytes()) != 0 {
            return Some(Tensor::from_data_size(self.bytes, &self.shape, kind));
        }
        let strides: Vec<i64> = (0..self.shape.len()).map(|axis| self.shape[axis + 1..].iter().product()).collect();
        // SAFETY: the file's parser checked the length against the shape, the bytes are aligned and live for ever,
        // and no layer writes to a weight.
        Some(unsafe { Tensor::from_blob(self.bytes.as_ptr(), &self.shape, &strides, kind, Device::Cpu) })
    }
}

pub fn read(checkpoint: &Checkpoint) -> Result<BTreeMap<String, Stored>> {
    let mut tensors = BTreeMap::new();
    for file in shards(checkpoint)? {
        let path = checkpoint.describe(&file);
        let found = parse(checkpoint.need(&file)?).with_context(|| format!("{path} is damaged; get it again"))?;
        for (name, stored) in found {
            ensure!(!tensors.contains_key(&name), "{path} holds tensor {name}, and so does another shard");
            tensors.insert(name, stored);
        }
    }
    Ok(tensors)
}

pub fn parse(bytes: &'static [u8]) -> Result<Vec<(String, Stored)>> {
    let file = SafeTensors::deserialize(bytes)?;
    let stored = file.tensors().into_iter().map(|(name, view)| {
        let shape = view.shape().iter().map(|&size| size as i64).collect();
        (name, Stored { dtype: view.dtype(), shape, bytes: view.data(), origin: Origin::Checkpoint })
    });
    Ok(stored.collect())
}

fn shards(checkpoint: &Checkpoint) -> Result<BTreeSet<String>> {
    if checkpoint.find(SINGLE_FILE)?.is_some() {
        return Ok([SINGLE_FILE.into()].into());
    }
    if checkpoint.find(INDEX_FILE)?.is_none() {
        bail!("{} has no {SINGLE_FILE} or {INDEX_FILE}; save the weights as safetensors", checkpoint.name);
    }
    let index = checkpoint.settings(INDEX_FILE)?;
    let shards: BTreeSet<String> = index.need::<BTreeMap<String, String>>("weight_map")?.into_values().collect();
    index.check("weight_map", shards.iter().all(|shard| !shard.contains('/')), "a shard lies in another folder")?;
    Ok(shards)
}
