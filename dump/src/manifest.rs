//! `manifest.json`: what a dump says about itself. Every key but `version` is optional.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Precision, Tap};

pub(crate) const MANIFEST_FILE: &str = "manifest.json";
const FORMAT: &str = "layerbisect-dump";
const VERSION: u64 = 1;
/// Far above a real one: the texts of a whole 250,000-token vocabulary take 6 MB.
const MAX_BYTES: usize = 16 << 20;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    pub program: Option<String>,
    pub versions: BTreeMap<String, String>,
    pub commit: Option<String>,
    /// A hub id, an absolute folder or `built-in`.
    pub model: Option<String>,
    /// The `model_type` of the model's `config.json`.
    pub architecture: Option<String>,
    pub request: Request,
    pub chunk: Option<usize>,
    pub precision: Option<Precision>,
    pub device: Option<String>,
    pub weights: Option<String>,
    /// By tap or side file. [`DumpWriter::finish`](crate::DumpWriter::finish) fills it in.
    pub shapes: BTreeMap<String, Vec<usize>>,
    /// The text of the token ids in the dump.
    pub tokens: BTreeMap<i64, String>,
    pub image_spans: Vec<ImageSpan>,
    /// By precision, then by tap.
    pub floors: BTreeMap<String, BTreeMap<String, Floor>>,
}

/// The key `rank`, in each part of a dump that several processes wrote.
#[derive(Debug, Deserialize)]
pub(crate) struct Rank {
    pub index: usize,
    pub count: usize,
    /// By tap, its rows in each call.
    #[serde(default)]
    pub calls: BTreeMap<String, Vec<usize>>,
}

impl Rank {
    /// A key of another form is someone else's, and is ignored like any unknown one.
    pub fn parse(manifest: &[u8]) -> Option<Self> {
        Self::deserialize(&parse_json(manifest).ok()?["rank"]).ok()
    }
}

/// What the model was asked.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub prompt: Option<String>,
    pub raw: bool,
    pub no_slices: bool,
    /// File names inside the dump.
    pub pictures: Vec<String>,
    pub downsample: Option<String>,
    pub inputs_from: Option<String>,
    /// Keys that this crate gives no meaning to.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

/// The prompt rows of one crop of a picture.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ImageSpan {
    pub picture: usize,
    /// The first prompt row.
    pub start: usize,
    pub rows: usize,
    pub columns: usize,
    /// The part of the upright picture that the crop shows: left, top, right and bottom, from 0 to 1.
    #[serde(default)]
    pub region: Option<[f64; 4]>,
}

/// How far one tap moves when the reference runs at a lower precision.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Floor {
    Rows(RowFloor),
    Argmax(ArgmaxFloor),
}

/// A summary of the relative errors of some rows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    pub median: f64,
    pub p90: f64,
    pub max: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct RowFloor {
    #[serde(flatten)]
    pub all: Spread,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<Spread>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<Spread>,
}

/// A row's regret is the reference's logit that the other run's choice gives up.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ArgmaxFloor {
    pub agreement: f64,
    pub max_regret: f64,
    pub mean_regret: f64,
}

impl ImageSpan {
    pub fn prompt_rows(&self) -> std::ops::Range<usize> {
        self.start..self.start.saturating_add(self.rows.saturating_mul(self.columns))
    }
}

impl Manifest {
    /// The floor that was measured for `tap` at `precision`.
    pub fn floor(&self, precision: Precision, tap: Tap) -> Option<Floor> {
        self.floors.get(precision.name())?.get(&tap.to_string()).copied()
    }

    /// The hub's commit of the model, which is kept in `versions`.
    pub fn revision(&self) -> Option<&str> {
        self.versions.get("model").map(String::as_str)
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, String> {
        match version_of(&parse_json(bytes)?) {
            Some(VERSION) => {}
            Some(newer) if newer > VERSION => {
                return Err(format!("has format version {newer}, and this build reads {VERSION}; update layerbisect"));
            }
            _ => return Err(format!("is not a dump's manifest: that has \"version\": {VERSION}")),
        }
        // From the text again, so that an error gives its line.
        let manifest: Self = serde_json::from_str(&crate::text::decode(bytes))
            .map_err(|error| format!("is not a valid manifest: {error}"))?;
        manifest.check_names()?;
        Ok(manifest)
    }

    /// Whether `bytes` are a dump's manifest of any version, which a writer may replace. A version alone says too little.
    pub(crate) fn recognises(bytes: &[u8], is_beside_taps: bool) -> bool {
        parse_json(bytes)
            .is_ok_and(|json| json["format"] == FORMAT || is_beside_taps && version_of(&json) == Some(VERSION))
    }

    pub(crate) fn to_json(&self) -> serde_json::Result<Vec<u8>> {
        #[derive(Serialize)]
        struct Versioned<'a> {
            format: &'a str,
            version: u64,
            #[serde(flatten)]
            manifest: &'a Manifest,
        }
        let mut json = serde_json::to_vec_pretty(&Versioned { format: FORMAT, version: VERSION, manifest: self })?;
        json.push(b'\n');
        Ok(json)
    }

    fn check_names(&self) -> Result<(), String> {
        let leaves_folder = |name: &&String| name.contains(['/', '\\']) || matches!(name.as_str(), "" | "." | "..");
        match self.shapes.keys().chain(&self.request.pictures).find(leaves_folder) {
            Some(name) => Err(format!("names {name:?}, which is not a file in the dump's own folder")),
            None => Ok(()),
        }
    }
}

fn parse_json(bytes: &[u8]) -> Result<Value, String> {
    if bytes.len() > MAX_BYTES {
        return Err(format!("is larger than the {} MB that a manifest may take", MAX_BYTES >> 20));
    }
    serde_json::from_str(&crate::text::decode(bytes))
        .map_err(|error| format!("is not valid JSON ({error}); dump again, or delete it to read the taps without it"))
}

fn version_of(json: &Value) -> Option<u64> {
    json["version"].as_u64().filter(|_| json["format"].is_null() || json["format"] == FORMAT)
}
