use super::activation_named;
use crate::faults::{Edit, Fault, Scale, Setting, Values, needs};
use crate::layers::{KeyCode, Resample, Segments};
use crate::models::Tower;
use tch::Kind;

pub const FAULTS: &[Fault] = &[
    Fault {
        id: "tower-activation",
        wrong: "uses another activation in the tower",
        fix: "Use the vision config's `hidden_act`; the tanh GELU, the exact one and quick GELU all differ.",
        needs: needs::TOWER,
        values: Values::Names(&["quick_gelu", "relu", "silu", "gelu", "gelu_tanh"]),
        forms: &[],
        edit: Edit::TowerBlock(|block, setting| block.mlp.activation = activation_named(setting.name)),
    },
    Fault {
        id: "tower-slices-unmasked",
        wrong: "lets slices attend to each other, or to padding",
        fix: "Run the tower's attention on each crop alone, or mask it to blocks on the diagonal; mask padding whenever the crops differ in size.",
        needs: needs::TOWER,
        values: Values::None,
        forms: &["each-other", "padding"],
        edit: Edit::TowerBlock(|block, setting| {
            block.attention.mask_hook = Some(match setting.form {
                "padding" => |crops| Segments { visible: None, ..crops },
                _ => |crops| Segments { lengths: vec![crops.lengths.iter().sum()], ..crops },
            })
        }),
    },
    Fault {
        id: "pos-table-resample",
        wrong: "resamples the tower's learned position table another way",
        fix: "Fit the table to each crop's grid as the model does: by buckets for SigLIP, bilinear with aligned corners for Qwen.",
        needs: needs::TOWER,
        values: Values::None,
        forms: &["unaligned", "first-rows", "corner", "aligned", "buckets"],
        edit: Edit::TowerInput(|tower, setting| {
            tower.position_table.resample = match setting.form {
                "first-rows" => Resample::FirstRows,
                "corner" => Resample::Corner,
                "buckets" => Resample::Buckets { by_steps: false },
                form => Resample::Bilinear { align_corners: form == "aligned" },
            }
        }),
    },
    Fault {
        id: "image-rows-scaled",
        wrong: "multiplies the image rows by a constant",
        fix: "Put the projector's rows in as they are; an embedding scale is for token rows only.",
        needs: needs::TOWER,
        values: Values::Scale(Scale {
            meaning: "the factor",
            healthy: |_| Some(1.0),
            usual: &[2.0, 0.5],
            range: [0.01, 100.0],
        }),
        forms: &["in-projector", "after-tap"],
        edit: Edit::ImageRows(scale_output, |rows, setting| match setting.form {
            "after-tap" => rows * setting.number,
            _ => rows,
        }),
    },
    Fault {
        id: "projector-transposed",
        wrong: "loads a square projector matrix transposed",
        fix: "A linear layer's weight is stored as outputs x inputs; no shape check catches a square one.",
        needs: needs::SQUARE_PROJECTOR,
        values: Values::None,
        forms: &[],
        edit: Edit::Projector(|tower, _| {
            if let Some(linear) = tower.projections().find(|linear| linear.is_square()) {
                linear.weight = linear.weight.derive(|weight| weight.tr());
            }
        }),
    },
    Fault {
        id: "deepstack-skipped",
        wrong: "never adds the deepstack rows",
        fix: "Add deepstack set K to the image rows after text layer K.",
        needs: needs::DEEPSTACK,
        values: Values::None,
        forms: &[],
        edit: Edit::Deepstack(|added, _| added.zeros_like()),
    },
    Fault {
        id: "resampler-pos-missing",
        wrong: "leaves the 2-D table out of the resampler's keys",
        fix: "Add the sinusoidal code of each patch's column and row to the keys; it is not in the checkpoint.",
        needs: needs::RESAMPLER,
        values: Values::None,
        forms: &[],
        edit: Edit::Projector(|tower, _| drop_key_code(tower, KeyCode::Place)),
    },
    Fault {
        id: "resampler-temporal-missing",
        wrong: "leaves the temporal table out of the resampler's keys",
        fix: "Add the sinusoidal code of each frame's time, in tenths of a second, to that frame's keys.",
        needs: needs::TEMPORAL_RESAMPLER,
        values: Values::None,
        forms: &[],
        edit: Edit::Projector(|tower, _| drop_key_code(tower, KeyCode::Time)),
    },
];

fn drop_key_code(tower: &mut Tower, dropped: KeyCode) {
    tower.resampler.iter_mut().for_each(|resampler| resampler.codes.retain(|&code| code != dropped));
}

fn scale_output(tower: &mut Tower, setting: Setting) {
    if let Some(last) = tower.projections().last().filter(|_| setting.form == "in-projector") {
        *last = last.derive(move |weight| weight.to_kind(Kind::Float) * setting.number);
    }
}
