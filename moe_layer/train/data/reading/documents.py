"""Turns a row of any format into a document: a text, a conversation, a completion or tokens."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from moe_layer.train.data.config import DataConfig, DataError
from moe_layer.train.data.reading import columns
from moe_layer.train.data.reading.messages import Message, to_message, to_tools
from moe_layer.train.data.reading.values import clean, filled_fields, parsed, plain_name, shallow

Fields = dict[str, Any]  # a row's filled columns, by plain name. Whatever reads a column takes it out
_EMPTY = "Empty rows or files"
_IGNORED = -100


class Completion(NamedTuple):
    """Text that no template touches. The loss covers `completion`."""

    prompt: str
    completion: str


class Tokens(NamedTuple):
    ids: np.ndarray
    is_target: np.ndarray | None  # None: all are


class LeftOut(NamedTuple):
    """What a reader yields in place of a row that it skips, so that the line about the data counts it."""

    what: str


class Document(NamedTuple):
    content: str | list[Message] | Completion | Tokens  # empty for what is left out
    where: str  # file and line, for errors
    tools: list[Any] | None = None  # what a conversation may call
    left_out: str = _EMPTY  # why, if the content is empty
    unread: tuple[str, ...] = ()  # the row's other columns
    divisible: bool = False  # the content of a plain text file, of which a passage may be held out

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
        """Whether a part of it is a prompt, without which the rest must not be learnt."""
        content = self.content
        return content.is_target is not None if isinstance(content, Tokens) else not isinstance(content, str)


def to_document(row: object, config: DataConfig, where: str) -> Document:
    """Every column of the row is read, or refused, or listed in the document's `unread`."""
    if isinstance(row, LeftOut):
        return Document("", where, left_out=row.what)
    if not isinstance(row, Mapping):
        return _from_value(row, {}, where, "the row")
    ignored = {plain_name(name) for name in config.ignore_columns}
    offered = {name: value for name, value in row.items() if plain_name(name) not in ignored} if ignored else row
    fields = filled_fields(offered)
    # A table of several kinds of rows has the columns of all.
    column = columns.find_column((name for name in offered if plain_name(name) in fields), config.column)
    if column is None:
        column = columns.require_column(offered, config.column, where)
    name, value = plain_name(column), row[column]
    if value is None or (isinstance(value, str) and not value.strip()):
        return Document("", where)
    del fields[name]

    if config.column is None and name == "content" and "role" in fields:
        raise DataError(
            f"{where}: the row is one message, and nothing says where its conversation ends. Put each conversation's "
            "messages into one list, or set data.column=content to train on them as plain text"
        )
    if is_pair := config.column is None and name in columns.ANSWERS:
        document = _from_pair(value, fields, where, is_completion=name == "completion" or "completion" in fields)
    elif name == "input_ids":
        document = _from_tokens(value, fields, where)
    else:
        value = parsed(value, where, f"column {column!r}") if name in columns.CONVERSATION_COLUMNS else value
        document = _from_value(value, fields, where, f"column {column!r}")

    if not document.content:
        return document
    if columns.of_another_split(fields, config):
        return Document("", where, left_out="Rows whose column 'split' says test or validation")
    if bad := columns.marked_as_bad(fields, where, has_answer=document.stays_whole):
        return Document("", where, left_out=f"Rows that column {bad!r} marks as bad")
    columns.refuse_unread_masks(fields, column, where, has_answer=document.stays_whole)
    if document.stays_whole:
        if media := columns.media_among(fields):
            return Document("", where, left_out=f"Rows whose answers are about their {media!r}")
        columns.refuse_unread_prompts(fields, where, is_pair=is_pair)
    unread = {*fields, *ignored, name}  # the last for a second spelling of the column that was read
    return document._replace(
        unread=tuple(str(other) for other in row if other != column and plain_name(other) in unread)
    )


