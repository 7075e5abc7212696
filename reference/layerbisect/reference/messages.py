"""Reads an OpenAI-style chat request."""

import base64
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from .errors import InputError, blame
from .files import read_json
from .pictures import Picture, decode_picture, open_picture

_PICTURE_TYPES = ("image_url", "image", "input_image")


@dataclass(frozen=True)
class Chat:
    """Each message's content is a list of parts: {"type": "text", "text": ...}, {"type": "image"} or a video."""

    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


def read_chat(path: Path) -> tuple[Chat, list[Picture]]:
    return parse_chat(read_json(path), path)


def parse_chat(request: Any, path: Path) -> tuple[Chat, list[Picture]]:
    """The conversation, and its pictures in the order of their parts. `path` is where it comes from."""
    if re.search("[\ud800-\udfff]", json.dumps(request, ensure_ascii=False)):
        raise InputError(f"{path}: holds half of a surrogate pair, as a cut emoji leaves; remove it")
    request = request if isinstance(request, dict) else {"messages": request}
    messages, tools = request.get("messages"), request.get("tools") or None
    variables = request.get("chat_template_kwargs") or {}
    if not isinstance(messages, list) or not messages:
        raise InputError(f'{path}: wants {{"messages": [...]}} with at least one message')
    if not isinstance(tools, list | None) or not isinstance(variables, dict):
        raise InputError(f'{path}: "tools" must be a list, and "chat_template_kwargs" an object')
    pictures: list[Picture] = []
    turns = [_message(one, f"{path}: messages[{index}]", path.parent, pictures) for index, one in enumerate(messages)]
    return Chat(turns, tools, variables), pictures


def _message(message: Any, place: str, folder: Path, pictures: list[Picture]) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError(f'{place}: wants an object with a "role"')
    content = message.get("content") or ""
    parts = []
    for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _PICTURE_TYPES:
            pictures.append(_picture(part, place, folder))
            parts.append({"type": "image"})
        elif kind in ("text", "input_text") and isinstance(part.get("text"), str):
            parts.append({"type": "text", "text": part["text"]})
        else:
            raise InputError(f'{place}: content must be text, or a list of "text" and "image_url" parts')
    turn = {key: value for key, value in message.items() if value is not None} | {"content": parts}
    if turn.get("tool_calls"):
        with blame(f"{place}: has a malformed tool call"):
            turn["tool_calls"] = [_tool_call(call) for call in turn["tool_calls"]]
    return turn


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """The API sends arguments as JSON text, but templates expect an object."""
    arguments = call["function"].get("arguments") or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return call | {"function": call["function"] | {"arguments": arguments}}


def _picture(part: dict[str, Any], place: str, folder: Path) -> Picture:
    source = next((part[key] for key in ("image_url", "image", "url", "path") if key in part), None)
    source = source.get("url") if isinstance(source, dict) else source
    if not isinstance(source, str):
        raise InputError(f"{place}: a picture wants a local path or a data URL")
    if header := re.match(r"data:(?:image/(\w+))?[^,]*;base64,", source):
        with blame(f"{place}: has a broken data URL"):
            data = base64.b64decode(source[header.end() :])
        return decode_picture(data, place, header[1] or "")
    if source.startswith("file://"):
        return open_picture(folder / unquote(source.removeprefix("file://")))
    if re.match(r"data:|\w+://", source):
        raise InputError(f"{place}: pictures are not downloaded; give a local path or a base64 data URL")
    return open_picture(folder / source)
