"""The runs: each model on each prompt in each engine."""

from dataclasses import dataclass
from pathlib import Path

from bench import GPT2, GRANITE, SMOLLM2, SMOLVLM

MODELS = {
    "smollm2": SMOLLM2,
    "smolvlm": SMOLVLM,
    "gpt2": GPT2,
    "granite": GRANITE,
}
PROMPTS = ("short", "prose", "long", "one-word", "one-sentence", "numbers")
# Granite takes minutes where the others take seconds, so it gets fewer prompts, and `--explain` fewer still.
_GRANITE_PROMPTS = {"compare": PROMPTS[:5], "served": PROMPTS[:5], "explain": ("short", "one-sentence")}
# With the precision that each one's user would state.
ENGINES = {
    "bf16": "bf16",
    "f16": "f16",
    "fp8": "fp8",
    "int8": "int8",
    "q8": "q8",
    "q4": "q4",
    "bf16-8-bit": "q8",
    "bf16-4-bit": "q4",
    "f16-cache": "f16",
    "8-bit-cache": "q8",
}
DECODE_STEPS = 3


@dataclass(frozen=True)
class Run:
    root: Path
    model: str
    prompt: str
    engine: str

    def is_judged_by(self, tool: str) -> bool:
        return self.model != "granite" or self.prompt in _GRANITE_PROMPTS[tool]

    @property
    def reference(self) -> Path:
        return self.root / self.model / self.prompt / "reference"

    @property
    def ours(self) -> Path:
        return self.reference.with_name(self.engine)

    @property
    def served(self) -> Path:
        """The same run as a server shows it: the ids, and each row's best tokens."""
        return self.reference.with_name(f"{self.engine}-served")
