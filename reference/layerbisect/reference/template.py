"""Renders a conversation through the checkpoint's chat template."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .errors import InputError, blame
from .messages import Chat

_SECONDS = 5
_MAX_CHARACTERS = 8_000_000  # two million tokens or so; a tokenizer needs hundreds of bytes for each


def render(processor: Any, chat: Chat, messages: list[dict[str, Any]], model: str) -> str:
    """`messages` are the chat's, with their content in the form that this model's template takes."""
    if not processor.chat_template:
        raise InputError(f"{model}: has no chat template; use --raw to feed the prompt as typed")
    with blame(f"{model}: its chat template failed", "--raw skips it"), _time_limit():
        variables = {"add_generation_prompt": True} | chat.chat_template_kwargs
        text = str(processor.apply_chat_template(messages, tools=chat.tools, tokenize=False, **variables))
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"the prompt has {len(text):,} characters, past the limit of {_MAX_CHARACTERS:,}; shorten it")
    return text


def as_text(chat: Chat, separator: str = "\n", **placeholders: str) -> list[dict[str, Any]]:
    """The messages for a template that takes strings: their parts joined, with `placeholders` by type."""

    def joined(parts: list[dict[str, Any]]) -> str:
        return separator.join(placeholders.get(part["type"]) or part["text"] for part in parts)

    return [message | {"content": joined(message["content"])} for message in chat.messages]


@contextmanager
def _time_limit() -> Iterator[None]:
    """A template is a program from a stranger, and may never end. Counts CPU time, so a busy machine is no fault."""
    if threading.current_thread() is not threading.main_thread():  # only that one receives signals
        yield
        return

    def stop(*_: object) -> None:
        raise TimeoutError(f"it was still running after {_SECONDS} seconds")

    earlier = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, _SECONDS, 0.1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier)
