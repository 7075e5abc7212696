"""What the search is told of a step that ends in `argmax`, or in the port's best tokens."""

import torch
from torch import Tensor

_BEST = 8  # TOP_LOGITS in explain/src/backend.rs, which says why the rows are made so


def summary(logits: Tensor, tokens: Tensor) -> Tensor:
    """With several `tokens` in a row: their logits less the mean of those.

    With one: its logit and then the best ones, in standard deviations of the row.
    """
    logits = logits.float()
    of_chosen = logits.gather(1, tokens.clamp(0, logits.shape[1] - 1).to(logits.device).view(len(logits), -1))
    if of_chosen.shape[1] > 1:
        return of_chosen - of_chosen.mean(1, keepdim=True)
    # Some heads rule tokens out with the lowest number there is.
    possible = logits.where(logits > torch.finfo(torch.float16).min, torch.nan)
    spread = (possible - possible.nanmean(1, keepdim=True)).square().nanmean(1, keepdim=True).sqrt()
    return torch.cat([of_chosen, logits.topk(_BEST).values], 1) / spread
