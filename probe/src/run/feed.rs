//! What one forward is fed, made from a request or taken from another run's dump.

use anyhow::{Context, Result, ensure};
use layerbisect_dump::{Dump, Site};
use tch::Tensor;

use super::{Hooks, Prompt};
use crate::inputs::{Position, Request, continue_positions};
use crate::models::{Features, Model};
use crate::progress::note;

pub struct Feed {
    pub prompt: Prompt,
    /// Of the prompt and then of the decode steps.
    pub positions: Vec<Position>,
    /// Image rows that take the tower's place.
    pub features: Option<Features>,
    /// Tokens that the first decode steps feed, whatever the model chooses.
    pub decode_ids: Vec<i64>,
}

impl Feed {
    pub fn from_request(model: &Model, request: &Request, hooks: &dyn Hooks, steps: usize) -> Result<Self> {
        let prompt = Prompt::prepare(model, request, hooks)?;
        check_ids(model, &prompt.ids, steps)?;
        Ok(Self { positions: prompt.positions(model, steps), prompt, features: None, decode_ids: Vec::new() })
    }

    pub fn from_dump(model: &Model, dump: &Dump, hooks: &dyn Hooks, steps: usize) -> Result<Self> {
        let given = dump.ids(Site::Ids).context("it has no `ids`")?;
        let ids = hooks.ids(given.clone(), model)?;
        ensure!(
            ids.len() <= given.len() || dump.tensor(Site::Positions).is_none(),
            "--fault adds ids, for which it has no positions; give the request itself"
        );
        check_ids(model, &ids, steps)?;
        let decode_ids = dump.ids(Site::Ids.tap(true)).unwrap_or_default();
        check_vocabulary(model, &decode_ids)?;
        let prompt = Prompt::from_ids(ids);
        let (rows, image_rows) = (prompt.ids.len(), model.image_rows(&prompt.ids).len());

        let positions = read_positions(dump, rows, steps)?.unwrap_or_else(|| prompt.positions(model, steps));
        let mut sets = read_features(model, dump, image_rows)?.into_iter();
        let pooled = sets.next().flatten();
        if image_rows > 0 && pooled.is_none() {
            note(format!("{} has no `pooled`, so the image rows keep their token's embedding", dump.path().display()));
        }
        let features = pooled.map(|pooled| Features {
            deepstack: sets.map(|set| set.unwrap_or_else(|| pooled.zeros_like())).collect(),
            pooled,
        });
        Ok(Self { prompt, positions, features, decode_ids })
    }

    pub fn steps(&self) -> usize {
        self.positions.len() - self.prompt.ids.len()
    }
}

/// A dump's positions for `rows` prompt rows and `steps` decode steps. Steps that it lacks count on.
pub fn read_positions(dump: &Dump, rows: usize, steps: usize) -> Result<Option<Vec<Position>>> {
    let read = |decode| -> Result<Option<Vec<Position>>> {
        let by_row =
            |planes: ndarray::Array2<i64>| planes.columns().into_iter().map(|row| [row[0], row[1], row[2]]).collect();
        Ok(dump.positions(decode)?.map(by_row))
    };
    let Some(mut positions) = read(false)? else { return Ok(None) };
    ensure!(positions.len() >= rows, "`positions` has {} rows, and `ids` has {rows}", positions.len());
    positions.truncate(rows);
    positions.extend(read(true)?.into_iter().flatten().take(steps));
    ensure!(positions.iter().flatten().all(|&place| i32::try_from(place).is_ok()), "`positions` holds a huge number");
    let missing = rows + steps - positions.len();
    continue_positions(&mut positions, missing);
    Ok(Some(positions))
}

/// A dump's `pooled` and then each of the model's deepstack sets, where it has them.
fn read_features(model: &Model, dump: &Dump, image_rows: usize) -> Result<Vec<Option<Tensor>>> {
    let sets = model.vision.as_ref().map_or(0, |vision| vision.tower.deepstack.len());
    let read = |site: Site| {
        let Some(rows) = dump.rows(site, model.text.width as usize)?.filter(|_| image_rows > 0) else {
            return Ok(None);
        };
        ensure!(
            rows.nrows() >= image_rows,
            "`{site}` has {} rows, and `ids` has {image_rows} image tokens",
            rows.nrows()
        );
        Ok(Some(crate::tensors::from_array(&rows, model.device).narrow(0, 0, image_rows as i64)))
    };
    [Site::Pooled].into_iter().chain((0..sets).map(Site::Deepstack)).map(read).collect()
}

fn check_ids(model: &Model, ids: &[i64], steps: usize) -> Result<()> {
    let (rows, context) = (ids.len(), model.text.context);
    model.text.check_cache(rows, steps)?;
    ensure!(rows > 0, "the prompt has no tokens; give --prompt some text");
    ensure!(
        rows.saturating_add(steps) <= context.max(0) as usize,
        "the prompt's {rows} rows and {steps} decode steps pass the model's context length of {context}; \
         shorten --prompt or --decode, or pass --no-slices"
    );
    check_vocabulary(model, ids)
}

fn check_vocabulary(model: &Model, ids: &[i64]) -> Result<()> {
    let vocab = model.text.vocab;
    match ids.iter().find(|id| !(0..vocab).contains(id)) {
        Some(id) => anyhow::bail!("token id {id} is outside the model's vocabulary of {vocab}"),
        None => Ok(()),
    }
}
