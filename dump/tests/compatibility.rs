//! `version-1/` is a dump that release 0.1.0 wrote. Every later release must read it whole, so it is never remade.

use std::fs;
use std::path::{Path, PathBuf};

use layerbisect_dump::{Dump, Floor, Precision, Site, TOP_K, Tap};
use serde_json::Value;

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/version-1")
}

#[test]
fn every_file_is_read_with_its_shape_and_values() {
    let dump = Dump::open(folder()).unwrap();
    assert_eq!((dump.ignored(), dump.notices()), (vec![], &[][..]));
    let shapes = dump.manifest().unwrap().shapes.iter().filter(|(name, _)| !name.contains("topk"));
    assert_eq!((shapes.clone().count(), dump.taps().count()), (21, 21));
    for (name, shape) in shapes {
        let tensor = dump.tensor(name.parse::<Tap>().unwrap()).unwrap();
        assert_eq!(tensor.shape(), Some(&shape[..]), "{name}");
        assert_eq!(
            tensor.bytes(0..tensor.len()),
            fs::read(folder().join(format!("{name}.{}", tensor.dtype()))).unwrap()
        );
    }
    assert_eq!(dump.positions(false).unwrap().unwrap().column(7).to_vec(), [1, 2, 3]);
    for (decode, rows) in [(false, 20), (true, 2)] {
        let top = dump.top_k(decode).unwrap();
        assert_eq!(top.logits.dim(), (rows, TOP_K));
        assert_eq!(Some(top.ids.column(0).to_vec()), dump.ids(Site::Argmax.tap(decode)));
    }
    assert!(fs::read(&dump.pictures()[0]).unwrap().starts_with(b"\x89PNG"));
}

#[test]
fn every_key_of_the_manifest_is_understood() {
    let dump = Dump::open(folder()).unwrap();
    let manifest = dump.manifest().unwrap();
    let stored: Value = serde_json::from_slice(&fs::read(folder().join("manifest.json")).unwrap()).unwrap();
    let read = serde_json::to_value(manifest).unwrap();
    for (key, value) in stored.as_object().unwrap().iter().filter(|(key, _)| !["format", "version"].contains(&&key[..]))
    {
        assert_eq!(&read[key], value, "{key}");
    }
    assert!(matches!(manifest.floor(Precision::Q4, Site::FinalNorm.into()), Some(Floor::Rows(_))));
    assert!(matches!(manifest.floor(Precision::Bf16, Site::Argmax.into()), Some(Floor::Argmax(_))));
}
