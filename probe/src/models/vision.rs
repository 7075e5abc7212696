//! Everything between a picture and the rows that the text model receives.

use std::rc::Rc;

use super::Tower;
use crate::inputs::{PixelSpec, PositionScheme, Processor, VideoProcessor};

#[derive(Clone)]
pub struct Vision {
    pub processor: Rc<dyn Processor>,
    pub pixels: PixelSpec,
    pub tower: Tower,
    /// The id of the token that each image row replaces.
    pub pad: i64,
    /// If there are any, only a run of pads that follows one of these is image rows.
    pub openers: Vec<i64>,
    pub positions: PositionScheme,
    pub video: Option<VideoInput>,
    pub turns: Turns,
}

/// What differs for a video's frames.
#[derive(Clone)]
pub struct VideoInput {
    pub processor: Rc<dyn VideoProcessor>,
    pub pixels: PixelSpec,
    pub pad: i64,
}

/// The form in which the chat template takes a message's content.
#[derive(Clone, Copy, PartialEq)]
pub enum Turns {
    Parts,
    /// With marks for the pictures. A model that can think is asked not to, as OpenBMB's own code does.
    Strings {
        can_think: bool,
    },
}

impl Vision {
    pub fn new(
        processor: Rc<dyn Processor>,
        pixels: PixelSpec,
        tower: Tower,
        pad: i64,
        positions: PositionScheme,
    ) -> Self {
        Self { processor, pixels, tower, pad, openers: Vec::new(), positions, video: None, turns: Turns::Parts }
    }

    pub(super) fn image_rows(&self, ids: &[i64]) -> Vec<i64> {
        let (mut rows, mut is_open) = (Vec::new(), false);
        for (row, id) in (0..).zip(ids) {
            let is_pad = *id == self.pad || self.video.as_ref().is_some_and(|video| video.pad == *id);
            if !is_pad {
                is_open = self.openers.contains(id);
            } else if is_open || self.openers.is_empty() {
                rows.push(row);
            }
        }
        rows
    }
}
