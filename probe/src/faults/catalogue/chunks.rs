use crate::faults::{Edit, Fault, Values, needs};
use crate::layers::Mixer;

pub const FAULTS: &[Fault] = &[
    Fault {
        id: "chunk-kv-dropped",
        wrong: "doesn't attend to earlier chunks",
        fix: "Keep the keys and values between calls, and offset the causal mask by the rows already cached.",
        needs: needs::ANY,
        values: Values::Chunk,
        forms: &[],
        edit: Edit::Cache(|mixer| matches!(mixer, Mixer::Attention(_)), |cache| cache.kv = Default::default()),
    },
    Fault {
        id: "chunk-recurrent-state-dropped",
        wrong: "starts each chunk with an empty recurrent state",
        fix: "Pass each chunk's final state to the next as its initial state.",
        needs: needs::DELTA_NET,
        values: Values::Chunk,
        forms: &[],
        edit: Edit::Cache(is_linear, |cache| cache.delta.recurrent = None),
    },
    Fault {
        id: "chunk-conv-state-dropped",
        wrong: "starts each chunk with an empty convolution state",
        fix: "Keep the convolution's last inputs, and put them before the next chunk instead of zeros.",
        needs: needs::DELTA_NET,
        values: Values::Chunk,
        forms: &[],
        edit: Edit::Cache(is_linear, |cache| cache.delta.conv = None),
    },
    Fault {
        id: "chunk-deepstack-dropped",
        wrong: "adds the deepstack rows in the first chunk only",
        fix: "Slice the deepstack rows with the embeddings, and hand every chunk its share.",
        needs: needs::DEEPSTACK,
        values: Values::Chunk,
        forms: &[],
        edit: Edit::Deepstack(|added, setting| {
            let kept = added.copy();
            _ = kept.slice(0, setting.number as i64, None, 1).zero_();
            kept
        }),
    },
];

fn is_linear(mixer: &Mixer) -> bool {
    matches!(mixer, Mixer::Delta(_))
}
