use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use layerbisect_dump::{Dump, DumpWriter, Manifest, Part, Precision, Site, TOP_K};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::tempdir;

fn write_ids(dir: &Path, ids: &[i32]) {
    let mut writer = DumpWriter::create(dir).unwrap();
    writer.append_ids(Site::Ids, ids).unwrap();
    writer.finish(Manifest::default()).unwrap();
}

fn listing(dir: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        dir.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o777
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn rows_appended_in_any_chunks_read_back(rows in 1usize..40, width in 1usize..9, chunk in 1usize..12) {
        let (dir, tap) = (tempdir().unwrap(), Site::Layer(3, Part::Out));
        let values: Vec<f32> = (0..rows * width).map(|at| at as f32 / 7.0).collect();
        let mut writer = DumpWriter::create(&dir).unwrap();
        values.chunks(chunk * width).try_for_each(|rows| writer.append_rows(tap, rows, width)).unwrap();
        writer.finish(Manifest::default()).unwrap();

        let dump = Dump::open(&dir).unwrap();
        prop_assert_eq!(dump.tensor(tap).unwrap().shape(), Some(&[rows, width][..]));
        prop_assert_eq!(dump.rows(tap, width).unwrap().unwrap().into_raw_vec_and_offset().0, values);
    }
}

#[test]
fn routes_and_their_margins_read_back_and_are_replaced() {
    let (dir, experts) = (tempdir().unwrap(), Site::Layer(3, Part::Experts).tap(true));
    let mut writer = DumpWriter::create(&dir).unwrap();
    writer.append_experts(experts, &[5, 1, 0, 7], 2).unwrap();
    writer.append_route_margins(3, true, &[0.5, 0.25]).unwrap();
    writer.finish(Manifest::default()).unwrap();
    assert_eq!(listing(dir.path()), ["decode.layer.3.experts.i32", "decode.layer.3.margin.f32", "manifest.json"]);

    let dump = Dump::open(&dir).unwrap();
    assert_eq!((dump.taps().collect::<Vec<_>>(), dump.ignored()), (vec![experts], vec![]));
    assert_eq!((dump.tensor(experts).unwrap().shape(), dump.ids(experts)), (Some(&[2, 2][..]), Some(vec![5, 1, 0, 7])));
    assert_eq!((dump.route_margins(3, true), dump.route_margins(3, false)), (Some(vec![0.5, 0.25]), None));

    write_ids(dir.path(), &[1]);
    assert_eq!(listing(dir.path()), ["ids.i32", "manifest.json"]);
}

#[test]
fn files_are_exactly_these_bytes_and_private() {
    let parent = tempdir().unwrap();
    let dir = parent.path().join("new/dump");
    let mut writer = DumpWriter::create(&dir).unwrap();
    writer.append_ids(Site::Ids, &[1, 258]).unwrap();
    writer.write_positions(Site::Positions, &[0, 1, 0, 2, 0, 3]).unwrap();
    writer.append_rows(Site::Pooled, &[], 4).unwrap();
    writer.write_tensor(Site::Pixels, &[1.0, -2.0], &[1, 2, 1]).unwrap();
    writer.append_top_k(false, &[7; 2 * TOP_K], &[0.5; 2 * TOP_K]).unwrap();
    writer.add_picture(b"picture", "jpg").unwrap();
    writer.finish(Manifest { precision: Some(Precision::Q8), ..Manifest::default() }).unwrap();

    assert_eq!(fs::read(dir.join("ids.i32")).unwrap(), [1, 0, 0, 0, 2, 1, 0, 0]);
    assert_eq!(fs::read(dir.join("pixels.f32")).unwrap(), [0, 0, 0x80, 0x3f, 0, 0, 0, 0xc0]);
    assert_eq!(mode(&dir), 0o700);
    assert!(listing(&dir).iter().all(|name| mode(&dir.join(name)) == 0o600));

    let dump = Dump::open(&dir).unwrap();
    let manifest = dump.manifest().unwrap();
    assert_eq!((manifest.precision, &manifest.shapes["pooled"]), (Some(Precision::Q8), &vec![0, 4]));
    assert_eq!(dump.positions(false).unwrap().unwrap(), ndarray::array![[0, 1], [0, 2], [0, 3]]);
    assert_eq!(dump.top_k(false).unwrap().logits.dim(), (2, TOP_K));
    assert_eq!(fs::read(&dump.pictures()[0]).unwrap(), b"picture");
    assert!(dump.ignored().is_empty());
}

