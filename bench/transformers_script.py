"""What one would write without `probe`: the baseline of probe_speed. Prints one JSON object."""

import argparse
import json
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from .timing import best_seconds


def read_inputs(options: argparse.Namespace) -> Any:
    if options.ids:
        return {"input_ids": torch.from_numpy(np.fromfile(options.ids, "<i4")).long()[None]}
    pictures = [{"type": "image", "path": options.image}] if options.image else []
    turn = {"role": "user", "content": [*pictures, {"type": "text", "text": options.prompt}]}
    return AutoProcessor.from_pretrained(options.model).apply_chat_template(
        [turn], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompt")
    parser.add_argument("--image")
    parser.add_argument("--ids", help="a file of 32-bit token ids, whose prefill is timed")
    parser.add_argument("--decode", type=int, help="time this many steps of generate")
    parser.add_argument("--repeat", type=int, default=1)
    options = parser.parse_args()
    model: Any = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
    inputs = read_inputs(options)

    def generating(tokens: int) -> float:
        limits = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return best_seconds(lambda: model.generate(**inputs, **limits, do_sample=False), options.repeat)

    if options.decode:
        print(json.dumps({"decode_tok_s": options.decode / (generating(1 + options.decode) - generating(1))}))
    elif options.ids:
        seconds = best_seconds(lambda: model(**inputs, logits_to_keep=1), options.repeat)
        print(json.dumps({"prefill_ms": [1000 * seconds]}))
    else:
        print(json.dumps({"rows_argmax": model(**inputs).logits[0].argmax(-1).tolist()}))


if __name__ == "__main__":
    main()
