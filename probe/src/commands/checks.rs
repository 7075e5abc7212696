//! Flags that parse, but would cost a dump or do nothing with this model and request.

use std::path::Path;

use anyhow::{Result, ensure};
use layerbisect_dump::{Dump, Part, Site, Tap, TapSet};

use crate::cli::RunArgs;
use crate::faults::{Edit, Injection};
use crate::models::Model;
use crate::run::Feed;

/// Opens the dump of `--inputs-from`.
pub fn open_source(path: &Path, args: &RunArgs) -> Result<Dump> {
    let target = args.dump.as_ref().and_then(|dump| dump.canonicalize().ok());
    let source = path.canonicalize().ok();
    let folder = source.as_deref().and_then(|source| if source.is_dir() { Some(source) } else { source.parent() });
    // An archive that lies among other files has no taps beside it to lose.
    let is_lost = target.is_some() && target.as_deref() == folder && (path.is_dir() || holds_taps(folder));
    ensure!(!is_lost, "--dump would replace --inputs-from; use another folder");
    Ok(Dump::open(path)?)
}

fn holds_taps(folder: Option<&Path>) -> bool {
    let files = folder.and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
    files.filter_map(|file| file.path().file_stem()?.to_str()?.parse::<Tap>().ok()).next().is_some()
}

pub fn check_taps(taps: &TapSet, model: &Model) -> Result<()> {
    use Site::*;
    let (layers, tower) = (model.text.layers.len(), model.vision.as_ref().map(|vision| &vision.tower));
    let (blocks, sets) = tower.map_or((0, 0), |tower| (tower.blocks.len(), tower.deepstack.len()));
    let in_text = (0..layers).flat_map(|layer| [Part::Attn, Part::Mlp, Part::Out].map(|part| Layer(layer, part)));
    let single = [Ids, Pixels, VisionEmbed, Pooled, Embed, Positions, FinalNorm, Logits, Argmax];
    let mut sites =
        single.into_iter().chain(in_text).chain((0..blocks).map(VisionLayer)).chain((0..sets).map(Deepstack));
    ensure!(
        sites.any(|site| taps.contains(site.tap(site.is_per_token()))),
        "--taps names no tap of this model, which has {layers} text layers and {blocks} in its tower, counted from 0"
    );
    Ok(())
}

/// Whether the fault acts on a part that this run never gets to.
pub fn is_idle(injection: &Injection, model: &Model, feed: &Feed) -> bool {
    let (prompt, rows) = (&feed.prompt, feed.prompt.ids.len());
    match injection.fault.edit {
        Edit::Picture(_) | Edit::Layout(_) | Edit::PixelSpec(_) | Edit::Patches(_) => prompt.crops.is_empty(),
        Edit::TowerInput(_) | Edit::TowerBlock(_) | Edit::Projector(_) => prompt.crops.is_empty(),
        Edit::ImageRows(..) | Edit::Deepstack(_) => model.image_rows(&prompt.ids).is_empty(),
        Edit::Positions(edit) => {
            let mut positions = feed.positions.clone();
            edit(&mut positions, rows, &prompt.crops, injection.setting);
            positions == feed.positions
        }
        _ => false,
    }
}
