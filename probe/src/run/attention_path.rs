//! Says which attention a run takes.

use std::fmt;

use super::Prompt;
use crate::layers::Mixer;
use crate::models::{Batch, Model};

/// The tower's, or without a picture the text model's.
pub enum AttentionPath {
    Tower { crops: usize, is_padded: bool, is_masked: bool, kernel: &'static str },
    Text { kernel: &'static str },
}

impl AttentionPath {
    /// `None` for a model with no softmax attention at all.
    pub fn of(model: &Model, prompt: &Prompt) -> Option<Self> {
        let grids = prompt.grids();
        if let Some((vision, first)) = model.vision.as_ref().zip(grids.first()) {
            let batch = Batch::new(&grids, vision.tower.padding);
            let kernel = vision.tower.blocks.first()?.attention.kernel(first.area(), batch.is_masked, model.device);
            return Some(Self::Tower {
                crops: grids.len(),
                is_padded: batch.is_padded(),
                is_masked: batch.is_masked,
                kernel,
            });
        }
        model.text.layers.iter().find_map(|layer| match &layer.mixer {
            Mixer::Attention(attention) => {
                Some(Self::Text { kernel: attention.kernel(prompt.ids.len() as i64, false, model.device) })
            }
            Mixer::Delta(_) => None,
        })
    }
}

impl fmt::Display for AttentionPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Tower { crops, is_padded, is_masked, kernel } => {
                let padding = if is_padded { "padded" } else { "none padded" };
                let mask = if is_masked { "mask built, masked" } else { "no mask, unmasked" };
                write!(f, "tower: {crops} crops, {padding}; {mask} attention ({kernel} kernel)")
            }
            Self::Text { kernel } => write!(f, "text: causal attention ({kernel} kernel)"),
        }
    }
}
