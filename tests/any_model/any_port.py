"""Ports of any language model: transformers in bf16, changed by the test and dumped by `capture`."""

import layerbisect
import torch
import transformers
from support import Dump, compare, probe, reference

from fixtures.shrink import Architecture, shrink

PROMPT = (
    "The keeper climbed the stairs twice with a can of oil. Nobody in the village saw it. Years later a sailor "
    "knocked at her door, and put a brass compass on the table."
)
NO_ROUTES = "ids,positions,embed,layer.*.out,final_norm,argmax"


class Subject:
    def __init__(self, checkpoint, folder, *flags):
        self.checkpoint, self.ref = checkpoint, folder / "ref"
        reference(checkpoint, "--prompt", PROMPT, "--decode", 3, *flags, "--dump", self.ref)
        self.truth = Dump(self.ref)

    def load(self, **settings):
        settings = {"dtype": torch.bfloat16, "attn_implementation": "eager"} | settings
        return transformers.AutoModelForCausalLM.from_pretrained(self.checkpoint, **settings).requires_grad_(False)

    def dump(self, model, folder, taps=NO_ROUTES, ids=None):
        ids = self.truth["ids"].tolist() if ids is None else ids
        with layerbisect.capture(model, folder, taps=taps, prompt_rows=len(ids)):
            cache = None
            for rows in [ids, *self.truth["decode.ids"][:, None].tolist()]:
                cache = model(torch.tensor([rows]), cache=cache, use_cache=True).cache
        return folder

    def compare(self, ours, *flags, expect=1):
        return compare(self.ref, ours, "--json", *flags, expect=expect).json

    def explain(self, ours, *flags, expect=1):
        return probe("--explain", self.ref, ours, "--json", *flags, expect=expect).json

    def unnamed_step(self, model, folder):
        """The wrong step of a port for which no cause may be named."""
        report = self.explain(self.dump(model, folder))
        assert report["causes"] == []
        return report["step"]


class Tiny(Subject):
    def __init__(self, model_type, folder):
        super().__init__(shrink(Architecture(model_type), folder / "model"), folder)
