//! The last of transformers' `hidden_states` is taken after the final norm. That is a convention, not a mistake.

use layerbisect_dump::{Dump, Site, Tap};

use super::storage::error;
use crate::align::Aligned;

/// A tensor this near to the reference's `final_norm` is no layer's output.
const NEAR: f64 = 0.5;

/// The reference's last one is the model's last, unless the port has a deeper layer.
pub(crate) fn rename_last_of_reference(reference: &mut Dump, ours: &Dump) {
    if let Some(last) = last_hidden_state(reference).filter(|&last| Some(last) >= last_layer(ours)) {
        rename_as_final_norm(reference, last);
    }
}

/// A port may have kept only its first layers, so here the values decide.
pub(crate) fn rename_last_of_port(ours: &mut Dump, reference: &Aligned) {
    let Some(last) = last_hidden_state(ours) else { return };
    let (final_norm, from) = (Site::FinalNorm.into(), |tap| error(tap, ours.tensor(last)?, reference));
    let is_normed = from(final_norm).is_some_and(|normed| match from(last) {
        Some(plain) => normed < plain,
        None => normed < NEAR || reference.dump.is_hidden_state(final_norm),
    });
    if is_normed {
        rename_as_final_norm(ours, last);
    }
}

/// Decode steps are saved as the prompt is.
fn rename_as_final_norm(dump: &mut Dump, last: Tap) {
    for decode in [false, true] {
        if dump.is_hidden_state(last.site.tap(decode)) {
            dump.rename(last.site.tap(decode), Site::FinalNorm.tap(decode));
        }
    }
}

fn last_hidden_state(dump: &Dump) -> Option<Tap> {
    last_layer(dump).filter(|&last| dump.is_hidden_state(last))
}

fn last_layer(dump: &Dump) -> Option<Tap> {
    dump.taps().filter(|tap| !tap.decode && tap.site.layer().is_some()).last()
}
