"""What the search is told of a step that ends in `argmax`."""

import torch
from torch import Tensor

_BEST = 8  # TOP_LOGITS in explain/src/backend.rs, which says why the rows are made so


def summary(logits: Tensor, chosen: Tensor) -> Tensor:
    """For each row, the logit of the `chosen` token and then the best ones, in standard deviations of the row."""
    logits = logits.float()
    of_chosen = logits.gather(1, chosen.clamp(0, logits.shape[1] - 1).to(logits.device)[:, None])
    # Some heads rule tokens out with the lowest number there is.
    possible = logits.where(logits > torch.finfo(torch.float16).min, torch.nan)
    spread = (possible - possible.nanmean(1, keepdim=True)).square().nanmean(1, keepdim=True).sqrt()
    return torch.cat([of_chosen, logits.topk(_BEST).values], 1) / spread
