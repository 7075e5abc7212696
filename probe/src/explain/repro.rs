//! `--repro DIR`: one step's input and both outputs as .npy files, for a unit test in the user's engine.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::BufWriter;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use layerbisect_compare::{Pair, Side};
use layerbisect_dump::{Part, Site};
use npyz::{AutoSerialize, WriteOptions, WriterBuilder};
use tch::kind::Element;
use tch::{Kind, Tensor};

use super::lab::Lab;
use crate::faults::Faults;
use crate::tensors::to_host;

const FILES: [&str; 6] = ["input", "ids", "positions", "deepstack", "expected", "actual"];

/// Files with these names are replaced, so they must be those of an earlier `--repro`.
pub fn check_folder(folder: &Path, pair: &Pair) -> Result<()> {
    let (shown, real) = (folder.display(), folder.canonicalize().ok());
    let is_dump = |side| real.is_some() && pair.dump(side).path().canonicalize().ok() == real;
    ensure!(
        !is_dump(Side::Reference) && !is_dump(Side::Ours),
        "--repro: {shown} is one of the dumps; use another folder"
    );
    let has = |name: &&str| folder.join(format!("{name}.npy")).exists();
    let foreign = FILES.into_iter().find(has).filter(|_| !["expected", "actual"].iter().all(has));
    foreign.map_or(Ok(()), |name| anyhow::bail!("--repro: {shown}/{name}.npy would be lost; use another folder"))
}

/// Returns a sentence that says what was written.
pub fn write(lab: &Lab, step: usize, folder: &Path) -> Result<String> {
    let failed = || format!("--repro: cannot write to {}", folder.display());
    DirBuilder::new().recursive(true).mode(0o700).create(folder).with_context(failed)?;
    let mut written = Vec::new();
    for (name, tensor) in FILES.into_iter().zip(tensors(lab, step)) {
        let path = folder.join(format!("{name}.npy"));
        // Removing first drops an earlier step's files, and a symlink with them.
        _ = fs::remove_file(&path);
        let Some(tensor) = tensor else { continue };
        let save = if tensor.kind() == Kind::Float { save::<f32> } else { save::<i64> };
        save(&tensor, &path).with_context(failed)?;
        written.push(format!("{name}.npy"));
    }
    let (from, to) = (lab.steps[step].from.map_or("the inputs".into(), |from| from.to_string()), lab.steps[step].to);
    Ok(format!("Wrote the step from {from} to {to} to {}: {}.", folder.display(), written.join(", ")))
}

/// In the order of [`FILES`].
fn tensors(lab: &Lab, index: usize) -> [Option<Tensor>; 6] {
    let (step, port, healthy) = (&lab.steps[index], lab.replayer.port, Faults::default());
    let ids = if step.to.decode { [&port.ids[..], &port.decode_ids].concat() } else { port.ids.clone() };
    let runs_layers = !step.text_layers(port.model).is_empty();
    let positions = lab.replayer.scene(&healthy).positions.clone().filter(|_| runs_layers);
    let sets = step.deepstack_sets(port.model).map(Site::Deepstack);
    let sets: Vec<Tensor> =
        sets.filter_map(|set| port.floats(set).map(|(rows, _)| rows).or_else(|| port.reference_floats(set))).collect();

    let mut input = lab.replayer.input(step, &healthy);
    if let (Site::Layer(layer, Part::Mlp), false) = (step.to.site, step.to.decode) {
        // The MLP's own input is the residual after the attention block.
        let attention = port
            .floats(Site::Layer(layer, Part::Attn))
            .filter(|_| sets.is_empty() && step.text_layers(port.model).len() == 1);
        input = input.map(|input| {
            attention
                .filter(|(rows, _)| rows.size() == input.size())
                .map_or(input.shallow_clone(), |(rows, _)| input + rows)
        });
    }
    let (expected, actual) = match step.to.site {
        Site::Argmax => (None, port.choices(step.to.decode).map(|(choices, _)| Tensor::from_slice(&choices))),
        _ => (lab.exact(index, &healthy), lab.ours(index).map(|(rows, _)| rows)),
    };
    [
        input.or_else(|| port.floats(Site::Pooled).filter(|_| step.is_text()).map(|(rows, _)| rows)),
        step.is_text().then(|| Tensor::from_slice(&ids)),
        positions.map(|positions| Tensor::from_slice(positions[..ids.len()].as_flattened()).view([-1, 3]).tr()),
        (!sets.is_empty()).then(|| Tensor::stack(&sets, 0)),
        expected.or_else(|| port.reference_choices(step.to.decode).map(|choices| Tensor::from_slice(&choices))),
        actual,
    ]
}

fn save<T: Element + Copy + AutoSerialize>(tensor: &Tensor, path: &Path) -> std::io::Result<()> {
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    let shape: Vec<u64> = tensor.size().into_iter().map(|size| size as u64).collect();
    let mut writer = WriteOptions::new().default_dtype().shape(&shape).writer(BufWriter::new(file)).begin_nd()?;
    writer.extend(to_host::<T>(tensor))?;
    writer.finish()
}
