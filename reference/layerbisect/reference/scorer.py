"""Makes references for `layerbisect check`, on one loaded model. `probe/src/commands/check/reference.rs` asks."""

import io
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .._folder import DumpError
from .._taps import TapSet
from . import template
from .checkpoint import find_checkpoint
from .errors import OUT_OF_MEMORY, InputError
from .given import Given
from .messages import parse_chat
from .options import Options, parse
from .prompt import Prompt
from .prose import prose
from .record import decode
from .replay.channel import Channel, Message
from .request import Request, read_request
from .session import Session

# `pooled` makes a dump keep its pictures, and `argmax` each row's best tokens. Routes show which rows may flip.
_SCORED_TAPS = TapSet.parse("ids,positions,pooled,argmax,layer.*.router,layer.*.experts")
_FITTING_ROUNDS = 8


def serve(channel: Channel) -> None:
    """Goes on until `check` hangs up, or is told of an error."""
    try:
        scorer = Scorer(**channel.receive())
        channel.send({"done": scorer.describe()})
        while True:
            channel.send({"done": scorer.answer(channel.receive())})
    except (InputError, DumpError, OSError, MemoryError) as error:
        channel.send({"error": str(error) or OUT_OF_MEMORY})


class Scorer:
    """`flags` name the model. With `is_quiet`, runs show no notices or progress: a server's test has dozens."""

    def __init__(self, flags: list[str], is_quiet: bool) -> None:
        self._flags, self._is_quiet, self._options = flags, is_quiet, parse(flags)
        with redirect_stderr(io.StringIO()):
            checkpoint = find_checkpoint(self._options.model, self._options.trust_remote_code, self._options.revision)
        self._session = Session(checkpoint, self._options)
        self._family, self._tokenizer = self._session.family, self._session.family.tokenizer
        if is_quiet:
            _ = self._session.model  # what is wrong in an engine's weights must be heard

    def describe(self) -> Message:
        config = self._family.text_config
        has_window = getattr(config, "use_sliding_window", True)
        return {
            "context": getattr(config, "max_position_embeddings", None) or None,
            "window": (has_window and getattr(config, "sliding_window", None))
            or getattr(config, "attention_chunk_size", None),
            "has_template": bool(self._family.processor.chat_template),
            "has_tower": self._session.checkpoint.has_tower,
            "tokens": self._token_texts() if self._is_quiet else [],
            "placeholders": self._family.placeholder_ids(),
        }

    def answer(self, request: Message) -> Any:
        work = {
            "run": self._run,
            "tokenise": self._tokenise,
            "ids": self._ids,
            "prose": self._prose,
            "score": self._score,
        }
        with redirect_stderr(io.StringIO()) if self._is_quiet else nullcontext():
            return work[request.pop("ask")](**request)  # type: ignore[operator]

    def _token_texts(self) -> list[str]:
        """Each as it stands after a letter, since some tokenizers drop a space at the start of a text."""
        letter = self._tokenise("a")[-1]
        start, known = len(decode(self._tokenizer, [letter])), min(len(self._tokenizer), self._family.vocabulary)
        texts = [decode(self._tokenizer, [letter, token])[start:] for token in range(known)]
        return texts + [""] * (self._family.vocabulary - known)

    def _run(self, flags: list[str]) -> None:
        request = read_request(parse([*self._flags, *flags]), self._session.checkpoint)
        self._session.run(request, self._session.prepare(request))

    def _tokenise(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _ids(self, chat: Message, counted: int | None) -> list[int] | None:
        try:
            return list(self._prepared({"chat": chat}, self._options, counted)[1].ids.tolist())
        except InputError:
            return None

    def _prose(self, pieces: list[tuple[int, int]], as_chat: bool) -> Message:
        rows = sum(length for _, length in pieces)
        if not as_chat:
            start = [token for token in self._tokenizer.encode("a")[:1] if token == self._tokenizer.bos_token_id]
            return {"ids": (start + self._joined(pieces))[:rows]}

        def chat(tokens: list[int]) -> Message:
            return {"messages": [{"role": "user", "content": decode(self._tokenizer, tokens)}]}

        # Tokens merge where text meets the template, so the length is fitted. The first piece makes room for it.
        (seed, length), *rest = pieces
        for _ in range(_FITTING_ROUNDS):
            made = chat(self._joined([(seed, max(length, 1)), *rest]))
            length -= len(self._prepared({"chat": made}, self._options)[1].ids) - rows
        return {"chat": made}

    def _joined(self, pieces: list[tuple[int, int]]) -> list[int]:
        return [token for seed, length in pieces for token in prose(self._tokenizer, seed, length)]

    def _score(self, run: Message, folder: str) -> None:
        steps = run["then"] if run["as_steps"] else []
        options = replace(self._options, dump=folder, taps=_SCORED_TAPS, floor=tuple(run["floors"]), decode=len(steps))
        request, prompt = self._prepared(run["prompt"], options, run["counted"])
        self._session.run(request, replace(prompt, decode_ids=steps) if steps else prompt.followed_by(run["then"]))

    def _prepared(self, asked: Message, options: Options, counted: int | None = None) -> tuple[Request, Prompt]:
        """The first way to read the request, unless another gives the number of tokens that the server has counted."""
        ways = ((request, self._session.prepare(request)) for request in self._readings(asked, options))
        usual = next(ways)
        if counted in (None, len(usual[1].ids)):
            return usual
        with suppress(InputError):  # many templates take no string
            return next((way for way in ways if len(way[1].ids) == counted), usual)
        return usual

    def _readings(self, asked: Message, options: Options) -> Iterator[Request]:
        if ids := asked.get("ids"):
            taps = {"ids": np.array(ids), "positions": np.arange(len(ids))}
            yield Request(options, given=Given(Path("the request"), taps))
            return
        chat, pictures = parse_chat(asked["chat"], Path("the request"))
        yield Request(options, pictures=pictures, conversation=chat)
        if pictures and (placeholder := getattr(self._family.processor, "image_token", None)):
            for separator in "", "\n":  # llama-server's and vLLM's
                messages = template.as_text(chat, separator, image=placeholder)
                text = template.render(self._family.processor, chat, messages, self._session.checkpoint.name)
                yield Request(replace(options, raw=True), text, pictures)
