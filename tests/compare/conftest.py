import numpy as np
import pytest
from bare import save, taps_of, verdict
from support import MODELS, PHOTO, Dump, reference

PROMPT = "Say what the picture shows, where each thing lies in it, and which colours it has. " * 3


@pytest.fixture(scope="session")
def request_flags():
    return ["--image", PHOTO, "--prompt", PROMPT, "--decode", "4"]


@pytest.fixture(scope="session")
def ref(tmp_path_factory, request_flags):
    """Qwen3-VL has every kind of tap: a tower, deepstack and three position planes."""
    folder = tmp_path_factory.mktemp("compare") / "ref"
    reference(MODELS / "qwen3_vl", *request_flags, "--taps", "all", "--floor", "f16,bf16,q8,q4", "--dump", folder)
    return folder


@pytest.fixture(scope="session")
def text_ref(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare") / "text"
    reference(MODELS / "llama", "--prompt", PROMPT * 2, "--taps", "all", "--floor", "bf16,q8,q4", "--dump", folder)
    return folder


@pytest.fixture
def taps(ref):
    return taps_of(ref)


@pytest.fixture
def text_taps(text_ref):
    return taps_of(text_ref)


@pytest.fixture(scope="session")
def image_rows(ref):
    (span,) = Dump(ref).manifest["image_spans"]
    return np.arange(span["start"], span["start"] + span["rows"] * span["columns"])


@pytest.fixture
def ours(tmp_path):
    return tmp_path / "ours"


@pytest.fixture
def judge(ref, ours):
    """Saves taps as a bare dump and compares it with `ref`."""
    return lambda taps, *flags: verdict(ref, save(ours, taps), *flags)


@pytest.fixture
def judge_text(text_ref, ours):
    return lambda taps, *flags: verdict(text_ref, save(ours, taps), *flags)
