use crate::faults::{Edit, Fault, Values, needs};

pub const FAULTS: &[Fault] = &[
    Fault {
        id: "head-tied",
        wrong: "uses the embedding table where the model has a head of its own",
        fix: "Load `lm_head.weight`; tie it only if the top-level `tie_word_embeddings` is true.",
        needs: needs::OWN_HEAD,
        values: Values::None,
        forms: &[],
        edit: Edit::Head(|model| model.head.linear.weight = model.embedding.clone()),
    },
    Fault {
        id: "final-norm-missing",
        wrong: "skips the last norm",
        fix: "Apply the text model's `norm` between the last layer and the head.",
        needs: needs::ANY,
        values: Values::None,
        forms: &[],
        edit: Edit::Head(|model| model.head.norm = None),
    },
];
