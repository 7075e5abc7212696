//! The last of transformers' `hidden_states` is taken after the final norm. That is a convention, not a mistake.

use layerbisect_dump::{Dump, Site, Tap, Tensor};

use super::storage::error;
use crate::pair::Aligned;

/// A tensor this near to the reference's `final_norm` is no layer's output.
const NEAR: f64 = 0.5;

/// The reference's last one is the model's last, unless the port has a deeper layer.
pub(crate) fn rename_last_of_reference(reference: &mut Dump, ours: &Dump) {
    if let Some((last, _)) = last_hidden_state(reference).filter(|&(last, _)| Some(last) >= last_layer(ours)) {
        reference.rename(last, Site::FinalNorm.into());
    }
}

/// A port may have kept only its first layers, so here the values decide.
pub(crate) fn rename_last_of_port(ours: &mut Dump, reference: &Aligned) {
    let Some((last, tensor)) = last_hidden_state(ours) else { return };
    let final_norm = Site::FinalNorm.into();
    let is_normed = error(final_norm, tensor, reference).is_some_and(|normed| match error(last, tensor, reference) {
        Some(plain) => normed < plain,
        None => normed < NEAR || reference.dump.tensor(final_norm).is_some_and(is_hidden_state),
    });
    if is_normed {
        ours.rename(last, final_norm);
    }
}

fn last_hidden_state(dump: &Dump) -> Option<(Tap, &Tensor)> {
    let last = last_layer(dump)?;
    Some((last, dump.tensor(last).filter(|tensor| is_hidden_state(tensor))?))
}

fn last_layer(dump: &Dump) -> Option<Tap> {
    dump.taps().filter(|tap| !tap.decode && tap.site.layer().is_some()).last()
}

fn is_hidden_state(tensor: &Tensor) -> bool {
    tensor.origin().rsplit('/').next().is_some_and(|name| name.to_lowercase().contains("hidden_states"))
}
