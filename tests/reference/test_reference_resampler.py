"""The composition for MiniCPM-V 2.5 to 4.5, against a resampler in NumPy and a tower that runs one crop at a time."""

import json
import re

import numpy as np
import pytest
import torch
from layerbisect.reference.families.resampler.composition import grid_code
from layerbisect.reference.families.resampler.slicing import Slicing
from PIL import Image
from safetensors.torch import load_file
from support import (
    MODELS,
    PHOTO,
    PORTRAIT,
    Dump,
    assert_match,
    edited_checkpoint,
    probe,
    reference,
    row_errors,
    write_frames,
)
from transformers.models.idefics2 import Idefics2VisionConfig
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionTransformer


def test_position_code():
    expected = [0.9093, 0.0200, -0.4161, 0.9998, 0.8415, 0.0100, 0.5403, 0.9999]
    assert grid_code(2, 3, 8, torch.device("cpu"))[5].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("size", "grid", "patches"),
    [
        ((100, 100), (0, 0), [(32, 32)]),
        ((449, 449), (2, 1), [(32, 32), (23, 45)]),
        ((480, 640), (1, 2), [(28, 37), (39, 26)]),
        ((1080, 1920), (2, 4), [(24, 43), (34, 30)]),
        ((100, 3000), (1, 3), [(6, 174), (10, 101)]),
    ],
)
def test_slicing_at_the_published_scale(size, grid, patches):
    crops, found = Slicing().cut(Image.new("RGB", size[::-1]), sliced=True)
    assert found == grid
    assert [(crop.height / 14, crop.width / 14) for crop in crops[:2]] == patches


def layer_norm(rows, weights, name):
    centred = rows - rows.mean(-1, keepdims=True)
    return (
        centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-6) * weights[f"{name}.weight"] + weights[f"{name}.bias"]
    )


