"""Servers whose bug needs a certain request."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from support import MODELS, PHOTO, warm_check
from toy_server import Engine, Server

from fixtures.shrink import Architecture, shrink

LLAMA, VISION = MODELS / "llama", MODELS / "idefics3"


def hunt(server, *flags, model=LLAMA, expect=1, seconds=0):
    """With no time for the cause, unless a test asks for it."""
    limit = ["--time-limit", seconds] if expect else []
    flags = ["--server", server.url, "--seed", 1, "--longest", 400, *limit, "--json", *flags]
    return warm_check(model, *flags, expect=expect).json


def replay(report, expect):
    command = shlex.split(report["server"]["trigger"]["replay"])
    assert json.loads(Path(report["server"]["trigger"]["file"]).read_text())["replay"] == shlex.join(command)
    return warm_check(*command[2:], *(["--time-limit", 0] if expect else []), "--json", expect=expect).json


class LosesFirstChunk(Engine):
    chunk = 128

    def prefill(self, inputs):
        self.rows = inputs["input_ids"].shape[1]
        if self.rows <= self.chunk:
            return super().prefill(inputs)
        return self.in_two_parts(inputs, self.chunk, torch.arange(self.chunk, self.rows)[None], keeps_cache=False)

    def step(self, token, cache):
        self.rows += 1
        return self.model(input_ids=token.view(1, 1), cache=cache, position_ids=torch.tensor([[self.rows - 1]]))


class RestartsAfterAHit(Engine):
    def prefill(self, inputs):
        ids = inputs["input_ids"]
        if not (hit := self.cached(ids[0].tolist())):
            return super().prefill(inputs)
        return self.in_two_parts(inputs, hit, torch.arange(ids.shape[1] - hit)[None])


class KeepsLastPicture(Engine):
    last = None

    def pictures(self, given):
        used, self.last = self.last or given, given
        return used


class SeesPadding(Engine):
    """In a batch it pads on the left, and masks nothing."""

    def prefill(self, inputs):
        pads = 8 * (self.running > 1)
        output = super().prefill({"input_ids": torch.nn.functional.pad(inputs["input_ids"], (pads, 0))})
        output.logits = output.logits[:, pads:]
        return output


class WrapsInDecoding(Engine):
    def step(self, token, cache):
        position = torch.tensor([[cache.get_seq_length() % 40]])
        return self.model(input_ids=token.view(1, 1), cache=cache, position_ids=position)


class AddsASystemTurn(Engine):
    def render(self, messages):
        return super().render([{"role": "system", "content": "Be kind."}, *messages])


@pytest.mark.parametrize(
    ("style", "dtype", "chunk"),
    [("vllm", torch.float32, 100), ("llama", torch.bfloat16, 128), ("openai", torch.float32, 211)],
)
def test_the_length_is_found_exactly(style, dtype, chunk):
    engine = LosesFirstChunk(LLAMA, dtype)
    engine.chunk = chunk
    with Server(engine, style) as server:
        trigger = hunt(server)["server"]["trigger"]
    assert (trigger["kind"], trigger["right_up_to"], trigger["wrong_from"]) == ("length", chunk, chunk + 1)
    assert f"right up to {chunk} tokens, wrong from {chunk + 1}" in trigger["when"]


def test_the_saved_request_fails_until_the_bug_is_mended():
    Path("failing-request.json").write_text("mine")
    with Server(engine := LosesFirstChunk(LLAMA)) as server:
        report = hunt(server, seconds=60)
        assert (report["cause"]["id"], report["cause"]["value"]) == ("chunk-kv-dropped", 128)
        saved = Path(report["server"]["trigger"]["file"])
        assert [len(request["prompt"]) for request in json.loads(saved.read_text())["requests"]] == [129]
        assert (saved.stat().st_mode & 0o777, Path("failing-request.json").read_text()) == (0o600, "mine")
        replay(report, expect=1)
        engine.chunk = 1000
        assert "the saved requests" in replay(report, expect=0)["server"]["passed"]


@pytest.mark.parametrize(
    ("bug", "kind", "words", "requests"),
    [
        (RestartsAfterAHit, "cache-hit", "Only on a cache hit", 2),
        (SeesPadding, "concurrency", "Only beside another request", 2),
        (WrapsInDecoding, "decoding", "which follows 41 tokens", 1),
    ],
)
def test_a_bug_of_serving_is_found_with_its_trigger(bug, kind, words, requests):
    with Server(bug(LLAMA), "llama") as server:
        trigger = hunt(server)["server"]["trigger"]
    assert (trigger["kind"], words in trigger["when"]) == (kind, True), trigger
    assert len(json.loads(Path(trigger["file"]).read_text())["requests"]) == requests


def test_a_kept_picture_is_found_also_by_a_second_run():
    with Server(KeepsLastPicture(VISION), "llama") as server:
        for _ in range(2):
            report = hunt(server, "--image", PHOTO, "--prompt", "What is it?", "--longest", 33, model=VISION)
            assert report["server"]["trigger"]["kind"] == "earlier-picture"


@pytest.mark.parametrize(("style", "cause"), [("vllm", "text-added"), ("openai", "token-count")])
def test_a_wrong_template_is_named(style, cause):
    with Server(AddsASystemTurn(LLAMA), style) as server:
        report = hunt(server, seconds=60)
        assert replay(report, expect=1)["tap"] == "ids"
    assert (report["tap"], report["cause"]["id"], report["server"]["trigger"]["kind"]) == ("ids", cause, "template")


def test_a_bug_in_every_request_is_named():
    with Server(Engine(LLAMA, torch.bfloat16, hidden_act="relu"), "llama") as server:
        report = hunt(server, "--precision", "bf16", seconds=60)
    assert (report["server"]["trigger"]["kind"], report["cause"]["id"]) == ("always", "activation")


@pytest.mark.parametrize(
    ("model", "dtype", "style", "has_completions", "looks_like"),
    [
        (VISION, torch.bfloat16, "vllm", True, "bf16"),
        (LLAMA, torch.float32, "llama", True, "f32"),
        (LLAMA, torch.float16, "openai", False, "f16"),
    ],
)
def test_a_healthy_server_passes_every_kind_of_request(model, dtype, style, has_completions, looks_like):
    engine = Engine(model, dtype)
    with Server(engine, style, has_completions=has_completions) as server:
        report = hunt(server, model=model, expect=0)
    passed = " ".join(report["server"]["passed"])
    assert all(kind in passed for kind in ["template", "up to 400 tokens", "shared prefix", "at once", "chats"])
    assert ("another picture" in passed) == engine.has_tower
    assert f"looks like {looks_like}'s" in report["notices"][0]
    assert report["server"]["requests"] < 50 and not list(Path().glob("*.json"))


def test_rows_that_rounding_sends_to_other_experts_are_no_bug(tmp_path):
    model = shrink(Architecture("mixtral"), tmp_path / "model")
    with Server(Engine(model, torch.bfloat16)) as server:
        # Exit code 3, since no time is left to look under the noise.
        report = hunt(server, model=model, expect=3)
    assert report["server"]["trigger"] is None and "4 requests at once" in report["server"]["passed"]
