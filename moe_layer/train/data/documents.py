"""Turns a row of any format into a document: a text, a conversation, a completion or tokens."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from moe_layer.train.data.config import DataError
from moe_layer.train.data.messages import Message, to_message, to_tools
from moe_layer.train.data.values import clean, filled_fields, parsed, plain_name, shallow

USUAL_COLUMNS = ("messages", "conversations", "conversation", "text", "content", "input_ids")  # the first is read
EMPTY = "Empty rows or files"
_QUESTIONS, _ANSWERS = ("instruction", "prompt"), ("output", "completion", "response")
_BESIDE = ("tools", "functions", "system", "input", "context", "history", "labels", "attention_mask", "role")
_IGNORED = -100


class Completion(NamedTuple):
    """Text that no template touches. The loss covers `completion`."""

    prompt: str
    completion: str


class Tokens(NamedTuple):
    ids: np.ndarray
    is_target: np.ndarray | None  # None: all are


class LeftOut(NamedTuple):
    """In place of a row: the line about the data counts it."""

    what: str


class Document(NamedTuple):
    content: str | list[Message] | Completion | Tokens  # empty for what is left out
    where: str  # file and line, for errors
    tools: list[Any] | None = None  # what a conversation may call
    left_out: str = EMPTY

    @property
    def size(self) -> int:
        """About how many characters or tokens there are to encode. Calls and tools can be most of a conversation."""
        content = self.content
        if isinstance(content, list):
            return len(repr((content, self.tools)))
        if isinstance(content, Completion):
            return len(content.prompt) + len(content.completion)
        return len(content.ids if isinstance(content, Tokens) else content)

    @property
    def stays_whole(self) -> bool:
        """Part of it is only there for the rest to follow from."""
        content = self.content
        return content.is_target is not None if isinstance(content, Tokens) else not isinstance(content, str)


def find_column(columns: Iterable[str], wanted: str | None) -> str | None:
    """Of a pair such as `instruction` and `output`, the answer's."""
    columns = list(columns)
    if wanted in columns:
        return wanted
    has_question = any(plain_name(column) in _QUESTIONS for column in columns)
    for name in (*USUAL_COLUMNS, *_ANSWERS * has_question) if wanted is None else (plain_name(wanted),):
        if found := [column for column in columns if plain_name(column) == name]:
            return name if name in found else found[0]
    return None


def require_column(columns: Iterable[str], wanted: str | None, where: str) -> str:
    columns = list(columns)
    if (column := find_column(columns, wanted)) is None:
        missing = "'text' or 'messages'" if wanted is None else repr(wanted)
        existing = ", ".join(repr(name[:40]) for name in columns[:30]) or "none"
        raise DataError(
            f"{where}: no column {missing}; the columns are {existing}. Choose one with data.column, or, to learn "
            "answers to questions, name two of them 'instruction' and 'output'"
        )
    return column


def columns_to_read(columns: list[str], wanted: str | None, where: str) -> list[str]:
    """For formats that store columns apart: those that `to_document` may look at."""
    require_column(columns, wanted, where)
    names = (*_BESIDE, *((*USUAL_COLUMNS, *_QUESTIONS, *_ANSWERS) if wanted is None else (plain_name(wanted),)))
    return [column for column in columns if plain_name(column) in names]


def to_document(row: object, wanted: str | None, where: str) -> Document:
    if isinstance(row, LeftOut):
        return Document("", where, left_out=row.what)
    if not isinstance(row, Mapping):
        return _from_value(row, {}, where, "the row")
    fields = filled_fields(row)
    # A table of several kinds of rows has the columns of all.
    column = find_column((name for name in row if plain_name(name) in fields), wanted)
    if column is None:
        column = require_column(row, wanted, where)
    name, value = plain_name(column), row[column]
    if value is None or (isinstance(value, str) and not value.strip()):
        return Document("", where)
    if wanted is None and name == "content" and "role" in fields:
        raise DataError(
            f"{where}: the row is one message, and nothing says where its conversation ends. Put each conversation's "
            "messages into one list, or set data.column=content to train on them as plain text"
        )
    if name == "input_ids":
        return _from_tokens(fields, where)
    if wanted is None and name in _ANSWERS:
        return _from_pair(value, fields, where)
    if name in USUAL_COLUMNS[:3]:
        value = parsed(value, where, f"column {column!r}")
    return _from_value(value, fields, where, f"column {column!r}")


