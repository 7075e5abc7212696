"""What the patches of several modules share, the held-out ones too."""

from collections.abc import Callable
from typing import Any

from ..patcher import Patcher

MLP_MATRICES = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
ATTENTION_MATRICES = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"]


def wrap_attention_kernel(port: Patcher, wrong: Callable[..., Any]) -> None:
    """Calls `wrong` in place of the kernel that the config chooses, with that kernel as its first argument."""

    def choose(right: Any, *choice: Any) -> Any:
        return lambda *args, **others: wrong(right(*choice), *args, **others)

    port.wrap(port.code.ALL_ATTENTION_FUNCTIONS, choose, "get_interface")
