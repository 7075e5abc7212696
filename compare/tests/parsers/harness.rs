//! Feeds bytes to one parser and compares whatever it reads. The seeded tests and the fuzzer share it.

use std::fs;
use std::io::{self, Cursor, Write};
use std::path::Path;

use clap::Parser;
use layerbisect_compare::{CiOptions, Options, Pair, compare, run};
use tempfile::TempDir;
use zip::write::{SimpleFileOptions, ZipWriter};

const ROWS: usize = 8;
const WIDTH: usize = 8;

/// A healthy bare dump of the shape that the seeds have, and a place for the other side.
pub struct Bench(TempDir);

impl Bench {
    pub fn new() -> Self {
        let bench = Self(TempDir::new().unwrap());
        bench.write_taps("healthy");
        bench
    }

    /// Whether the bytes gave a verdict, on either side. An error is fine too; a panic or a hang is not.
    pub fn feed(&self, parser: &str, bytes: &[u8]) -> bool {
        let (healthy, fed) = (self.0.path().join("healthy"), self.0.path().join(parser));
        let mut options = Options::default();
        fs::create_dir_all(&fed).unwrap();
        match parser {
            "npy" => fs::write(fed.join("layer.0.out.npy"), bytes),
            "npz" => fs::write(fed.join("all.npz"), bytes),
            "safetensors" => fs::write(fed.join("all.safetensors"), bytes),
            "pickle" => fs::write(fed.join("all.pt"), torch_archive(bytes)),
            "bare" => write_bare(&fed, bytes),
            "ranks" => write_ranks(&fed, bytes),
            "dumper" => write_dumper(&fed, bytes),
            "log" => fs::write(fed.join("run.log"), bytes),
            "table" => fs::write(fed.join("layer.0.out.csv"), bytes),
            "baseline" => {
                self.write_taps(parser);
                return gate(&healthy, &fed, bytes);
            }
            "manifest" | "map" => {
                self.write_taps(parser);
                let name = if parser == "map" { "names.map" } else { "manifest.json" };
                options.map.extend((parser == "map").then(|| fed.join(name).display().to_string()));
                fs::write(fed.join(name), bytes)
            }
            _ => panic!("no parser is called {parser}"),
        }
        .unwrap();
        let verdicts = [(&healthy, &fed), (&fed, &healthy), (&fed, &fed)].map(|(reference, ours)| {
            let report = Pair::open(reference, ours, &options).and_then(|pair| compare(&pair, &options));
            report.map(|report| serde_json::to_string(&report).unwrap()).is_ok()
        });
        verdicts.contains(&true)
    }

    /// The folder's name shifts the values a little, so that two folders differ and floors come into play.
    fn write_taps(&self, folder: &str) {
        let dir = self.0.path().join(folder);
        let ids: Vec<u8> = (0..ROWS as i32).flat_map(|id| (id % folder.len() as i32).to_le_bytes()).collect();
        let counting: Vec<u8> = (0..ROWS as i32).flat_map(i32::to_le_bytes).collect();
        let rows = floats(folder.len() as f32 / 100.0);
        fs::create_dir_all(&dir).unwrap();
        for name in ["pixels.f32", "vision.embed.f32", "embed.f32", "layer.0.out.f32", "layer.1.out.f32", "logits.f32"]
        {
            fs::write(dir.join(name), &rows).unwrap();
        }
        for (name, bytes) in [("ids.i32", &counting), ("positions.i32", &counting), ("argmax.i32", &ids)] {
            fs::write(dir.join(name), bytes).unwrap();
        }
    }
}

/// A baseline is read only by the whole command, which prints its report.
fn gate(reference: &Path, ours: &Path, baseline: &[u8]) -> bool {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        ci: CiOptions,
    }
    let file = ours.with_extension("json");
    fs::write(&file, baseline).unwrap();
    let flags = Flags::parse_from(["compare".as_ref(), "--baseline".as_ref(), file.as_os_str()]);
    run(reference, ours, &Options::default(), &flags.ci).is_ok()
}

fn floats(shift: f32) -> Vec<u8> {
    (0..ROWS * WIDTH).flat_map(|at| ((at as f32).sin() + shift).to_le_bytes()).collect()
}

/// Headerless files, whose sizes and layouts have to be worked out. Each line is a name, then a value for each byte.
fn write_bare(dir: &Path, bytes: &[u8]) -> io::Result<()> {
    fs::remove_dir_all(dir)?;
    fs::create_dir(dir)?;
    for line in bytes.split(|&byte| byte == b'\n') {
        let mut parts = line.splitn(2, |&byte| byte == b' ');
        let name = String::from_utf8_lossy(parts.next().unwrap_or_default()).replace(['/', '\0'], "");
        let values = parts.next().unwrap_or_default().iter().map(|&byte| i32::from(byte) - i32::from(b'0'));
        let stored = |value: i32| match value {
            _ if name.ends_with("i32") => value.to_le_bytes(),
            0x80.. => f32::NAN.to_le_bytes(),
            _ => (value as f32).to_le_bytes(),
        };
        if (3..100).contains(&name.len()) {
            fs::write(dir.join(&name), values.flat_map(stored).collect::<Vec<_>>())?;
        }
    }
    Ok(())
}

/// Each rank is its manifest on one line and then its bare files, and `|` parts the ranks.
fn write_ranks(dir: &Path, bytes: &[u8]) -> io::Result<()> {
    fs::remove_dir_all(dir)?;
    for (rank, part) in bytes.split(|&byte| byte == b'|').take(8).enumerate() {
        let (folder, mut lines) = (dir.join(format!("rank-{rank}")), part.splitn(2, |&byte| byte == b'\n'));
        let manifest = lines.next().unwrap_or_default();
        fs::create_dir_all(&folder)?;
        write_bare(&folder, lines.next().unwrap_or_default())?;
        fs::write(folder.join("manifest.json"), manifest)?;
    }
    Ok(())
}

/// The first line names files of SGLang's dumper or of msprobe, and the rest is the pickle that each of them holds.
fn write_dumper(dir: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut lines = bytes.splitn(2, |&byte| byte == b'\n');
    let names = String::from_utf8_lossy(lines.next().unwrap_or_default()).replace(['/', '\0'], "");
    let archive = torch_archive(lines.next().unwrap_or_default());
    fs::remove_dir_all(dir)?;
    fs::create_dir_all(dir.join("dump_tensor_data"))?;
    for name in names.split(' ').filter(|name| (20..200).contains(&name.len())).take(16) {
        fs::write(dir.join(if name.starts_with("Module") { "dump_tensor_data" } else { "" }).join(name), &archive)?;
    }
    Ok(())
}

/// Wrapping the pickle here keeps the fuzzer's effort off the zip format.
fn torch_archive(pickle: &[u8]) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in [("all/data.pkl", pickle), ("all/data/0", &floats(0.0))] {
        zip.start_file(name, SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored)).unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}
