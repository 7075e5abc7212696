use layerbisect_dump::Precision::{Bf16, F32};
use tch::Tensor;

use crate::faults::{Edit, Fault, Scale, Setting, Values, needs};
use crate::layers::{DecoderLayer, Pairing, RopeScaling, RopeSpec};
use crate::models::Model;

pub const FAULTS: &[Fault] = &[
    Fault {
        id: "rope-pairs",
        wrong: "rotates neighbouring pairs of channels instead of halves",
        fix: "Pair channel i with i + d/2 (NeoX style), or permute the rows of the q and k weights to suit your rope.",
        needs: needs::ANY,
        values: Values::None,
        forms: &["in-the-rope", "in-the-matrices"],
        edit: Edit::Layer(pair_neighbours),
    },
    Fault {
        id: "rope-theta",
        wrong: "uses another rope base",
        fix: "Read `rope_theta` from the text config; newer checkpoints keep it in `rope_parameters`.",
        needs: needs::ANY,
        values: Values::Scale(Scale {
            meaning: "the base",
            healthy: |model| rope_of(model).map(|rope| rope.theta),
            usual: &[1e4, 1e6, 1e5, 5e5, 5e6, 1e7],
            range: [10.0, 1e9],
        }),
        forms: &[],
        edit: Edit::Layer(|layer, setting| edit_rope(layer, |rope| rope.theta = setting.number)),
    },
    Fault {
        id: "rope-scaling",
        wrong: "misses or misapplies the rope's scaling factor",
        fix: "Apply exactly the scaling that the config's `rope_parameters` or `rope_scaling` gives, and none without one.",
        needs: needs::ANY,
        values: Values::Scale(Scale {
            meaning: "what the positions are divided by, 1 being no scaling",
            healthy: |model| match rope_of(model)?.scaling {
                RopeScaling::None => Some(1.0),
                RopeScaling::Linear { factor } => Some(factor),
                _ => None,
            },
            usual: &[1.0, 2.0, 4.0, 8.0, 0.5, 0.25],
            range: [0.1, 64.0],
        }),
        forms: &[],
        edit: Edit::Layer(|layer, setting| {
            edit_rope(layer, |rope| {
                (rope.scaling, rope.amplitude) = (RopeScaling::Linear { factor: setting.number }, 1.0)
            })
        }),
    },
    Fault {
        id: "rope-partial-ignored",
        wrong: "rotates the whole head where only a part should turn",
        fix: "Rotate only the first `head_dim * partial_rotary_factor` channels, with frequencies for that width.",
        needs: needs::PARTIAL_ROPE,
        values: Values::None,
        forms: &["same-sections", "wider-sections"],
        edit: Edit::Layer(turn_whole_head),
    },
    Fault {
        id: "rope-low-precision",
        wrong: "computes the rope's angles in bf16",
        fix: "Keep the frequencies, positions and their product in f32, and narrow only the cosines and sines.",
        needs: needs::ANY,
        values: Values::None,
        forms: &["throughout", "frequencies", "product"],
        edit: Edit::Layer(|layer, setting| {
            let precisions = match setting.form {
                "throughout" => [Bf16; 3],
                "frequencies" => [Bf16, F32, F32],
                _ => [F32, F32, Bf16],
            };
            edit_rope(layer, |rope| rope.precisions = precisions)
        }),
    },
    Fault {
        id: "mrope-blocked",
        wrong: "gives the three planes blocks of frequencies instead of interleaving them",
        fix: "Let t, h and w take turns over the frequencies; blocks are Qwen2-VL's layout.",
        needs: needs::PLANES,
        values: Values::None,
        forms: &[],
        edit: Edit::Layer(|layer, _| edit_rope(layer, |rope| rope.planes.sort_unstable())),
    },
    Fault {
        id: "mrope-t-only",
        wrong: "uses the t plane for every frequency",
        fix: "Hand the rope all three planes, and pick each frequency's by `mrope_section`.",
        needs: needs::PLANES,
        values: Values::None,
        forms: &[],
        edit: Edit::Layer(|layer, _| edit_rope(layer, |rope| rope.planes.fill(0))),
    },
];

fn rope_of(model: &Model) -> Option<&RopeSpec> {
    needs::attentions(model).find_map(|attention| Some(attention.rope.as_ref()?.spec()))
}

fn edit_rope(layer: &mut DecoderLayer, edit: impl FnOnce(&mut RopeSpec)) -> Option<()> {
    layer.attention()?.rope.as_mut().map(|rope| rope.edit(edit))
}

/// A converter that permutes the matrices of q and k does the same, except that it may leave their biases in place.
fn pair_neighbours(layer: &mut DecoderLayer, setting: Setting) -> Option<()> {
    let attention = layer.attention()?;
    let pairs = attention.spec.head_dim / 2;
    for matrix in [&mut attention.q, &mut attention.k].into_iter().filter(|_| setting.form == "in-the-matrices") {
        let interleaved = move |bias: Tensor| bias.reshape([-1, 2, pairs]).transpose(1, 2).flatten(0, -1);
        matrix.bias = matrix.bias.as_ref().map(|bias| bias.derive(interleaved));
    }
    edit_rope(layer, |rope| rope.pairing = Pairing::Neighbours)
}

fn turn_whole_head(layer: &mut DecoderLayer, setting: Setting) -> Option<()> {
    let pairs = layer.attention()?.spec.head_dim / 2;
    edit_rope(layer, |rope| {
        let growth = if setting.form == "wider-sections" { pairs / rope.planes.len() as i64 } else { 1 };
        let sections = [0, 1, 2].map(|plane| growth * rope.planes.iter().filter(|&&used| used == plane).count() as i64);
        rope.planes = crate::layers::interleaved_planes(pairs, sections);
        if let RopeScaling::PerFrequency { short, long, .. } = &mut rope.scaling {
            short.resize(pairs as usize, 1.0);
            long.resize(pairs as usize, 1.0);
        }
    })
}
