//! A request in the model's terms: ids, and each crop's size and rows. No pixel is resized until it is asked for.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Context, Result, ensure};
use tch::Tensor;

use super::{Hooks, prompt_text};
use crate::geometry::Size;
use crate::inputs::{Crop, Layout, Picture, Position, PositionScheme, Request, Video, continue_positions};
use crate::models::{Model, Vision};

#[derive(Clone)]
pub struct Prompt {
    pub ids: Vec<i64>,
    pub crops: Vec<Crop>,
    views: Vec<View>,
}

/// A picture, or frames of the video that share their image rows.
#[derive(Clone)]
pub(super) struct View {
    /// Counts the request's pictures and then its frames.
    number: usize,
    frames: Vec<Picture>,
    times: Vec<i64>,
    layout: Layout,
    pub is_video: bool,
    /// What stands for it in the prompt.
    pub text: String,
}

impl Prompt {
    pub fn prepare(model: &Model, request: &Request, hooks: &dyn Hooks) -> Result<Self> {
        let mut views = Vec::new();
        if request.all_pictures().next().is_some() {
            let refusal = || format!("this {} model reads only text; pass no picture or video", model.architecture);
            let vision = model.vision.as_ref().with_context(refusal)?;
            views = picture_views(vision, request, hooks)?;
            if let Some(video) = &request.video {
                views.extend(video_views(model, video, request, hooks)?);
            }
        }
        let ids = prompt_text::tokenise(model, request, &views)?;
        Self { ids: Vec::new(), crops: Vec::new(), views }.with_ids(hooks.ids(ids, model)?, model)
    }

    /// A prompt whose pictures are unknown.
    pub fn from_ids(ids: Vec<i64>) -> Self {
        Self { ids, crops: Vec::new(), views: Vec::new() }
    }

    /// The same pictures among other ids, which must have a pad for each image row.
    pub fn with_ids(&self, ids: Vec<i64>, model: &Model) -> Result<Self> {
        let (pads, mut crops, mut used) = (model.image_rows(&ids), Vec::new(), 0);
        for (vision, view) in model.vision.iter().cycle().zip(&self.views) {
            let slices = view.layout.slicing.map_or(Size::square(1), |slicing| slicing.grid);
            for (cell, size) in view.layout.crops() {
                let patches = size.map(|edge| edge / vision.tower.packing.patch());
                let (outputs, times) = (vision.processor.outputs(size), view.times.clone());
                let start = pads.get(used).map_or(0, |&row| row as usize);
                crops.push(Crop { picture: view.number, cell, slices, patches, times, outputs, start });
                used += outputs.area() as usize;
            }
        }
        ensure!(used == pads.len(), "the prompt has {} image tokens, but its pictures make {used} rows", pads.len());
        Ok(Self { ids, crops, views: self.views.clone() })
    }

    pub fn grids(&self) -> Vec<Size> {
        Crop::grids(&self.crops)
    }

    /// Differs for prompts whose ids are the same and whose pictures are not.
    pub fn digest_of_pictures(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.views.iter().for_each(|view| (&view.frames, &view.times).hash(&mut hasher));
        hasher.finish()
    }

    /// The `pixels` tap, if there is a picture.
    pub fn pixels(&self, model: &Model, hooks: &dyn Hooks) -> Option<Tensor> {
        let vision = model.vision.as_ref().filter(|_| !self.views.is_empty())?;
        let crops: Vec<_> = self.views.iter().flat_map(|view| view.crops(vision)).collect();
        let packing = vision.tower.packing;
        Some(hooks.pixels(packing.pack(&crops).contiguous(), packing, &self.grids()).to_device(model.device))
    }

    /// Of the prompt and of `steps` decode steps.
    pub fn positions(&self, model: &Model, steps: usize) -> Vec<Position> {
        let scheme = model.vision.as_ref().map_or(&PositionScheme::Count, |vision| &vision.positions);
        let mut positions = scheme.positions(&self.ids, &self.crops);
        continue_positions(&mut positions, steps);
        positions
    }
}

impl View {
    /// Each crop as frames x 3 x height x width.
    fn crops(&self, vision: &Vision) -> Vec<Tensor> {
        let spec = vision.video.as_ref().filter(|_| self.is_video).map_or(&vision.pixels, |video| &video.pixels);
        let by_frame: Vec<Vec<Tensor>> = self.frames.iter().map(|frame| spec.crops(frame, &self.layout)).collect();
        let stack = |crop: usize| Tensor::stack(&by_frame.iter().map(|crops| &crops[crop]).collect::<Vec<_>>(), 0);
        (0..by_frame[0].len()).map(stack).collect()
    }
}

fn picture_views(vision: &Vision, request: &Request, hooks: &dyn Hooks) -> Result<Vec<View>> {
    let view = |(number, picture): (usize, &Picture)| {
        let (processor, picture) = (&vision.processor, hooks.picture(picture.clone()));
        let layout =
            hooks.layout(processor.layout(picture.size(), request.slices)?, picture.size(), processor.as_ref());
        let text = processor.expand(number, &layout);
        Ok(View { number, frames: vec![picture], times: Vec::new(), layout, is_video: false, text })
    };
    request.pictures.iter().enumerate().map(view).collect()
}

fn video_views(model: &Model, video: &Video, request: &Request, hooks: &dyn Hooks) -> Result<Vec<View>> {
    let (vision, processor) = model.video_processor()?;
    let video =
        Video { frames: video.frames.iter().map(|frame| hooks.picture(frame.clone())).collect(), ..video.clone() };
    let layout =
        hooks.layout(processor.layout(&video, request.slices)?, video.frames[0].size(), vision.processor.as_ref());
    let views = processor.groups(&video, &layout).into_iter().map(|group| View {
        number: request.pictures.len() + group.frames[0],
        frames: group.frames.iter().map(|&frame| video.frames[frame].clone()).collect(),
        times: group.times,
        layout: layout.clone(),
        is_video: true,
        text: group.text,
    });
    Ok(views.collect())
}
