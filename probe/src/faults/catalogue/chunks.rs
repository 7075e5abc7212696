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
    Fault {
        id: "prefix-cache-state-missing",
        wrong: "restores keys and values from a cached prefix, but not the recurrent state",
        fix: "Save each linear layer's recurrent and convolution state with the prefix, and resume only where one was saved.",
        needs: needs::DELTA_NET,
        values: Values::Rows(64),
        forms: &[],
        edit: Edit::Restore(|cache| cache.delta = Default::default()),
    },
    Fault {
        id: "prefix-cache-ignores-image",
        wrong: "keys its cache on ids alone, so another picture hits it",
        fix: "Put a hash of each picture's content into the key; all pictures of one size have the same ids.",
        needs: needs::TOWER,
        values: Values::None,
        forms: &[],
        edit: Edit::CacheKey(|pictures| *pictures = 0),
    },
];

fn is_linear(mixer: &Mixer) -> bool {
    matches!(mixer, Mixer::Delta(_))
}
