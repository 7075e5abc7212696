"""A Llama in the manner of vLLM: flat rows, a fused in-place add and norm, and heads split over ranks."""

import json

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional


class Norm(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.empty(config["hidden_size"])), config["rms_norm_eps"]

    def forward(self, x, residual=None):
        if residual is None:
            return functional.rms_norm(x, x.shape[-1:], self.weight, self.eps)
        residual += x
        return x.copy_(functional.rms_norm(residual, x.shape[-1:], self.weight, self.eps)), residual


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(1, 1, bias=False) for _ in range(4))
        self.size = config["head_dim"] or config["hidden_size"] // config["num_attention_heads"]
        self.theta = config["rope_parameters"]["rope_theta"]
        self.keys, self.values = [], []

    def rotate(self, x, positions):
        angles = positions[:, None] * self.theta ** -(torch.arange(0, self.size, 2) / self.size)
        a, b = x.chunk(2, -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

    def forward(self, positions, x):
        q, k, v = (f(x).unflatten(-1, (-1, self.size)).transpose(0, 1) for f in (self.q_proj, self.k_proj, self.v_proj))
        self.keys.append(self.rotate(k, positions))
        self.values.append(v)
        k, v = torch.cat(self.keys, 1), torch.cat(self.values, 1)
        mask = torch.arange(k.shape[1]) <= positions[:, None]
        mixed = functional.scaled_dot_product_attention(self.rotate(q, positions), k, v, mask, enable_gqa=True)
        return self.o_proj(mixed.transpose(0, 1).flatten(1))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(1, 1, bias=False) for _ in range(3))

    def forward(self, x):
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Experts(nn.Module):
    """A rank runs only its `own`."""

    def __init__(self, count):
        super().__init__()
        self.own = range(count)
        for index in self.own:
            self.add_module(
                str(index), nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in ("w1", "w2", "w3")})
            )

    def forward(self, x, chosen, weights):
        total = torch.zeros_like(x)
        for index in self.own:
            w1, w2, w3 = self.get_submodule(str(index)).values()
            total += (weights * (chosen == index)).sum(-1, keepdim=True) * w2(functional.silu(w1(x)) * w3(x))
        return total


class Mixture(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gate, self.experts = nn.Linear(1, 1, bias=False), Experts(config["num_local_experts"])
        self.k = config["num_experts_per_tok"]

    def forward(self, x):
        scores, chosen = self.gate(x).topk(self.k)
        return self.experts(x, chosen, scores.softmax(-1))


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = Norm(config), Norm(config)
        self.self_attn, self.mlp = Attention(config), Mixture(config) if "num_local_experts" in config else Mlp()

    def forward(self, positions, hidden_states, residual):
        if residual is None:
            x, residual = self.input_layernorm(hidden_states), hidden_states
        else:
            x, residual = self.input_layernorm(hidden_states, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(positions, x), residual)
        return self.mlp(x), residual


class Decoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed_tokens, self.norm = nn.Embedding(1, 1), Norm(config)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config["num_hidden_layers"]))

    def forward(self, input_ids, positions):
        x, residual = self.embed_tokens(input_ids), None
        for layer in self.layers:
            x, residual = layer(positions, x, residual)
        return self.norm(x, residual)[0]


class LogitsProcessor(nn.Module):
    def forward(self, head, x):
        return x @ head.weight.T


class Port(nn.Module):
    def __init__(self, folder, rank=0, ranks=1):
        super().__init__()
        self.model = Decoder(json.loads((folder / "config.json").read_text()))
        self.lm_head, self.logits_processor = nn.Linear(1, 1, bias=False), LogitsProcessor()
        stored = load_file(folder / "model.safetensors")
        for name, weight in self.named_parameters():
            whole = stored.get(
                name, stored.get(name.replace("mlp", "block_sparse_moe"), stored["model.embed_tokens.weight"])
            ).float()
            axis = 1 if "o_proj" in name or "down_proj" in name else 0
            weight.data = whole.chunk(ranks, axis)[rank] if "_proj" in name else whole

    def forward(self, input_ids, positions):
        return self.model(input_ids, positions)

    @torch.no_grad()
    def serve(self, ids, chunk, steps=0):
        """Only each call's last row reaches the head."""
        calls, fed = list(torch.tensor(ids).split(chunk)), 0
        while calls:
            call = calls.pop(0)
            hidden = self(call, torch.arange(fed, fed := fed + len(call)))
            choice = self.logits_processor(self.lm_head, hidden[-1:]).argmax(-1)
            calls += [choice] if len(ids) <= fed < len(ids) + steps else []
