"""A part of `./dev bench coverage`: the architectures that people port most."""

import pytest
from support import ROOT, sweep, warm_programs

from bench.coverage.trial import attempt
from fixtures.shrink import Architecture

MODEL_TYPES = [
    *("gemma3", sweep("gemma3n"), "gemma4", "deepseek_v3", "deepseek_v4", "glm4_moe", "gpt_oss"),
    *("qwen3_5_moe", "qwen3_vl_moe", "qwen2_5_vl", "llava", "lfm2", "mamba2"),
]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_bug_is_found_in_its_layer_and_no_other(model_type, tmp_path):
    outcome = attempt(Architecture(model_type), tmp_path, warm_programs())
    assert outcome.result in ("named", "placed"), outcome.reason
    passing = (ROOT / "docs" / "architectures.md").read_text().partition("## Those that fail")[0]
    assert f"`{model_type}`" in passing
