"""The fused port, split over two ranks in each of the usual ways. As a script it is one rank: RANK FOLDER.

It dumps each of `CASES`, on the checkpoint and the prompt of its reference in FOLDER.
"""

import json
import sys
from pathlib import Path

import layerbisect
import numpy as np
import torch
from fused_port import Port
from torch import distributed, nn
from torch.nn import functional

RANKS, CHUNK, STEPS = 2, 7, 3


def reduced(x):
    distributed.all_reduce(x := x.clone())
    return x


def gathered(x):
    distributed.all_gather(parts := [torch.empty_like(x) for _ in range(RANKS)], x.contiguous())
    return parts


def after(module, change):
    return module.register_forward_hook(lambda _, __, output: change(output))


def before(module, change):
    return module.register_forward_pre_hook(lambda _, arguments: change(*arguments))


def tensor_parallel(checkpoint, rank, forgotten=None):
    port = Port(checkpoint, rank, RANKS)
    for index, layer in enumerate(port.model.layers):
        for block in (layer.self_attn, layer.mlp):
            if (index, block) != (forgotten, layer.mlp):
                after(block, reduced)
    return port


def all_reduce_forgotten(checkpoint, rank):
    return tensor_parallel(checkpoint, rank, forgotten=1)


def norm_not_loaded(checkpoint, rank):
    port = tensor_parallel(checkpoint, rank)
    if rank == 1:
        port.model.norm.weight.data.fill_(1)
    return port


def shard_loaded_twice(checkpoint, rank):
    port = tensor_parallel(checkpoint, rank)
    port.model.layers[1].mlp.down_proj.weight.data = Port(checkpoint, 0, RANKS).model.layers[1].mlp.down_proj.weight
    return port


def partial_sums(checkpoint, rank):
    """Each all-reduce waits for the next norm."""
    port = Port(checkpoint, rank, RANKS)
    for norm in (module for name, module in port.named_modules() if name.endswith("norm")):
        before(norm, lambda x, *residual: (reduced(x) if residual else x, *residual))
    return port


def partial_sums_with_a_wrong_rope(checkpoint, rank):
    port = partial_sums(checkpoint, rank)
    port.model.layers[1].self_attn.theta *= 10
    return port


class ShardedHead(nn.Module):
    """Each rank scores its half of the vocabulary, and the sampler gathers."""

    def __init__(self, port, rank):
        super().__init__()
        self.model, self.lm_head = port.model, port.lm_head
        self.lm_head.weight.data = self.lm_head.weight.chunk(RANKS)[rank]

    def forward(self, input_ids, positions):
        return self.model(input_ids, positions)

    def logits_processor(self, head, x):
        return torch.cat(gathered(head(x)), -1)

    serve = Port.serve


def vocabulary_shards(checkpoint, rank):
    return ShardedHead(tensor_parallel(checkpoint, rank), rank)


def sequence_parallel(checkpoint, rank, gather=gathered):
    """Between the blocks, a rank has half of each call's rows, padded to an even number."""
    port, call = Port(checkpoint, rank, RANKS), {}
    before(port.model, lambda ids, _: call.update(rows=len(ids)))

    def own(x):
        return functional.pad(x, (0, 0, 0, len(x) % RANKS)).chunk(RANKS)[rank].clone()

    def whole(x, gather=gathered):
        return torch.cat(gather(x))[: call["rows"]]

    after(port.model.embed_tokens, own)
    for index, layer in enumerate(port.model.layers):
        before(layer.self_attn, lambda positions, x: (positions, whole(x)))
        before(layer.mlp, lambda x, index=index: whole(x, gather if index == 2 else gathered))
        for block in (layer.self_attn, layer.mlp):
            after(block, lambda x: own(reduced(x)))
    after(port.model, whole)
    return port


def rows_gathered_backwards(checkpoint, rank):
    return sequence_parallel(checkpoint, rank, lambda x: gathered(x)[::-1])


class OtherStage(nn.Module):
    """Stands in for a layer of the other rank. The first of them receives, or sends."""

    def __init__(self, link):
        super().__init__()
        self.link = link

    def forward(self, positions, hidden, residual):
        pair = torch.stack([hidden, hidden if residual is None else residual])
        return tuple(self.link(pair))


def pipeline_parallel(checkpoint, rank, loses_residual=False):
    def hand_over(pair):
        distributed.broadcast(pair, 0)
        return pair * torch.tensor([1, not loses_residual])[:, None, None]

    def share_result(x):
        distributed.broadcast(x := x.clone(), 1)
        return x

    port = Port(checkpoint)
    layers = port.model.layers
    if rank == 0:
        layers[2] = OtherStage(hand_over)
    else:
        layers[0], layers[1] = OtherStage(hand_over), OtherStage(lambda pair: pair)
    after(port.model, share_result)
    return port


def residual_not_sent(checkpoint, rank):
    return pipeline_parallel(checkpoint, rank, loses_residual=True)


def expert_parallel(checkpoint, rank, lost=0):
    """A layer's `mlp` is the sum over this rank's experts, which the next norm reduces."""
    port = partial_sums(checkpoint, rank)
    for index, layer in enumerate(port.model.layers):
        layer.mlp.experts.own = layer.mlp.experts.own[rank::RANKS][lost * rank * (index == 1) :]
    return port


def expert_on_no_rank(checkpoint, rank):
    return expert_parallel(checkpoint, rank, lost=1)


HEALTHY = [tensor_parallel, partial_sums, vocabulary_shards, sequence_parallel, pipeline_parallel, expert_parallel]
BROKEN = [all_reduce_forgotten, norm_not_loaded, shard_loaded_twice, partial_sums_with_a_wrong_rope]
BROKEN += [rows_gathered_backwards, residual_not_sent, expert_on_no_rank]
CASES = {case.__name__: case for case in HEALTHY + BROKEN}


def reference_of(folder, name):
    return folder / ("mixtral" if "expert" in name else "llama")


class ShardsRows(nn.Module):
    def forward(self, x):
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        return distribute_tensor(x, init_device_mesh("cpu", (RANKS,)), [Shard(0)])


def run_rank(rank, folder):
    distributed.init_process_group("gloo", init_method=f"file://{folder}/group", rank=rank, world_size=RANKS)
    for name, case in CASES.items():
        ref = reference_of(folder, name)
        port = case(Path(json.loads((ref / "manifest.json").read_text())["model"]), rank)
        ids = np.fromfile(ref / "ids.i32", "<i4")
        with layerbisect.capture(
            port, folder / name, taps="all" if case in HEALTHY else "layers", prompt_rows=len(ids)
        ):
            port.serve(ids, CHUNK, STEPS)
    sharding = nn.Sequential(ShardsRows())
    with layerbisect.capture(sharding, folder / f"only-{rank}", names={"0": "layer.0.out"}, rank=1):
        sharding(torch.arange(8.0).view(4, 2))
    distributed.destroy_process_group()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
