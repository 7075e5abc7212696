//! Recognises other spellings of tap names, and the aliases of `taps.json`.

use std::collections::HashMap;
use std::sync::LazyLock;

use crate::side::SideFile;
use crate::table::TABLE;
use crate::{Part, Site, Tap};

/// What a name stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Slot {
    Tap(Tap),
    /// A tap that is saved as one of transformers' `hidden_states`, whose last is taken after the final norm.
    HiddenState(Tap),
    Side(SideFile),
    /// Every deepstack set, one after another.
    Deepstack,
}

impl Slot {
    /// Whether it is an integer tap or a small side file, which are read into memory.
    pub fn is_copied(self) -> bool {
        matches!(self, Self::Side(file) if file.is_small()) || matches!(self, Self::Tap(tap) if tap.site.is_integer())
    }
}

/// Letter case, separators and leading zeros don't matter: `Layer_07` is `layer.7.out`.
pub(crate) fn recognise(name: &str) -> Option<Slot> {
    let lower = name.to_ascii_lowercase();
    if let Some(file) = SideFile::named(&lower) {
        return Some(Slot::Side(file));
    }
    let words = words(&lower);
    let (decode, words) = words.strip_prefix(&["decode"]).map_or((false, &words[..]), |rest| (true, rest));
    let is_wrapper = |word: &&&str| TABLE.wrappers.iter().any(|wrapper| wrapper == *word);
    let words = &words[words.iter().take_while(is_wrapper).count()..];
    let index = words.iter().find_map(|word| word.parse::<u16>().ok()).map_or(0, usize::from);
    match form(words).as_str() {
        "deepstack" if !decode => Some(Slot::Deepstack),
        "hidden states #" => {
            let site = index.checked_sub(1).map_or(Site::Embed, |layer| Site::Layer(layer, Part::Out));
            Some(Slot::HiddenState(site.tap(decode)))
        }
        form => {
            let site = Site::all_at(index)[*SITE_OF_FORM.get(form)?];
            (!decode || site.is_per_token()).then_some(Slot::Tap(site.tap(decode)))
        }
    }
}

/// The form of every name and alias, and the place of its site in [`Site::all_at`].
static SITE_OF_FORM: LazyLock<HashMap<String, usize>> = LazyLock::new(|| {
    let mut places = HashMap::new();
    for (place, (_, entry)) in TABLE.sites_at(0).enumerate() {
        for name in entry.aliases.iter().chain([&entry.name]) {
            places.insert(form(&words(&name.replace("{N}", "0"))), place);
        }
    }
    places
});

/// A name's words, with `#` for each number.
fn form(words: &[&str]) -> String {
    let words: Vec<&str> = words.iter().map(|&word| if word.parse::<u16>().is_ok() { "#" } else { word }).collect();
    words.join(" ")
}

/// The files of `llama-debug --save-logits`, which are named after the model.
pub(crate) fn saved_by_llama_debug(file_name: &str) -> Option<Site> {
    match file_name.strip_prefix("llamacpp-")?.strip_suffix(".bin")? {
        model if model.ends_with("-tokens") => Some(Site::Ids),
        model if model.ends_with("-embeddings") => None,
        _ => Some(Site::Logits),
    }
}

/// Splits at separators, and between letters and digits.
fn words(name: &str) -> Vec<&str> {
    let mut words = Vec::new();
    for mut rest in name.split(['.', '_', '-', '/']) {
        while let Some(first) = rest.chars().next() {
            let end = rest.find(|c: char| c.is_ascii_digit() != first.is_ascii_digit()).unwrap_or(rest.len());
            words.push(&rest[..end]);
            rest = &rest[end..];
        }
    }
    words
}
