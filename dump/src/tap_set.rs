//! The value of `--taps`.

use std::str::FromStr;

use glob::Pattern;

use crate::table::TABLE;
use crate::{Site, Tap};

/// Globs are tried against layers up to this one, to catch those that can match nothing.
const DEEPEST_LAYER: usize = 999;

/// Which taps to dump: `inputs`, `layers`, `all` and globs, separated by commas.
///
/// Whatever selects a prompt tap also selects its decode tap.
#[derive(Debug, Clone, PartialEq)]
pub struct TapSet(Vec<Selector>);

#[derive(Debug, Clone, PartialEq)]
enum Selector {
    Inputs,
    Layers,
    All,
    Glob(Pattern),
}

impl TapSet {
    pub fn contains(&self, tap: impl Into<Tap>) -> bool {
        let tap = tap.into();
        self.0.iter().any(|selector| selector.selects(tap))
    }
}

impl Default for TapSet {
    fn default() -> Self {
        Self(vec![Selector::Layers])
    }
}

impl FromStr for TapSet {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        list.split(',').map(|word| Selector::parse(word.trim())).collect::<Result<_, _>>().map(Self)
    }
}

impl Selector {
    fn parse(word: &str) -> Result<Self, String> {
        match word {
            "inputs" => Ok(Self::Inputs),
            "layers" => Ok(Self::Layers),
            "all" => Ok(Self::All),
            _ => Pattern::new(word).ok().map(Self::Glob).filter(Self::can_select).ok_or_else(|| {
                format!("`{word}` matches no tap; --taps wants inputs, layers, all or globs such as ids,layer.*.out")
            }),
        }
    }

    fn can_select(&self) -> bool {
        (0..=DEEPEST_LAYER).flat_map(Site::all_at).any(|site| self.selects(site.tap(site.is_per_token())))
    }

    fn selects(&self, tap: Tap) -> bool {
        match self {
            Self::Inputs => TABLE.is_in_set(tap.site, "inputs"),
            Self::Layers => TABLE.is_in_set(tap.site, "layers"),
            Self::All => true,
            Self::Glob(glob) => glob.matches(&tap.site.to_string()) || glob.matches(&tap.to_string()),
        }
    }
}
