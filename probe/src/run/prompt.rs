//! A request in the model's terms: ids, and each crop's size and rows. No pixel is resized until it is asked for.

use anyhow::{Result, ensure};
use tch::Tensor;

use crate::faults::Faults;
use crate::geometry::Size;
use crate::inputs::{Crop, Layout, Picture, Position, PositionScheme, Request, continue_positions};
use crate::models::{Model, Vision};

#[derive(Clone)]
pub struct Prompt {
    pub ids: Vec<i64>,
    pub crops: Vec<Crop>,
    pictures: Vec<(Picture, Layout)>,
}

impl Prompt {
    pub fn prepare(model: &Model, request: &Request, faults: &Faults) -> Result<Self> {
        let mut text = if request.raw {
            request.prompt.clone()
        } else {
            model.template.render(&request.messages(model.vision.is_some()))?
        };
        let mut pictures = Vec::new();
        if let Some(vision) = &model.vision {
            for picture in &request.pictures {
                let picture = faults.picture(picture.clone());
                let layout = vision.processor.layout(picture.size(), request.slices)?;
                pictures.push((picture, faults.layout(layout, vision.processor.unit())));
            }
            text = expand_pictures(vision, text, &pictures, request.raw)?;
        }
        let architecture = &model.architecture;
        ensure!(pictures.len() == request.pictures.len(), "this {architecture} model reads only text; pass no picture");

        // A processor lets the tokenizer add its special tokens unless the template has begun with the start token.
        let begun = model.tokenizer.special_tokens().get("bos_token").is_some_and(|bos| text.starts_with(bos));
        let ids = model.tokenizer.encode(&text, model.vision.is_some() && !request.raw && !begun)?;
        Self { ids: Vec::new(), crops: Vec::new(), pictures }.with_ids(faults.ids(ids, model)?, model)
    }

    /// A prompt whose pictures are unknown.
    pub fn from_ids(ids: Vec<i64>) -> Self {
        Self { ids, crops: Vec::new(), pictures: Vec::new() }
    }

    /// The same pictures among other ids, which must have a pad for each image row.
    pub fn with_ids(&self, ids: Vec<i64>, model: &Model) -> Result<Self> {
        let (pads, mut crops, mut used) = (model.image_rows(&ids), Vec::new(), 0);
        for (vision, (picture, (_, layout))) in model.vision.iter().cycle().zip(self.pictures.iter().enumerate()) {
            let slices = layout.slicing.map_or(Size::square(1), |slicing| slicing.grid);
            for (cell, size) in layout.crops() {
                let patches = size.map(|edge| edge / vision.tower.packing.patch());
                let outputs = size.map(|edge| edge / vision.processor.unit());
                let start = pads.get(used).map_or(0, |&row| row as usize);
                crops.push(Crop { picture, cell, slices, patches, outputs, start });
                used += outputs.area() as usize;
            }
        }
        ensure!(used == pads.len(), "the prompt has {} image tokens, but its pictures make {used} rows", pads.len());
        Ok(Self { ids, crops, pictures: self.pictures.clone() })
    }

    pub fn grids(&self) -> Vec<Size> {
        self.crops.iter().map(|crop| crop.patches).collect()
    }

    /// The `pixels` tap, if there is a picture.
    pub fn pixels(&self, model: &Model, faults: &Faults) -> Option<Tensor> {
        let vision = model.vision.as_ref().filter(|_| !self.pictures.is_empty())?;
        let crops: Vec<_> =
            self.pictures.iter().flat_map(|(picture, layout)| vision.pixels.crops(picture, layout)).collect();
        let packing = vision.tower.packing;
        Some(faults.pixels(packing.pack(&crops).contiguous(), packing, &self.grids()).to_device(model.device))
    }

    /// Of the prompt and of `steps` decode steps.
    pub fn positions(&self, model: &Model, steps: usize) -> Vec<Position> {
        let scheme = model.vision.as_ref().map_or(&PositionScheme::Count, |vision| &vision.positions);
        let mut positions = scheme.positions(&self.ids, &self.crops);
        continue_positions(&mut positions, steps);
        positions
    }
}

/// Replaces each picture's one pad with its markers and rows. A raw prompt gets the pads that it lacks in front.
fn expand_pictures(vision: &Vision, mut text: String, pictures: &[(Picture, Layout)], raw: bool) -> Result<String> {
    let (processor, pad) = (&vision.processor, vision.processor.pad());
    if raw {
        text.insert_str(0, &processor.placeholder().repeat(pictures.len().saturating_sub(text.matches(pad).count())));
    }
    let (pads, count) = (text.matches(pad).count(), pictures.len());
    ensure!(pads == count, "the prompt holds {pad} {pads} times for {count} pictures; that token stands for a picture");
    let expansions = pictures.iter().enumerate().map(|(index, (_, layout))| processor.expand(index, layout));
    Ok(text
        .split(pad)
        .zip(expansions.chain([String::new()]))
        .map(|(text, picture)| text.to_owned() + &picture)
        .collect())
}
