"""The folders of SGLang's dumper and of msprobe, made from a reference. test_real_engines.py runs the real tools."""

from itertools import count

import numpy as np
import pytest
import torch
from support import MODELS, Dump, compare, reference

LAYERS = range(3)


@pytest.fixture(scope="module")
def ref(tmp_path_factory):
    reference(MODELS / "llama", "--taps", "all", "--decode", 2, "--dump", folder := tmp_path_factory.mktemp("ref"))
    return folder


def calls(ref, chunk):
    """For each call of a chunked prefill and of decoding, a function from a tap to its rows."""
    dump, rows = Dump(ref), len(Dump(ref)["ids"])
    cuts = [("", slice(start, start + chunk)) for start in range(0, rows, chunk)]
    for prefix, cut in [*cuts, ("decode.", slice(0, 1)), ("decode.", slice(1, 2))]:
        whole = lambda tap, prefix=prefix: dump[prefix + tap][0] if tap == "positions" else dump[prefix + tap]  # noqa: E731
        yield lambda tap, whole=whole, cut=cut: torch.tensor(whole(tap)[cut])


def fused_modules(rows, rank, ranks):
    """The tensors of a Llama whose layers return a partial sum, and leave the residual in a norm's output."""
    yield "model.layers.0.input_layernorm.input.0", rows("embed")
    for layer in LAYERS:
        mlp, path = rows(f"layer.{layer}.mlp"), f"model.layers.{layer}"
        yield f"{path}.post_attention_layernorm.output.1", rows(f"layer.{layer}.out") - mlp
        yield f"{path}.output.0", mlp / ranks + mlp.roll(1, -1) * (rank - (ranks - 1) / 2)
    yield "model.norm.output.0", rows("final_norm")
    yield "logits_processor.output.0", rows("logits")[-1:]


class SglangDumper:
    def __init__(self, folder):
        self.folder, self.order = folder, count()
        folder.mkdir(parents=True)

    def save(self, step, rank, name, value, dims=None, place=None, **tags):
        tags = {"step": step, "rank": rank, "dump_index": next(self.order), "name": name} | tags
        meta = tags | {"dims": dims, "sglang_parallel_info": place or {}}
        torch.save(
            {"value": value, "meta": meta}, self.folder / ("___".join(f"{k}={v}" for k, v in tags.items()) + ".pt")
        )


def statuses(ref, ours, *flags):
    return {tap["tap"]: tap["status"] for tap in compare(ref, ours, "--json", *flags).json["taps"]}


def test_sglangs_own_hooks_with_a_warm_up_chunks_and_partial_sums(tmp_path, ref):
    dumper = SglangDumper(tmp_path / "dump_20260101")
    warm_up = next(calls(ref, 4))
    for step, rows in enumerate([warm_up, *calls(ref, 16)]):
        for rank in range(2):
            dumper.save(step, rank, "input_ids", rows("ids"))
            dumper.save(step, rank, "positions", rows("positions"))
            dumper.save(step, rank, "input_ids", rows("ids") * 0)
            for name, value in fused_modules(rows, rank, 2):
                name = name.replace(".input.", ".inputs.").replace(
                    "processor.output.0", "processor.output.next_token_logits"
                )
                dumper.save(step, rank, f"non_intrusive__{name}".replace("2.output.0", "2.output"), value)
    found = statuses(ref, tmp_path)
    assert set(found.values()) == {"match"}
    assert {"ids", "positions", "embed", "layer.2.out", "logits", "decode.layer.0.out", "decode.logits"} <= found.keys()
    SglangDumper(tmp_path / "dump_20260102").save(0, 0, "input_ids", warm_up("ids"))
    assert "several runs" in compare(ref, tmp_path, expect=2).stderr


@pytest.mark.parametrize("dims", ["t h[tp]", "t h[tp:partial]", "t[cp:zigzag] h[tp]", "t[cp] h # tp:replicated"])
def test_declared_shards(tmp_path, ref, dims):
    dumper, whole = SglangDumper(tmp_path / "run"), torch.tensor(Dump(ref)["layer.1.out"])
    whole = torch.nn.functional.pad(whole, (0, 0, 0, -len(whole) % 4))
    for rank in range(4):
        cp, tp = divmod(rank, 2)
        part = torch.cat([whole.chunk(4)[cp], whole.chunk(4)[3 - cp]]) if "zigzag" in dims else whole
        part = whole.chunk(2)[cp] if "[cp]" in dims else part
        part = part * (3, -2)[tp] if "partial" in dims else part.chunk(2, 1)[tp] if "[tp]" in dims else part
        place = {"tp_rank": tp, "tp_size": 2, "cp_rank": cp, "cp_size": 2}
        dumper.save(0, rank, "after_mlp", part.clone(), dims, place, layer_id=1)
    flags = ["--map", "after_mlp.{N}=layer.{N}.out"]
    assert statuses(ref, dumper.folder, *flags) == {"layer.1.out": "match"}
    assert "after_mlp.1" in compare(ref, dumper.folder, expect=2).stderr
    next(dumper.folder.glob("*rank=3*")).unlink()
    assert "copy every rank's files" in compare(ref, dumper.folder, *flags, expect=2).stderr


def test_the_hash_of_a_picture_is_read_as_its_placeholder(tmp_path):
    reference(MODELS / "idefics3", "--taps", "ids,final_norm", "--floor", "none", "--dump", ref := tmp_path / "ref")
    dumper, ids = SglangDumper(tmp_path / "run"), Dump(ref)["ids"]
    dumper.save(0, 0, "input_ids", torch.tensor(np.where(ids == np.bincount(ids).argmax(), 1_234_567, ids)))
    dumper.save(0, 0, "final_norm", torch.tensor(Dump(ref)["final_norm"]))
    assert statuses(ref, dumper.folder) == {"ids": "match", "final_norm": "match"}


def test_msprobe_on_two_ranks_of_which_one_goes_wrong(tmp_path, ref):
    def write(wrong):
        for rank in range(2):
            (folder := tmp_path / "step0" / f"rank{rank}" / "dump_tensor_data").mkdir(parents=True, exist_ok=True)
            for call, rows in enumerate(calls(ref, 1000)):
                for name, value in [
                    *fused_modules(rows, rank, 2),
                    ("model.embed_tokens.input.0", rows("ids")),
                    ("model.embed_tokens.output.0", rows("embed")),
                ]:
                    path, kind, index = name.rsplit(".", 2)
                    value = value * 1.5 if (path, rank) == wrong else value
                    torch.save(value, folder / f"Module.{path}.Kind.forward.{call}.{kind}.{index}.pt")

    write(None)
    for folder in (tmp_path, tmp_path / "step0"):
        assert set(statuses(ref, folder).values()) == {"match"} and len(statuses(ref, folder)) == 14
    write(("model.norm", 1))
    report = compare(ref, tmp_path, "--json", expect=1).json
    assert next((tap["tap"], tap["ranks"]) for tap in report["taps"] if "ranks" in tap) == (report["tap"], [1])
    assert report["tap"] == "final_norm"
