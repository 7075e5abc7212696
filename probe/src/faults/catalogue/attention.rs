use std::rc::Rc;

use crate::faults::{Edit, Fault, Scale, Setting, Values, needs};
use crate::layers::{DecoderLayer, Qkv};

pub const FAULTS: &[Fault] = &[
    Fault {
        id: "qk-norm-missing",
        wrong: "skips the q/k norm",
        fix: "Load `q_norm` and `k_norm`, and apply them to each head of q and k before the rope.",
        needs: needs::QK_NORM,
        values: Values::None,
        forms: &[],
        edit: Edit::Layer(|layer, _| layer.attention()?.qk_norm.take().map(drop)),
    },
    Fault {
        id: "qk-norm-after-rope",
        wrong: "applies the q/k norm after the rotation",
        fix: "Normalise q and k first and rotate them second.",
        needs: needs::QK_NORM,
        values: Values::None,
        forms: &[],
        edit: Edit::Layer(normalise_late),
    },
    Fault {
        id: "attn-scale",
        wrong: "scales the attention scores by another factor",
        fix: "Scale the scores once, by 1/sqrt(head_dim), with `head_dim` read from the config.",
        needs: needs::ANY,
        values: Values::Scale(Scale {
            meaning: "the ratio to the right scale",
            healthy: |_| Some(1.0),
            usual: &[std::f64::consts::SQRT_2, 0.5, 2.0],
            range: [0.02, 32.0],
        }),
        forms: &[],
        edit: Edit::Layer(|layer, setting| layer.attention().map(|attention| attention.spec.scale *= setting.number)),
    },
    Fault {
        id: "gqa-tiled",
        wrong: "maps query heads to key heads by remainder instead of by quotient",
        fix: "Query head h uses key head h / (heads / kv_heads): repeat each key head in place, don't tile them.",
        needs: needs::GROUPED_HEADS,
        values: Values::None,
        forms: &[],
        edit: Edit::Layer(|layer, _| {
            layer.attention()?.qkv_hooks.push(Rc::new(|Qkv { q, k, v }, _| {
                let tiles = [1, q.size()[1] / k.size()[1], 1];
                Qkv { k: k.repeat(tiles), v: v.repeat(tiles), q }
            }));
            Some(())
        }),
    },
    Fault {
        id: "window",
        wrong: "attends to a window that it shouldn't, or to one that is off by one",
        fix: "Use a window only in layers that the config marks as sliding; it counts the row itself.",
        needs: needs::ANY,
        values: Values::Rows(32),
        forms: &[],
        edit: Edit::Layer(|layer, setting| {
            layer.attention().map(|attention| attention.spec.window = Some(setting.number as i64))
        }),
    },
    Fault {
        id: "gate-split-flat",
        wrong: "splits query and gate into two halves instead of per head",
        fix: "View `q_proj`'s output as heads x (2 * head_dim), and split that last axis.",
        needs: needs::GATED_ATTENTION,
        values: Values::None,
        forms: &[],
        edit: Edit::Layer(|layer, _| {
            let attention = layer.attention()?;
            let halves = [2, attention.spec.heads, attention.spec.head_dim];
            attention.q = attention.q.derive(move |rows| rows.unflatten(0, halves).transpose(0, 1).flatten(0, 2));
            Some(())
        }),
    },
];

fn normalise_late(layer: &mut DecoderLayer, _: Setting) -> Option<()> {
    let attention = layer.attention()?;
    let [q_norm, k_norm] = attention.qk_norm.take()?;
    attention.qkv_hooks.push(Rc::new(move |Qkv { q, k, v }, rounding| Qkv {
        q: q_norm.forward(&q, rounding),
        k: k_norm.forward(&k, rounding),
        v,
    }));
    Some(())
}