def code(positions, width):
    angles = np.outer(positions, 1e4 ** -np.linspace(0, 1, width // 2, endpoint=False))
    return np.hstack([np.sin(angles), np.cos(angles)])


def expected_rows(family, frames, times):
    """The image rows of crops that share one attention."""
    stored = load_file(MODELS / family / "model.safetensors")
    tower = json.loads((MODELS / family / "config.json").read_text())["vision_config"]
    tower = Idefics2VisionTransformer(Idefics2VisionConfig(**tower))
    tower.load_state_dict({name[4:]: weight for name, weight in stored.items() if name.startswith("vpm.")})
    weights = {name.removeprefix("resampler."): weight.double().numpy() for name, weight in stored.items()}
    width, keys, values = len(weights["proj"]), [], []
    for frame, time in zip(frames, times, strict=True):
        pixels = torch.tensor(np.array(frame)).permute(2, 0, 1) / 127.5 - 1
        if family == "minicpmv2_5":
            pixels = torch.cat(pixels.split(14, dim=1), dim=2)
        patches = tower(pixels[None]).last_hidden_state[0].detach().numpy()
        row, column = np.indices((frame.height // 14, frame.width // 14))
        values.append(layer_norm(patches @ weights["kv_proj.weight"].T, weights, "ln_kv"))
        keys.append(values[-1] + np.hstack([code(column, width // 2), code(row, width // 2)]))
        keys[-1] += 0 if time is None else code([time], width)
    inputs = layer_norm(weights["query"], weights, "ln_q"), np.vstack(keys), np.vstack(values)
    projections = zip(
        inputs, np.split(weights["attn.in_proj_weight"], 3), np.split(weights["attn.in_proj_bias"], 3), strict=True
    )
    q, k, v = ((rows @ matrix.T + bias).reshape(len(rows), -1, 128) for rows, matrix, bias in projections)
    scores = np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(128))
    mixed = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v).reshape(-1, width)
    mixed = mixed @ weights["attn.out_proj.weight"].T + weights["attn.out_proj.bias"]
    return layer_norm(mixed, weights, "ln_post") @ weights["proj"]


def crops_of(path, sliced=True):
    return Slicing(scale_resolution=224).cut(Image.open(path), sliced)[0]


@pytest.mark.parametrize("family", ["minicpmv2_5", "minicpmv2_6", "minicpmv4_5"])
def test_the_padded_batch_equals_one_crop_at_a_time(tmp_path, family):
    told = reference(MODELS / family, "--image", PHOTO, "--floor", "none", "--dump", tmp_path).stderr
    assert "padded; mask built" in told
    crops = crops_of(PHOTO)
    expected = np.vstack([expected_rows(family, [crop], [None]) for crop in crops])
    assert row_errors(expected, Dump(tmp_path)["pooled"]).max() < 1e-5
    assert len(Dump(tmp_path)["vision.layer.0.out"]) == sum(crop.height * crop.width for crop in crops) / 14**2


@pytest.mark.parametrize(
    ("family", "groups"),
    [("minicpmv4_5", [{0: 0, 1: 2, 2: 5}, {3: 8, 4: 10}]), ("minicpmo4_5", [{1: None}, {3: None}])],
)
def test_only_v4_5_groups_frames_and_tells_their_times(tmp_path, family, groups):
    folder = write_frames(tmp_path / "frames", 5)
    reference(MODELS / family, "--video", folder, "--fps", 4, "--max-frames", 2, "--floor", "none", "--dump", tmp_path)
    frames = [crops_of(folder / f"frame{index + 8}.png")[0] for index in range(5)]
    expected = [expected_rows(family, [frames[index] for index in group], group.values()) for group in groups]
    assert row_errors(np.vstack(expected), Dump(tmp_path)["pooled"]).max() < 1e-5


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("minicpmv2_5", "[P]<slice>[P]\n[P]</slice><unk>"),
        ("minicpmv2_6", "<image_id>0</image_id>[P]<slice>P</slice>\n<slice>P</slice><unk>"),
    ],
)
def test_image_text(tmp_path, family, expected):
    reference(
        MODELS / family, "--solid", "1,2,3", "--size", "240x230", "--raw", "--prompt", "<unk>", "--dump", tmp_path
    )
    dump = Dump(tmp_path)
    text = "".join(dump.manifest["tokens"][str(token)] for token in dump["ids"])
    assert re.sub("(<unk>){2,}", "P", text).replace("<image>", "[").replace("</image>", "]") == expected
    assert len(dump["pooled"]) == text.count("<unk>") - 1


@pytest.mark.parametrize(
    ("pictures", "is_padded"),
    [(["--image", PHOTO], True), (["--image", PORTRAIT, "--image", PORTRAIT], False)],
)
def test_tower_mask(tmp_path, pictures, is_padded):
    for choice, masks in {"auto": is_padded, "always": True, "never": False}.items():
        flags = ["--tower-mask", choice, "--floor", "none", "--dump", tmp_path / choice]
        assert ("mask built" in reference(MODELS / "minicpmv4_0", *pictures, *flags).stderr) == masks
    assert_match(tmp_path / "always", tmp_path / "auto")
    unmasked = row_errors(Dump(tmp_path / "always")["pooled"], Dump(tmp_path / "never")["pooled"]).max()
    assert unmasked > 1e-3 if is_padded else unmasked < 1e-5


OWN_CODE = '''
import json, pathlib, transformers
from layerbisect.reference.families.resampler.composition import Composition

class Config(transformers.Qwen2Config):
    model_type = "minicpmv"

class Model(transformers.PreTrainedModel):
    """Stands in for a published model: it has the same parts and entry point, and doubles the embeddings."""
    config_class = Config
    _supports_sdpa = True

    def __init__(self, config):
        super().__init__(config)
        parts = Composition(config.to_dict(), transformers.Qwen2Config.from_dict(config.to_dict()), True)
        self.llm, self.vpm, self.resampler, self.embed = parts.llm, parts.vpm, parts.resampler, parts.get_vllm_embedding

    def get_vllm_embedding(self, data):
        return 2 * self.embed(data)[0], None
'''


def test_the_checkpoints_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    model = edited_checkpoint("minicpmv2_6", tmp_path / "model", config=lambda config: config.update(classes))
    (model / "own.py").write_text(OWN_CODE)
    reference(model, "--floor", "none", "--dump", tmp_path / "ours")
    assert not (tmp_path / "modules").exists()
    reference(model, "--floor", "none", "--trust-remote-code", "--dump", tmp_path / "theirs")
    np.testing.assert_array_equal(Dump(tmp_path / "theirs")["pooled"], 2 * Dump(tmp_path / "ours")["pooled"])


def test_a_pad_in_the_text_is_no_image_row_when_read_back(tmp_path):
    model, flags = MODELS / "minicpmv2_6", ["--floor", "none", "--taps", "inputs,final_norm"]
    reference(model, "--image", PHOTO, "--prompt", "a <unk> b", *flags, "--dump", tmp_path / "ref")
    for program, own in (reference, flags), (probe, flags[2:]):
        program(model, "--inputs-from", tmp_path / "ref", *own, "--dump", tmp_path / "again")
        assert row_errors(Dump(tmp_path / "ref")["final_norm"], Dump(tmp_path / "again")["final_norm"]).max() < 1e-4