#[test]
fn rows_of_another_width_are_refused() {
    let dir = tempdir().unwrap();
    let mut writer = DumpWriter::create(&dir).unwrap();
    writer.append_rows(Site::Embed, &[0.0; 4], 4).unwrap();
    assert!(writer.append_rows(Site::Embed, &[0.0; 4], 2).is_err());
    assert!(writer.append_rows(Site::Embed, &[0.0; 5], 4).is_err());
}

#[test]
fn a_dump_replaces_the_earlier_one_and_nothing_else() {
    let dir = tempdir().unwrap();
    write_ids(dir.path(), &[1]);
    for name in ["layer.9.out.bf16", "topk.ids.i32", "picture.0.png", "notes.f32", "photo.png"] {
        fs::write(dir.path().join(name), "old").unwrap();
    }
    write_ids(dir.path(), &[2, 3]);
    assert_eq!(listing(dir.path()), ["ids.i32", "manifest.json", "notes.f32", "photo.png"]);
}

#[test]
fn another_programs_files_are_left_alone() {
    let manifests = [r#"{"name": "an app", "version": "1.0"}"#, r#"{"name": "an app", "version": 1}"#];
    for (name, content) in manifests.map(|json| ("manifest.json", json)).into_iter().chain([("picture.1.jpg", "")]) {
        let dir = tempdir().unwrap();
        fs::write(dir.path().join(name), content).unwrap();
        assert!(DumpWriter::create(&dir).unwrap_err().to_string().contains(&format!("{name}: is not a dump's")));
        assert_eq!(listing(dir.path()), [name]);
    }
}

#[test]
fn nothing_is_written_through_a_symlink() {
    let (dir, elsewhere) = (tempdir().unwrap(), tempdir().unwrap());
    let victim = elsewhere.path().join("victim");
    fs::write(&victim, "kept").unwrap();
    for name in ["ids.i32", "manifest.json"] {
        symlink(&victim, dir.path().join(name)).unwrap();
    }
    write_ids(dir.path(), &[1]);

    let mut writer = DumpWriter::create(&dir).unwrap();
    symlink(&victim, dir.path().join("argmax.i32")).unwrap();
    assert!(writer.append_ids(Site::Argmax, &[1]).is_err());
    symlink(elsewhere.path(), dir.path().join("link")).unwrap();
    assert!(DumpWriter::create(dir.path().join("link/")).is_err());

    assert_eq!(fs::read_to_string(&victim).unwrap(), "kept");
    assert_eq!(listing(elsewhere.path()), ["victim"]);
}

#[test]
fn an_interrupted_dump_is_refused_until_it_is_written_again() {
    let dir = tempdir().unwrap();
    let mut writer = DumpWriter::create(&dir).unwrap();
    writer.append_ids(Site::Ids, &[1]).unwrap();
    assert!(DumpWriter::create(&dir).unwrap_err().to_string().contains("another program is writing"));
    assert!(dir.path().join("ids.i32").exists());

    drop(writer);
    fs::write(dir.path().join("manifest.json"), r#"{"form"#).unwrap();
    assert!(Dump::open(&dir).unwrap_err().to_string().contains("unfinished"));
    write_ids(dir.path(), &[5]);
    assert_eq!(Dump::open(&dir).unwrap().ids(Site::Ids), Some(vec![5]));
}
