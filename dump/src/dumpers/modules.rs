//! Picks the taps among the inputs and outputs of one call's modules.

use std::collections::BTreeMap;
use std::path::Path;

use super::Files;
use crate::error::Result;
use crate::import::names::Slot;
use crate::import::{self, Form};
use crate::ranks::Share;
use crate::{NameMap, Part, Site, Tensor};

/// One rank's share of a tap in one call, and the plain values that were saved with it.
pub(super) struct Value {
    pub share: Share,
    pub meta: BTreeMap<String, String>,
}

pub(super) fn taps(rank: usize, files: &Files, map: &NameMap) -> Result<BTreeMap<Site, Value>> {
    let site_of = |name: &str| match map.resolve(name, name)?.0 {
        Slot::Tap(tap) | Slot::HiddenState(tap) => Some(tap.site),
        _ => None,
    };
    let (mut taps, mut named) = (BTreeMap::new(), BTreeMap::new());
    let open = |name: &str| files.get(name).map(|file| read(rank, file)).transpose().map(Option::flatten);
    for name in files.keys() {
        if let Some(site) = site_of(name) {
            named.extend(open(name)?.map(|value| (site, value)));
        }
        let Some((path, site)) = name.strip_suffix(".output.0").and_then(|path| Some((path, site_of(path)?))) else {
            continue;
        };
        let value = match site {
            // The table's output lacks the image rows and any scale, so `embed` is taken from the first layer.
            Site::Embed => {
                taps.extend(open(&format!("{path}.input.0"))?.map(|ids| (Site::Ids, ids)));
                None
            }
            Site::Layer(layer, Part::Out) => {
                if layer == 0 {
                    // The layer's own input may have been overwritten by the time that it is saved.
                    taps.extend(open(&format!("{path}.input_layernorm.input.0"))?.map(|rows| (Site::Embed, rows)));
                    let first = open(&format!("{path}.input.0"))?;
                    taps.extend(
                        first.filter(|first| first.share.tensor.dtype.is_integer()).map(|own| (Site::Positions, own)),
                    );
                }
                let residual = residual_names(path).into_iter().find(|name| files.contains_key(name));
                with_residual(open(name)?, residual.map(|name| open(&name)).transpose()?.flatten())
            }
            // Where a norm follows each block, the block's own output is not what the layer adds.
            Site::Layer(..) if has_norms_after_blocks(path, files) => None,
            _ => open(name)?,
        };
        taps.extend(value.map(|value| (site, value)));
    }
    taps.extend(named);
    Ok(taps)
}

/// A layer with a fused add and norm hands the residual on beside its output, or leaves it where its last norm put it.
fn residual_names(layer: &str) -> [String; 3] {
    ["", "pre_feedforward_layernorm.", "post_attention_layernorm."].map(|norm| format!("{layer}.{norm}output.1"))
}

fn has_norms_after_blocks(block: &str, files: &Files) -> bool {
    let layer = block.rsplit_once('.').map_or("", |(layer, _)| layer);
    files.contains_key(&format!("{layer}.post_feedforward_layernorm.output.0"))
}

fn with_residual(output: Option<Value>, residual: Option<Value>) -> Option<Value> {
    let Value { share, meta } = output?;
    let residual = residual.map(|value| value.share.tensor).filter(|residual| residual.shape == share.tensor.shape);
    let Some(residual) = residual else { return Some(Value { share, meta }) };
    let sum = share.tensor.to_array() + residual.to_array();
    let tensor = Tensor::of_array(sum.view(), false, share.tensor.origin);
    Some(Value { share: Share { tensor, residual: Some(residual), ..share }, meta })
}

/// The file is a tensor, or has one under `value`. None if it holds something else.
fn read(rank: usize, file: &Path) -> Result<Option<Value>> {
    let entries = import::read(file, Form::Torch, &|entry| matches!(entry, "" | "value"))?;
    let Some(tensor) = entries.into_iter().find_map(|(_, tensor)| tensor) else { return Ok(None) };
    let meta = import::plain_values(file)?;
    Ok(Some(Value { share: Share { rank, tensor, calls: Vec::new(), residual: None }, meta }))
}
