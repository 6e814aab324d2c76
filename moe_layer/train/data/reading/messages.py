"""Brings every spelling of a message to one form, which is OpenAI's with a call's arguments as an object.

Beside `role` and `content`, a message may have `reasoning`, `tool_calls`, `learn=False`, and keys that only a template
knows.
"""

from collections.abc import Mapping
from typing import Any

from moe_layer.train.data.config import DataError
from moe_layer.train.data.reading.columns import MEDIA
from moe_layer.train.data.reading.values import clean, parsed, plain_name

Message = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {"human": "user", **dict.fromkeys(("gpt", "model", "bot"), "assistant")}
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool")
_CALLING_ROLES = ("function_call", "tool_call")  # ShareGPT's, whose text is the call
_LEARNING_KEYS = ("weight", "loss", "train", "training", "loss_mask", "step_loss_mask")
_UNSUPPORTED_KEYS = (*MEDIA, "train_detail")  # the last marks parts of a message to be learnt


def to_message(given: object, where: str) -> Message:
    fields = {plain_name(k): v for k, v in given.items() if v is not None} if isinstance(given, Mapping) else {}
    role = fields.pop("role", None) or fields.pop("from", None)
    calls = [*_listed(fields.pop("tool_calls", None), where), *_listed(fields.pop("function_call", None), where)]
    thoughts = [thought for key in REASONING_KEYS if (thought := fields.pop(key, ""))][:1]
    content = fields.pop("content", fields.pop("value", "" if calls or thoughts else None))
    if isinstance(role, str) and plain_name(role) in _CALLING_ROLES:
        role, calls, content = "assistant", [*calls, *_listed(content, where)], ""
    elif isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        thoughts += [part.get("thinking", part.get("text")) for part in content if _is_thought(part)]
        texts = [part.get("text") for part in content if not _is_thought(part)]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not all(isinstance(text, str) for text in (role, content, *thoughts)):
        raise DataError(f"{where}: a message must have a 'role' and text as its 'content', got {given!r:.80}")

    message: Message = {"role": _ROLES.get(plain_name(role), plain_name(role)), "content": clean(content, where)}
    if thoughts:
        message["reasoning"] = clean("".join(thoughts), where)
    if calls:
        message["tool_calls"] = [_to_call(call, where) for call in calls]
    # Only answers are learnt. A key that asks for more stays among those that the line about the data names.
    marks = [key for key in _LEARNING_KEYS if key in fields and (message["role"] == "assistant" or not fields[key])]
    verdicts = [_means_learn(key, fields.pop(key), where) for key in marks]
    if "masked" in fields:
        verdicts.append(not _means_learn("masked", fields.pop("masked"), where))
    if isinstance(fields.get("label"), bool):
        verdicts.append(fields.pop("label"))
    if not all(verdicts):
        message["learn"] = False
    if unsupported := [key for key in _UNSUPPORTED_KEYS if fields.get(key)]:
        raise DataError(f"{where}: a message has {unsupported[0]!r}, but only whole messages of text can be trained on")
    return message | fields


def to_tools(given: object, where: str) -> list[Any] | None:
    tools = _listed(given, where, "tools")
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise DataError(f"{where}: tools must be a list of objects, got {given!r:.60}")
    return [{"type": "function", "function": t} if "name" in t and "type" not in t else t for t in tools] or None


def _is_thought(part: Mapping[str, Any]) -> bool:
    return part.get("type") in ("thinking", "reasoning")


def _listed(value: object, where: str, name: str = "a tool call") -> list[Any]:
    items = parsed(value, where, name) if value else []
    return items if isinstance(items, list) else [items]


def _to_call(call: object, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise DataError(f"{where}: a tool call must have a 'name', got {call!r:.80}")
    name = function["name"]
    arguments = parsed(function.get("arguments") or function.get("parameters") or {}, where, f"the call of {name}")
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _means_learn(key: str, value: object, where: str) -> bool:
    if value not in (0, 1):
        raise DataError(f"{where}: a message's {key!r} must be 0 or 1, or false or true, got {value!r:.40}")
    return bool(value)