def _from_value(value: object, fields: dict[str, Any], where: str, name: str) -> Document:
    if value is None or (isinstance(value, str) and value.isspace()):
        return Document("", where)
    if isinstance(value, str):
        return Document(clean(value, where), where)
    if not isinstance(shallow(value, where), list):
        raise DataError(f"{where}: {name} must hold text or a list of messages, got {value!r:.60}")
    assert isinstance(value, list)
    messages = [to_message(message, where) for message in value]
    answers = [message for message in messages if message["role"] == "assistant"]
    if answers and not any(message.get("learn", True) for message in answers):
        return Document("", where, left_out="Conversations with no answer marked to be learned")
    if messages and "system" in fields:
        system = to_message({"role": "system", "content": fields["system"]}, where)
        if messages[0]["role"] == "system" and messages[0]["content"] != system["content"]:
            raise DataError(f"{where}: the row has a 'system' column and another system message; keep one of them")
        messages = messages if messages[0]["role"] == "system" else [system, *messages]
    return Document(messages, where, to_tools(fields.get("tools", fields.get("functions")), where))


def _from_pair(answer: Any, fields: dict[str, Any], where: str) -> Document:
    """Alpaca's rows are conversations. A prompt and its completion are one if they are lists of messages."""
    question = fields.get("instruction", fields.get("prompt", ""))
    if isinstance(question, list) and isinstance(answer, list):
        unlearned = [{**message, "weight": 0} if isinstance(message, Mapping) else message for message in question]
        return _from_value([*unlearned, *answer], fields, where, "the prompt")
    context = fields.get("input", fields.get("context", ""))
    if not all(isinstance(text, str) for text in (question, answer, context)):
        raise DataError(f"{where}: a question and its answer must both be text, or both be lists of messages")
    if "instruction" not in fields and "completion" in fields:
        return Document(Completion(clean(question, where), clean(answer, where)), where)
    history = parsed(fields.get("history", []), where, "column 'history'")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise DataError(f"{where}: column 'history' must hold pairs of a question and an answer, got {history!r:.60}")
    pairs = [*history, ("\n\n".join(filter(str.strip, (question, context))), answer)]
    turns = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return _from_value(turns, fields, where, "the row")


def _from_tokens(fields: dict[str, Any], where: str) -> Document:
    """As transformers takes them: `labels` are not shifted, and -100 keeps a token out of the loss."""

    def integers(name: str, like: np.ndarray | None = None) -> np.ndarray:
        values = parsed(fields[name], where, f"column {name!r}")
        if not isinstance(values, list) or not all(type(v) is int and abs(v) < 2**31 for v in values):
            raise DataError(f"{where}: column {name!r} must hold a list of integers, got {values!r:.60}")
        if like is not None and len(values) != len(like):
            raise DataError(f"{where}: there are {len(like)} input_ids and {len(values)} values in {name!r}")
        return np.array(values, np.int64)

    ids = integers("input_ids")
    real = integers("attention_mask", ids) != 0 if "attention_mask" in fields else np.ones(len(ids), bool)
    labels = integers("labels", ids)[real] if "labels" in fields else None
    if ((ids := ids[real]) < 0).any():
        raise DataError(f"{where}: input_ids must not be negative, got {ids.min()}")
    if labels is not None and ((labels != ids) & (labels != _IGNORED)).any():
        raise DataError(f"{where}: each label must be its own position's input id, or {_IGNORED}. Do not shift them")
    return Document(Tokens(ids, None if labels is None else labels == ids) if len(ids) else "", where)
