"""Turns a row of any format into a document: a text, or a conversation."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from moe_layer.train.data.config import DataError

Message = dict[str, Any]
USUAL_COLUMNS = ("messages", "conversations", "conversation", "text", "content")  # the first that exists is read
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


class Document(NamedTuple):
    content: str | list[Message]  # empty for a row with no text, which is counted and left out
    where: str  # file and line, for errors
    tools: list[Any] | None = None  # what a conversation may call


def plain_name(name: object) -> str:
    return str(name).strip(" \t\xa0\ufeff").casefold()


def find_column(columns: Iterable[str], wanted: str | None) -> str | None:
    columns = list(columns)
    if wanted in columns:
        return wanted
    for name in USUAL_COLUMNS if wanted is None else (plain_name(wanted),):
        if found := [column for column in columns if plain_name(column) == name]:
            return name if name in found else found[0]
    return None


def require_column(columns: Iterable[str], wanted: str | None, where: str) -> str:
    columns = list(columns)
    if (column := find_column(columns, wanted)) is None:
        missing = "'text' or 'messages'" if wanted is None else repr(wanted)
        existing = ", ".join(repr(name[:40]) for name in columns[:30]) or "none"
        raise DataError(f"{where}: no column {missing}; the columns are {existing}. Choose one with data.column")
    return column


def columns_to_read(columns: list[str], wanted: str | None, where: str) -> list[str]:
    """For formats that store columns apart: those that `to_document` may look at."""
    require_column(columns, wanted, where)
    names = (*USUAL_COLUMNS, "tools") if wanted is None else (plain_name(wanted), "tools")
    return [column for column in columns if plain_name(column) in names]


def to_document(row: object, wanted: str | None, where: str) -> Document:
    if not isinstance(row, Mapping):
        return _from_value(row, where, "the row")
    # A table of both kinds of rows has both columns, and leaves one of them empty.
    filled = (name for name, value in row.items() if value is not None and value != "")
    column = find_column(filled, wanted) or require_column(row, wanted, where)
    value = row[column]
    if isinstance(value, str) and value.strip() and plain_name(column) in USUAL_COLUMNS[:3]:
        value = _parsed(value, where, column)  # as a CSV file holds messages
    document = _from_value(value, where, f"column {column!r}")
    if isinstance(document.content, list) and (tools := row.get("tools")):
        return document._replace(tools=_parsed(tools, where, "tools") if isinstance(tools, str) else tools)
    return document


def _parsed(text: str, where: str, column: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(f"{where}: column {column!r} must hold a JSON list ({error.msg}); see data.column") from None


def _from_value(value: object, where: str, name: str) -> Document:
    if value is None or (isinstance(value, str) and value.isspace()):
        return Document("", where)
    if isinstance(value, str):
        return Document(_clean(value, where), where)
    if isinstance(value, list):
        return Document([_message(message, where) for message in value], where)
    raise DataError(f"{where}: {name} must hold text or a list of messages, got {value!r:.60}")


def _message(message: object, where: str) -> Message:
    # Parquet gives every message every key that any has. Templates test whether a key exists.
    fields = {plain_name(k): v for k, v in message.items() if v is not None} if isinstance(message, Mapping) else {}
    role = fields.pop("role", None) or fields.pop("from", None)
    content = fields.pop("content", fields.pop("value", "" if fields.get("tool_calls") else None))
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise DataError(f"{where}: a message must have a 'role' and text as its 'content', got {message!r:.80}")
    role = plain_name(role)
    return {"role": _ROLES.get(role, role), "content": _clean(content, where), **fields}


def _clean(text: str, where: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DataError(f"{where}: the text holds half of a surrogate pair, {text[error.start]!a}") from None
    return text.replace("\r\n", "\n")
