//! The sink of a run: writes each tap to the dump as it is made, and keeps only the model's choices.

use std::collections::BTreeSet;

use anyhow::Result;
use indicatif::ProgressBar;
use layerbisect_dump::{DumpWriter, Part, Site, TOP_K, TapSet};
use tch::Tensor;

use super::Fingerprints;
use crate::inputs::Position;
use crate::layers::Taps;
use crate::tensors::to_host;

pub struct Recorder<'a> {
    writer: Option<&'a mut DumpWriter>,
    taps: &'a TapSet,
    pub progress: ProgressBar,
    /// Whether the rows that arrive go into the dump. Of several requests, only one's do.
    pub is_dumped: bool,
    /// Whether the rows that arrive are decode steps.
    pub decoding: bool,
    /// The best token of every row that got logits.
    pub choices: Vec<i64>,
    /// The ids whose text a reader of the dump may want.
    pub mentioned: BTreeSet<i64>,
    /// The number of values in `pooled`, if a run got that far.
    pub row_values: usize,
    /// Taken only if requests are to be compared.
    pub fingerprints: Option<Fingerprints>,
}

impl<'a> Recorder<'a> {
    pub fn new(writer: Option<&'a mut DumpWriter>, taps: &'a TapSet) -> Self {
        Self {
            writer,
            taps,
            progress: ProgressBar::hidden(),
            is_dumped: true,
            decoding: false,
            choices: Vec::new(),
            mentioned: BTreeSet::new(),
            row_values: 0,
            fingerprints: None,
        }
    }

    pub fn start_request(&mut self, is_dumped: bool, is_compared: bool) {
        (self.is_dumped, self.decoding, self.fingerprints) =
            (is_dumped, false, is_compared.then(Fingerprints::default));
        self.choices.clear();
    }

    pub fn wants(&self, site: Site) -> bool {
        self.writer.is_some() && self.taps.contains(site.tap(self.decoding))
    }

    fn writer_for(&mut self, site: Site) -> Option<&mut DumpWriter> {
        let wanted = self.is_dumped && self.wants(site);
        self.writer.as_deref_mut().filter(|_| wanted)
    }

    pub fn ids(&mut self, site: Site, ids: &[i64]) -> Result<()> {
        self.mentioned.extend(ids);
        let (tap, narrow) = (site.tap(self.decoding), ids.iter().map(|&id| id as i32).collect::<Vec<_>>());
        Ok(self.writer_for(site).map_or(Ok(()), |writer| writer.append_ids(tap, &narrow))?)
    }

    pub fn positions(&mut self, positions: &[Position]) -> Result<()> {
        let planes: Vec<i32> = (0..3).flat_map(|plane| positions.iter().map(move |row| row[plane] as i32)).collect();
        let tap = Site::Positions.tap(self.decoding);
        Ok(self.writer_for(Site::Positions).map_or(Ok(()), |writer| writer.write_positions(tap, &planes))?)
    }

    pub fn pixels(&mut self, pixels: &Tensor) -> Result<()> {
        self.fingerprints.iter_mut().for_each(|taken| taken.add(Site::Pixels.into(), pixels));
        let shape: Vec<usize> = pixels.size().into_iter().map(|size| size as usize).collect();
        Ok(self
            .writer_for(Site::Pixels)
            .map_or(Ok(()), |writer| writer.write_tensor(Site::Pixels, &to_host(pixels), &shape))?)
    }

    fn choose(&mut self, logits: &Tensor) -> Result<()> {
        let choices = to_host(&logits.argmax(1, false));
        self.ids(Site::Argmax, &choices)?;
        self.choices.extend(choices);
        let decoding = self.decoding;
        if let Some(writer) = self.writer_for(Site::Argmax).filter(|_| logits.size()[1] >= TOP_K as i64) {
            let (best, ids) = logits.topk(TOP_K as i64, 1, true, true);
            writer.append_top_k(decoding, &to_host(&ids), &to_host(&best))?;
            self.mentioned.extend(to_host::<i64>(&ids.narrow(1, 0, 2)));
        }
        Ok(())
    }
}

impl Taps for Recorder<'_> {
    fn tap(&mut self, site: Site, rows: Tensor) -> Result<Tensor> {
        let tap = site.tap(self.decoding);
        self.fingerprints.iter_mut().for_each(|taken| taken.add(tap, &rows));
        if let Some(writer) = self.writer_for(site) {
            writer.append_rows(tap, &to_host(&rows), rows.size()[1] as usize)?;
        }
        match site {
            Site::Logits => self.choose(&rows)?,
            Site::Pooled => self.row_values = rows.numel(),
            Site::VisionLayer(_) => self.progress.inc(1),
            Site::Layer(_, Part::Out) => self.progress.inc(rows.size()[0] as u64),
            _ => {}
        }
        Ok(rows)
    }
}
