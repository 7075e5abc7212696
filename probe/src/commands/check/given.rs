//! With no INPUT, the reference is run on the port's own ids and image rows.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use layerbisect_dump::{Dump, DumpWriter, Manifest, Site, Tensor};

use crate::checkpoint::Config;

const ADVICE: &str = "pass the request that it ran, such as --prompt TEXT and --image FILE";

/// Writes what `reference --inputs-from` needs, and no more: whatever it is given is not checked.
pub fn write(ours: &Dump, config: &Config, folder: &Path) -> Result<()> {
    let path = ours.path().display();
    let ids = ours.tensor(Site::Ids).map(Tensor::to_i64).filter(|ids| !ids.is_empty());
    let ids = ids.with_context(|| format!("{path} has no ids; dump them as ids.i32, or {ADVICE}"))?;
    let narrow = |values: &[i64]| values.iter().map(|&value| i32::try_from(value)).collect::<Result<Vec<_>, _>>();
    let out_of_range = || format!("{path}: its ids or positions are not those of any model");
    let mut writer = DumpWriter::create(folder)?;
    writer.append_ids(Site::Ids, &narrow(&ids).with_context(out_of_range)?)?;

    let values =
        |site: Site| Some(ours.tensor(site).filter(|tensor| !tensor.is_empty())?).map(|all| all.to_f32(0..all.len()));
    let keys = ["image_token_id", "image_token_index", "video_token_id"];
    let placeholders = Vec::from_iter(keys.into_iter().filter_map(|key| config.get::<i64>(key).ok()?));
    let is_image = Vec::from_iter(ids.iter().map(|id| placeholders.contains(id)));
    let from_embed = || {
        let embed = values(Site::Embed).filter(|embed| is_image.contains(&true) && embed.len() % ids.len() == 0)?;
        let rows = embed.chunks(embed.len() / ids.len()).zip(&is_image);
        Some(Vec::from_iter(rows.filter(|(_, is_image)| **is_image).flat_map(|(row, _)| row).copied()))
    };
    let pooled = values(Site::Pooled).or_else(from_embed);
    ensure!(
        pooled.is_some() || !is_image.contains(&true),
        "{path} has image tokens, but neither pooled nor embed; {ADVICE}"
    );
    let has_pictures = pooled.is_some();
    let sets = (0..).map_while(|set| Some((Site::Deepstack(set), values(Site::Deepstack(set))?)));
    for (site, rows) in pooled.map(|rows| (Site::Pooled, rows)).into_iter().chain(sets) {
        writer.write_tensor(site, &rows, &[rows.len()])?;
    }

    // Only a picture's planes can't be worked out from the ids. Any other positions count up, or are a bug.
    let planes = ours.tensor(Site::Positions).and_then(|positions| positions.position_planes(Some(ids.len())));
    let planes = planes.filter(|planes| has_pictures && planes.outer_iter().any(|plane| plane != planes.row(0)));
    let counted = || (0..3).flat_map(|_| 0..ids.len() as i64).collect();
    let planes: Vec<i64> = planes.map_or_else(counted, |planes| planes.into_iter().collect());
    writer.write_positions(Site::Positions, &narrow(&planes).with_context(out_of_range)?)?;
    Ok(writer.finish(Manifest::default())?)
}
