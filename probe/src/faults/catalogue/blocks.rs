use std::rc::Rc;

use tch::Kind;

use super::activation_named;
use crate::faults::{Edit, Fault, NormPlace, Scale, Setting, Values, needs};
use crate::layers::{DecoderLayer, NormSpec, Qkv};

const NORM_FORMS: &[&str] = &["all", "residual", "qk"];

pub const FAULTS: &[Fault] = &[
    Fault {
        id: "norm-offset-missing",
        wrong: "scales by w where the model's norms want 1+w",
        fix: "Add 1 to the weight of every RMS norm but `linear_attn.norm`, in the converter or the kernel.",
        needs: needs::OFFSET_NORMS,
        values: Values::None,
        forms: NORM_FORMS,
        edit: Edit::Norm(|norm, place, setting| shift_offset(norm, place, setting, -1.0)),
    },
    Fault {
        id: "norm-offset-twice",
        wrong: "scales by 2+w where the model's norms want 1+w",
        fix: "Add the 1 in the converter or in the kernel, not in both.",
        needs: needs::OFFSET_NORMS,
        values: Values::None,
        forms: NORM_FORMS,
        edit: Edit::Norm(|norm, place, setting| shift_offset(norm, place, setting, 1.0)),
    },
    Fault {
        id: "norm-eps",
        wrong: "uses another epsilon in its norms",
        fix: "Take `rms_norm_eps` from the text config, and add it inside the square root.",
        needs: needs::ANY,
        values: Values::Scale(Scale {
            meaning: "the epsilon",
            healthy: |model| Some(model.text.layers[0].mlp_norm.spec.eps),
            usual: &[1e-2, 1e-3, 1e-4, 1e-5, 1e-6],
            range: [1e-9, 1.0],
        }),
        forms: &["all", "residual"],
        edit: Edit::Norm(|norm, place, setting| {
            if is_in_form(place, setting) {
                norm.eps = setting.number;
            }
        }),
    },
    Fault {
        id: "activation",
        wrong: "uses another activation in the MLP",
        fix: "Use the text config's `hidden_act`.",
        needs: needs::ANY,
        values: Values::Names(&["gelu", "gelu_tanh", "quick_gelu", "relu", "silu"]),
        forms: &[],
        edit: Edit::Layer(|layer, setting| {
            layer.mlp.activation = activation_named(setting.name);
            Some(())
        }),
    },
    Fault {
        id: "gate-up-swapped",
        wrong: "swaps the MLP's gate and up matrices",
        fix: "Apply the activation to `gate_proj`'s output; check the order in which a fused matrix is joined.",
        needs: needs::ANY,
        values: Values::None,
        forms: &[],
        edit: Edit::Layer(|layer, _| layer.mlp.gate.as_mut().map(|gate| std::mem::swap(gate, &mut layer.mlp.up))),
    },
    Fault {
        id: "delta-decay-exp-twice",
        wrong: "exponentiates `A_log` twice",
        fix: "The decay's rate is -exp(A_log): take it in the converter or in the kernel, not in both.",
        needs: needs::DELTA_NET,
        values: Values::None,
        forms: &["plain", "negated"],
        edit: Edit::Layer(|layer, setting| {
            let (delta_net, sign) = (layer.delta_net()?, if setting.form == "negated" { -1.0 } else { 1.0 });
            delta_net.a_log = delta_net.a_log.derive(move |a_log| a_log.to_kind(Kind::Float).exp() * sign);
            Some(())
        }),
    },
    Fault {
        id: "delta-heads-tiled",
        wrong: "maps value heads to key heads by remainder",
        fix: "Value head h uses key head h / (value heads / key heads): repeat each key head in place.",
        needs: needs::GROUPED_DELTA_HEADS,
        values: Values::None,
        forms: &[],
        edit: Edit::Layer(|layer, _| {
            layer.delta_net()?.qkv_hooks.push(Rc::new(|Qkv { q, k, v }, _| {
                let tiles = [1, v.size()[1] / k.size()[1], 1];
                Qkv { q: q.repeat(tiles), k: k.repeat(tiles), v }
            }));
            Some(())
        }),
    },
    Fault {
        id: "delta-l2-mean",
        wrong: "normalises q and k by the mean of squares instead of the sum",
        fix: "Divide by the L2 norm; an RMS norm kernel needs a further 1/sqrt(key_dim).",
        needs: needs::DELTA_NET,
        values: Values::None,
        forms: &[],
        edit: Edit::Layer(normalise_by_mean),
    },
    Fault {
        id: "f16-overflow",
        wrong: "overflows half precision",
        fix: "Run this step in bf16 or f32, accumulators and the norms' squares included; f16 ends at 65,504.",
        needs: needs::ANY,
        values: Values::Scale(Scale {
            meaning: "how many times larger the MLP's activations are made",
            healthy: |_| None,
            usual: &[32_768.0],
            range: [1.0, 1e9],
        }),
        forms: &["up", "down"],
        edit: Edit::Layer(overflow),
    },
];

fn is_in_form(place: NormPlace, setting: Setting) -> bool {
    matches!((setting.form, place), ("all", _) | ("residual", NormPlace::Residual) | ("qk", NormPlace::QueriesAndKeys))
}

fn shift_offset(norm: &mut NormSpec, place: NormPlace, setting: Setting, shift: f64) {
    if place != NormPlace::DeltaOutput && is_in_form(place, setting) {
        norm.offset += shift;
    }
}

/// x / sqrt(mean + eps) is sqrt(n) x / sqrt(sum + n eps).
fn normalise_by_mean(layer: &mut DecoderLayer, _: Setting) -> Option<()> {
    let delta_net = layer.delta_net()?;
    let channels = delta_net.spec.key_dim as f64;
    delta_net.spec.l2_eps *= channels;
    delta_net.qkv_hooks.push(Rc::new(move |Qkv { q, k, v }, _| Qkv {
        q: q * channels.sqrt(),
        k: k * channels.sqrt(),
        v,
    }));
    Some(())
}

/// What an equivalent model with larger activations in its MLP would give in f16.
fn overflow(layer: &mut DecoderLayer, setting: Setting) -> Option<()> {
    let matrix = if setting.form == "down" { &mut layer.mlp.down } else { &mut layer.mlp.up };
    matrix.ceiling = Some(f64::from(half::f16::MAX) / setting.number);
    Some(())
}
