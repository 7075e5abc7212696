//! Tells the worker about the two dumps.

use std::collections::BTreeMap;

use layerbisect_compare::Side;
use layerbisect_dump::{Precision, Site, Tap};
use layerbisect_explain::Port;

use super::protocol::{Loading, Opening, VERSION};
use crate::run::read_positions;

pub fn opening<'a>(port: &'a Port, loading: &'a Loading, is_wanted: &dyn Fn(Tap) -> bool) -> Opening<'a> {
    let (pair, reference) = (port.pair, port.pair.dump(Side::Reference));
    let manifest = reference.manifest();
    let has_positions = if port.has_own_positions { Side::Ours } else { Side::Reference };
    let tokens = |tap| Some((tap, Vec::from_iter(port.tokens(tap)?.outer_iter().map(|row| row.to_vec()))));
    let expected = |decode| {
        let ids = pair.ids(Side::Reference, Site::Argmax.tap(decode)).filter(|ids| ids.present.start == 0)?;
        Some((Site::Argmax.tap(decode), ids.values))
    };
    Opening {
        protocol: VERSION,
        loading,
        request: manifest.map(|manifest| manifest.request.clone()).unwrap_or_default(),
        pictures: reference.pictures(),
        reference_is_f32: manifest
            .and_then(|manifest| manifest.precision)
            .is_none_or(|stated| stated == Precision::F32),
        reference_ids: &port.reference_ids,
        reference_decode_ids: pair.ids(Side::Reference, Site::Ids.tap(true)).map(|ids| ids.values).unwrap_or_default(),
        ids: &port.ids,
        decode_ids: &port.decode_ids,
        positions: read_positions(pair.dump(has_positions), port.ids.len(), port.decode_ids.len()).ok().flatten(),
        has_own_positions: port.has_own_positions,
        ends: port.step_ends().filter(|&tap| is_wanted(tap)).collect(),
        ours: sizes(port, Side::Ours),
        reference: sizes(port, Side::Reference),
        tokens: port.step_ends().filter_map(tokens).collect(),
        expected: [false, true].into_iter().filter_map(expected).collect(),
    }
}

fn sizes(port: &Port, side: Side) -> BTreeMap<Tap, usize> {
    let size = |tap: Tap| {
        let (rows, width) = port.pair.shape(side, tap).filter(|(rows, _)| rows.start == 0 && !tap.site.is_integer())?;
        Some((tap, rows.len() * width))
    };
    port.pair.taps(side).into_iter().filter_map(size).collect()
}
