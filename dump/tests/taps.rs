use layerbisect_dump::{Part, Site, Stage, Tap, TapSet};

const IN_ORDER: [&str; 21] = [
    "ids",
    "pixels",
    "vision.embed",
    "vision.layer.2.out",
    "vision.layer.10.out",
    "pooled",
    "deepstack.0",
    "embed",
    "positions",
    "layer.2.attn",
    "layer.2.router",
    "layer.2.experts",
    "layer.2.mlp",
    "layer.2.out",
    "layer.10.out",
    "final_norm",
    "logits",
    "argmax",
    "decode.ids",
    "decode.positions",
    "decode.layer.2.out",
];

fn taps() -> [Tap; 21] {
    IN_ORDER.map(|name| name.parse().unwrap())
}

fn selected(list: &str) -> Vec<String> {
    let set: TapSet = list.parse().unwrap();
    taps().into_iter().filter(|&tap| set.contains(tap)).map(|tap| tap.to_string()).collect()
}

#[test]
fn names_round_trip_and_sort_as_data_flows() {
    assert_eq!(taps().map(|tap| tap.to_string()), IN_ORDER);
    assert!(taps().is_sorted());
    assert_eq!([Site::Embed, Site::Positions].map(Site::stage), [Stage::Inputs, Stage::Positions]);
    assert_eq!(Site::Layer(0, Part::Attn).stage(), Stage::Layers);
}

#[test]
fn only_the_exact_names_are_taps() {
    for name in ["", "layer.07.out", "layer.-1.out", "layer.1", "decode.pixels", "decode.decode.ids", "IDS"] {
        assert!(name.parse::<Tap>().is_err(), "{name}");
    }
}

#[test]
fn sets_select_decode_taps_with_their_prompt_taps() {
    assert_eq!(selected("all"), IN_ORDER);
    assert_eq!(selected("inputs"), ["ids", "pooled", "deepstack.0", "positions", "decode.ids", "decode.positions"]);
    assert_eq!(selected("layer.?.out, argmax"), ["layer.2.out", "argmax", "decode.layer.2.out"]);
    assert_eq!(selected("decode.i*"), ["decode.ids"]);
    let left_out: Vec<_> =
        IN_ORDER.into_iter().filter(|name| !selected("layers").contains(&name.to_string())).collect();
    assert_eq!(left_out, ["layer.2.attn", "layer.2.mlp", "logits"]);
}

#[test]
fn a_glob_that_can_match_nothing_is_an_error() {
    for list in ["layer.*.output", "ids,", "[", "decode.pooled"] {
        assert!(list.parse::<TapSet>().unwrap_err().contains("matches no tap"), "{list}");
    }
}
