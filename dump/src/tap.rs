//! The taps of `taps.json` as types. Their derived order is the order in which data flows.

use std::fmt;
use std::str::FromStr;

use serde::{Serialize, Serializer};

/// The three parts of a forward pass that a verdict tells apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stage {
    Inputs,
    Positions,
    Layers,
}

/// Where in a text layer a tensor is taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Part {
    /// The attention block's output, before the residual add.
    Attn,
    /// In a mixture of experts, the router's logits: rows x experts.
    Router,
    /// In a mixture of experts, the ids of the chosen experts: rows x k, in any order within a row.
    Experts,
    /// The MLP's output, before the residual add.
    Mlp,
    /// The layer's output, before any deepstack add.
    Out,
}

/// A place in the model.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Site {
    Ids,
    Pixels,
    VisionEmbed,
    VisionLayer(usize),
    Pooled,
    Deepstack(usize),
    Embed,
    Positions,
    Layer(usize, Part),
    FinalNorm,
    Logits,
    Argmax,
}

/// A site, during the prompt or during the decode steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tap {
    pub decode: bool,
    pub site: Site,
}

impl Stage {
    pub const ALL: [Self; 3] = [Self::Inputs, Self::Positions, Self::Layers];
}

impl Site {
    /// This site's tap in the prompt or in the decode steps.
    pub const fn tap(self, decode: bool) -> Tap {
        Tap { decode, site: self }
    }

    pub fn stage(self) -> Stage {
        match self.cmp(&Site::Positions) {
            std::cmp::Ordering::Less => Stage::Inputs,
            std::cmp::Ordering::Equal => Stage::Positions,
            std::cmp::Ordering::Greater => Stage::Layers,
        }
    }

    /// The text layer that the site is in.
    pub fn layer(self) -> Option<usize> {
        match self {
            Site::Layer(layer, _) => Some(layer),
            _ => None,
        }
    }

    /// The number in the site's name: its text layer, tower layer or deepstack set.
    pub fn index(self) -> Option<usize> {
        match self {
            Site::VisionLayer(index) | Site::Deepstack(index) | Site::Layer(index, _) => Some(index),
            _ => None,
        }
    }

    /// Whether the site is a layer's `router` or `experts`, which lie beside the residual stream.
    pub fn is_route(self) -> bool {
        matches!(self, Site::Layer(_, Part::Router | Part::Experts))
    }

    /// Whether the site lies beside the main stream of rows, so that an error in that can pass it by.
    pub fn is_branch(self) -> bool {
        matches!(self, Site::Layer(_, Part::Attn | Part::Router | Part::Experts | Part::Mlp) | Site::Deepstack(_))
    }

    /// Whether the site holds positions, or ids of tokens or experts.
    pub fn is_integer(self) -> bool {
        matches!(self, Site::Ids | Site::Positions | Site::Layer(_, Part::Experts) | Site::Argmax)
    }

    /// Whether the site has one row for each token. The others belong to the pictures and have no decode tap.
    pub fn is_per_token(self) -> bool {
        self == Site::Ids || self >= Site::Embed
    }

    /// Every site, with `index` as the layer or set where there is one.
    pub(crate) fn all_at(index: usize) -> [Site; 16] {
        [
            Site::Ids,
            Site::Pixels,
            Site::VisionEmbed,
            Site::VisionLayer(index),
            Site::Pooled,
            Site::Deepstack(index),
            Site::Embed,
            Site::Positions,
            Site::Layer(index, Part::Attn),
            Site::Layer(index, Part::Router),
            Site::Layer(index, Part::Experts),
            Site::Layer(index, Part::Mlp),
            Site::Layer(index, Part::Out),
            Site::FinalNorm,
            Site::Logits,
            Site::Argmax,
        ]
    }
}

impl From<Site> for Tap {
    fn from(site: Site) -> Self {
        site.tap(false)
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Stage::Inputs => "inputs",
            Stage::Positions => "positions",
            Stage::Layers => "layers",
        })
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Part::Attn => "attn",
            Part::Router => "router",
            Part::Experts => "experts",
            Part::Mlp => "mlp",
            Part::Out => "out",
        })
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Site::Ids => f.write_str("ids"),
            Site::Pixels => f.write_str("pixels"),
            Site::VisionEmbed => f.write_str("vision.embed"),
            Site::VisionLayer(layer) => write!(f, "vision.layer.{layer}.out"),
            Site::Pooled => f.write_str("pooled"),
            Site::Deepstack(set) => write!(f, "deepstack.{set}"),
            Site::Embed => f.write_str("embed"),
            Site::Positions => f.write_str("positions"),
            Site::Layer(layer, part) => write!(f, "layer.{layer}.{part}"),
            Site::FinalNorm => f.write_str("final_norm"),
            Site::Logits => f.write_str("logits"),
            Site::Argmax => f.write_str("argmax"),
        }
    }
}

impl fmt::Display for Tap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.decode { "decode." } else { "" }, self.site)
    }
}

impl FromStr for Tap {
    type Err = String;

    /// Takes exactly the names that `Display` writes.
    fn from_str(name: &str) -> Result<Self, String> {
        let site_name = name.strip_prefix("decode.").unwrap_or(name);
        let decode = site_name.len() < name.len();
        let index = site_name.split('.').find_map(|word| word.parse::<u16>().ok()).unwrap_or(0);
        Site::all_at(index.into())
            .into_iter()
            .find(|site| site.to_string() == site_name && (!decode || site.is_per_token()))
            .map(|site| site.tap(decode))
            .ok_or_else(|| format!("`{name}` is not a tap; taps look like ids, pooled, positions or layer.3.out"))
    }
}

impl Serialize for Tap {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Serialize for Stage {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
