//! `taps.json`, the one table of tap names and aliases. The Python package reads the same file.

use std::sync::LazyLock;

use serde::Deserialize;

use crate::Site;

pub(crate) static TABLE: LazyLock<Table> =
    LazyLock::new(|| serde_json::from_str(include_str!("../taps.json")).expect("taps.json is valid"));

#[derive(Debug, Deserialize)]
pub(crate) struct Table {
    /// Leading words of a module's path that say nothing about which tensor it is.
    pub wrappers: Vec<String>,
    /// One for each of [`Site::all_at`], in that order.
    taps: Vec<Entry>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Entry {
    pub name: String,
    /// The words of `--taps` that select it, besides `all`.
    pub sets: Vec<String>,
    pub aliases: Vec<String>,
}

impl Table {
    /// Every site and its entry, with `index` as the layer or set where there is one.
    pub fn sites_at(&self, index: usize) -> impl Iterator<Item = (Site, &Entry)> {
        Site::all_at(index).into_iter().zip(&self.taps)
    }

    pub fn is_in_set(&self, site: Site, set: &str) -> bool {
        let mut sites = self.sites_at(site.index().unwrap_or(0));
        sites.any(|(other, entry)| other == site && entry.sets.iter().any(|name| name == set))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::import::names::{Slot, recognise};

    fn entries(key: &str) -> Vec<Value> {
        serde_json::from_str::<Value>(include_str!("../taps.json")).unwrap()[key].as_array().unwrap().clone()
    }

    fn at_seven(name: &Value) -> String {
        name.as_str().unwrap().replace("{N}", "7")
    }

    #[test]
    fn the_sites_are_the_tables_taps_in_its_order() {
        let (sites, taps) = (Site::all_at(7), entries("taps"));
        assert!(sites.is_sorted());
        assert_eq!(sites.len(), taps.len());
        for (site, tap) in sites.into_iter().zip(taps) {
            assert_eq!(site.to_string(), at_seven(&tap["name"]));
            assert_eq!(site.is_per_token(), tap["rows"] == "token", "{site}");
            assert_eq!(site.is_integer(), tap["values"] != "floats", "{site}");
        }
    }

    #[test]
    fn no_alias_is_taken_by_another_tap() {
        for (site, entry) in TABLE.sites_at(7) {
            for alias in &entry.aliases {
                assert_eq!(recognise(&alias.replace("{N}", "7")), Some(Slot::Tap(site.into())), "{alias}");
            }
        }
    }

    #[test]
    fn the_tables_side_files_are_known_with_their_decode_twins() {
        for name in entries("side_files").iter().map(|file| at_seven(&file["name"])) {
            for name in [format!("decode.{name}"), name] {
                assert!(matches!(recognise(&name), Some(Slot::Side(file)) if file.to_string() == name), "{name}");
            }
        }
    }
}
