//! `--repro DIR`: one step's input and both outputs as .npy files, for a unit test in the user's engine.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, BufWriter};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use layerbisect_compare::{Pair, Side};
use layerbisect_dump::{Part, Site};
use ndarray::{Array1, ArrayD};
use npyz::{AutoSerialize, WriteOptions, WriterBuilder};

use crate::backend::{Observed, StepInputs};
use crate::hypothesis::Candidates;
use crate::port::Port;
use crate::search::Diagnosis;

const FILES: [&str; 6] = ["input", "ids", "positions", "deepstack", "expected", "actual"];

/// A folder in which nothing would be lost.
pub struct Repro(PathBuf);

enum Values {
    Floats(ArrayD<f32>),
    Integers(ArrayD<i64>),
}

impl Repro {
    /// What the report says where there is no step to write.
    pub const NOTHING_WRITTEN: &str = "No replayed step is wrong, so --repro wrote nothing.";

    /// Files with our names are replaced, so they must be those of an earlier `--repro`.
    pub fn new(folder: &Path, pair: &Pair) -> Result<Self> {
        let (shown, real) = (folder.display(), folder.canonicalize().ok());
        let is_dump = |side| real.is_some() && pair.dump(side).path().canonicalize().ok() == real;
        ensure!(
            !is_dump(Side::Reference) && !is_dump(Side::Ours),
            "--repro: {shown} is one of the dumps; use another folder"
        );
        let has = |name: &&str| folder.join(format!("{name}.npy")).exists();
        if let Some(name) = FILES.into_iter().find(has).filter(|_| !["expected", "actual"].iter().all(has)) {
            bail!("--repro: {shown}/{name}.npy would be lost; use another folder");
        }
        Ok(Self(folder.to_owned()))
    }

    /// Returns a sentence that says what was written.
    pub(super) fn write(&self, diagnosis: &Diagnosis, port: &Port, step: usize) -> Result<String> {
        let Self(folder) = self;
        let failed = || format!("--repro: cannot write to {}", folder.display());
        DirBuilder::new().recursive(true).mode(0o700).create(folder).with_context(failed)?;
        let mut written = Vec::new();
        for (name, values) in FILES.into_iter().zip(contents(diagnosis, port, step)) {
            let path = folder.join(format!("{name}.npy"));
            // Removing first drops an earlier step's files, and a symlink with them.
            _ = fs::remove_file(&path);
            match values {
                Some(Values::Floats(values)) => save(&values, &path).with_context(failed)?,
                Some(Values::Integers(values)) => save(&values, &path).with_context(failed)?,
                None => continue,
            }
            written.push(format!("{name}.npy"));
        }
        let step = diagnosis.residuals.step(step);
        Ok(format!(
            "Wrote the step from {} to {} to {}: {}.",
            step.start(),
            step.to,
            folder.display(),
            written.join(", ")
        ))
    }
}

/// In the order of [`FILES`].
fn contents(diagnosis: &Diagnosis, port: &Port, index: usize) -> [Option<Values>; 6] {
    let (residuals, step) = (&diagnosis.residuals, diagnosis.residuals.step(index));
    let StepInputs { mut input, positions, deepstack } = residuals.replays.backend.inputs(index);
    // The MLP's own input is the residual after the attention block.
    if let Site::Layer(layer, Part::Mlp) = step.to.site
        && !step.to.decode
        && step.layers.len() == 1
        && deepstack.is_none()
        && let Some((input, attention)) = input.as_mut().zip(port.floats(Site::Layer(layer, Part::Attn)))
        && input.shape() == attention.values.shape()
    {
        *input += &attention.values;
    }
    let pooled = || Some(port.floats(Site::Pooled).filter(|_| step.is_text())?.values.into_dyn());
    let ids = |ids: Vec<i64>| Values::Integers(Array1::from(ids).into_dyn());
    let (expected, actual) = match residuals.replays.observed(index).map(Rc::as_ref) {
        Some(Observed::Tokens { chosen, .. }) => {
            (port.pair.ids(Side::Reference, step.to).map(|rows| ids(rows.values)), Some(ids(chosen.clone())))
        }
        _ => (
            residuals.replays.exact(index, Candidates::HEALTHY).map(|rows| Values::Floats((*rows).clone().into_dyn())),
            residuals.float_evidence(index).map(|evidence| Values::Floats(evidence.ours().to_owned().into_dyn())),
        ),
    };
    [
        input.or_else(pooled).map(Values::Floats),
        step.is_text().then(|| ids(port.context(step.to.decode))),
        positions.map(|planes| Values::Integers(planes.into_dyn())),
        deepstack.map(|sets| Values::Floats(sets.into_dyn())),
        expected,
        actual,
    ]
}

fn save<T: Copy + AutoSerialize>(values: &ArrayD<T>, path: &Path) -> io::Result<()> {
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    let shape: Vec<u64> = values.shape().iter().map(|&size| size as u64).collect();
    let mut writer = WriteOptions::new().default_dtype().shape(&shape).writer(BufWriter::new(file)).begin_nd()?;
    writer.extend(values.iter().copied())?;
    writer.finish()
}