def _take(fields: Fields, names: tuple[str, ...], default: Any = None) -> Any:
    """Takes out the first of the columns that the row fills, and any other that says the same."""
    value = next((fields[name] for name in names if name in fields), default)
    for name in names:
        if name in fields and fields[name] == value:
            del fields[name]
    return value


def _from_value(value: object, fields: Fields, where: str, name: str) -> Document:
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
    if (prompt := _take(fields, columns.SYSTEM_PROMPTS)) is not None and messages:
        system = to_message({"role": "system", "content": prompt}, where)
        if messages[0]["role"] == "system" and messages[0]["content"] != system["content"]:
            raise DataError(f"{where}: the row has a 'system' column and another system message; keep one of them")
        messages = messages if messages[0]["role"] == "system" else [system, *messages]
    return Document(messages, where, to_tools(_take(fields, columns.TOOLS), where))


def _from_pair(answer: Any, fields: Fields, where: str, *, is_completion: bool) -> Document:
    """Alpaca's rows are conversations. A prompt and its completion are one if they are lists of messages."""
    is_completion = is_completion and "instruction" not in fields
    question = _take(fields, columns.QUESTIONS, "")
    if isinstance(question, list) and isinstance(answer, list):
        unlearned = [{**message, "weight": 0} if isinstance(message, Mapping) else message for message in question]
        return _from_value([*unlearned, *answer], fields, where, "the prompt")
    context = "" if is_completion else _take(fields, columns.CONTEXTS, "")
    if not all(isinstance(text, str) for text in (question, answer, context)):
        raise DataError(f"{where}: a question and its answer must both be text, or both be lists of messages")
    if is_completion:
        return Document(Completion(clean(question, where), clean(answer, where)), where)
    history = parsed(fields.pop("history", []), where, "column 'history'")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise DataError(f"{where}: column 'history' must hold pairs of a question and an answer, got {history!r:.60}")
    pairs = [*history, ("\n\n".join(filter(str.strip, (question, context))), answer)]
    turns = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return _from_value(turns, fields, where, "the row")


def _from_tokens(input_ids: Any, fields: Fields, where: str) -> Document:
    """Reads them as transformers does: `labels` are not shifted, and -100 keeps a token out of the loss."""

    def integers(name: str, values: Any) -> np.ndarray:
        values = parsed(values, where, f"column {name!r}")
        if not isinstance(values, list) or not all(isinstance(v, int) and abs(v) < 2**31 for v in values):
            raise DataError(f"{where}: column {name!r} must hold a list of integers, got {values!r:.60}")
        return np.array(values, np.int32)

    def for_each_token(name: str) -> np.ndarray:
        if len(values := integers(name, fields.pop(name))) != len(padded):
            raise DataError(f"{where}: there are {len(padded)} input_ids and {len(values)} values in {name!r}")
        return values

    padded = integers("input_ids", input_ids)
    real = for_each_token("attention_mask") != 0 if "attention_mask" in fields else np.ones(len(padded), bool)
    if ((ids := padded[real]) < 0).any():
        raise DataError(f"{where}: input_ids must not be negative, got {ids.min()}")
    restarts = "position_ids" in fields and (np.diff(for_each_token("position_ids")[real]) != 1).any()
    if restarts or len(integers("seq_lengths", fields.pop("seq_lengths", []))) > 1:
        raise DataError(f"{where}: position_ids or seq_lengths say that the row is packed; give each document a row")
    masks = [for_each_token(name)[real] != 0 for name in columns.LOSS_MASKS if name in fields]
    if "labels" in fields:
        labels = for_each_token("labels")[real]
        if ((labels != ids) & (labels != _IGNORED)).any():
            raise DataError(
                f"{where}: each label must be its own position's input id, or {_IGNORED}. Do not shift them"
            )
        masks.append(labels == ids)
    return Document(Tokens(ids, np.all(masks, axis=0) if masks else None) if len(ids) else "", where)
