"""Measures speed, memory and accuracy: `./dev bench`."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# The published checkpoints that are measured.
GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
