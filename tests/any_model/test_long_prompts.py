"""A prompt so long that a layer's noise is at first drawn on a few of its rows."""

import shutil

import torch
import transformers
from any_port import PROMPT, Subject


def test_a_bug_gets_its_layer_and_the_other_layer_passes(tiny, tmp_path):
    wide = shutil.copytree(tiny("mistral").checkpoint, tmp_path / "wide")
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 2, "sliding_window": None}
    config = transformers.AutoConfig.from_pretrained(wide, **sizes, max_position_embeddings=4096)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(wide)
    repeats = 1100 // len(tiny("mistral").truth["ids"]) + 3
    subject = Subject(wide, tmp_path, "--prompt", " ".join([PROMPT] * repeats))
    assert len(subject.truth["ids"]) >= 1024

    model = subject.load()
    model.model.layers[1].mlp.act_fn = torch.nn.ReLU()
    report = subject.explain(subject.dump(model, tmp_path / "ours"))
    assert (report["cause"]["value"], report["cause"]["layers"], report["step"]) == ("relu", [1], None)
