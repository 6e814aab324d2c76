"""Which column holds a row's document, and what the row's other columns say about it."""

import re
from collections.abc import Iterable
from typing import Any

from moe_layer.train.data.config import DataConfig, DataError
from moe_layer.train.data.reading.splits import is_held_out, is_training
from moe_layer.train.data.reading.values import plain_name

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
USUAL_COLUMNS = (*CONVERSATION_COLUMNS, "text", "content", "input_ids")  # the first that a row fills is read
QUESTIONS, ANSWERS = ("instruction", "prompt"), ("output", "completion", "response")
SYSTEM_PROMPTS, TOOLS, CONTEXTS = ("system", "system_prompt"), ("tools", "functions"), ("input", "context")
LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
MEDIA = ("image", "images", "video", "videos", "audio", "audios", "pixel_values")
_LABELS, _WEIGHTS = ("label", "kto_tag"), ("weight", "loss_weight", "sample_weight")
_BAD = ("bad", "rejected", "undesirable", "incorrect", "wrong", "negative", "unsafe", "fail", "failed", "no")
_FOR_THE_TEMPLATE = ("chat_template_kwargs", "documents")
_WITH_A_MEANING = (
    *(*SYSTEM_PROMPTS, *TOOLS, *CONTEXTS, *LOSS_MASKS, *MEDIA, *_LABELS, *_WEIGHTS, *_FOR_THE_TEMPLATE),
    *("history", "labels", "attention_mask", "position_ids", "seq_lengths", "role", "split"),
)


def find_column(columns: Iterable[str], wanted: str | None) -> str | None:
    """Returns the column that holds the document. Of a pair such as `instruction` and `output`, it is the answer's."""
    columns = list(columns)
    if wanted in columns:
        return wanted
    has_question = any(plain_name(column) in QUESTIONS for column in columns)
    for name in (*USUAL_COLUMNS, *(ANSWERS if has_question else ())) if wanted is None else (plain_name(wanted),):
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


def columns_to_read(columns: list[str], config: DataConfig, where: str) -> list[str]:
    """For formats that store columns apart: returns those whose values can matter."""
    require_column(columns, config.column, where)
    documents = (*USUAL_COLUMNS, *QUESTIONS, *ANSWERS) if config.column is None else (plain_name(config.column),)
    return [column for column in columns if plain_name(column) in (*_WITH_A_MEANING, *documents)]


def marked_as_bad(fields: dict[str, Any], where: str, *, has_answer: bool) -> str | None:
    """Takes the columns that judge a row out of `fields`, and returns one that says not to learn it.

    A label of another kind, such as a text's topic, stays in `fields` as a column that is not read.
    """
    verdicts = {}
    for name in _LABELS:
        value = _as_scalar(fields.get(name))
        if isinstance(value, bool) and has_answer:
            verdicts[name] = value
        elif value is False:
            raise _in_doubt(name, where, "is false, which may mark bad text or name a class", "Remove bad rows")
        elif has_answer and (value in (0, -1) or (isinstance(value, str) and plain_name(value) in _BAD)):
            raise _in_doubt(name, where, f"is {fields[name]}, which may mark a bad answer", "Write true or false")
    for name in _WEIGHTS:
        if (value := _as_scalar(fields.get(name))) in (0, 1):
            verdicts[name] = bool(value)
        elif isinstance(value, int | float):
            raise _in_doubt(name, where, f"is {value:g}, but a row can only weigh 0 or 1", "Use data.mix")
    for name in verdicts:
        del fields[name]
    return next((name for name, is_good in verdicts.items() if not is_good), None)


def of_another_split(fields: dict[str, Any], config: DataConfig) -> bool:
    """Whether a row of the training data says that it is for validation or testing."""
    named = fields.get("split")
    return is_training(config.split) and isinstance(named, str) and is_held_out(plain_name(named))


def refuse_unread_masks(unread: dict[str, Any], read: str, where: str, *, has_answer: bool) -> None:
    """Raises if a column says which tokens or steps to learn, and the row is not read as tokens."""
    names = [name for name in LOSS_MASKS if _is_filled(unread, name)]
    if "labels" in unread and re.search(r"-100\b|\b[Ff]alse\b" if has_answer else r"-100\b", str(unread["labels"])):
        names.append("labels")
    if names:
        raise _in_doubt(names[0], where, f"cannot mask column {read!r}", "Choose input_ids with data.column")


def media_among(fields: dict[str, Any]) -> str | None:
    """Returns a column with a picture or a sound. Only text is read, so an answer about it cannot be learnt."""
    return next((name for name in MEDIA if _is_filled(fields, name)), None)


def refuse_unread_prompts(unread: dict[str, Any], where: str, *, is_pair: bool) -> None:
    """Raises if an answer would be learnt without a part of its prompt."""
    of_a_pair = (*CONTEXTS, "history") if is_pair else ()
    for name in (*_FOR_THE_TEMPLATE, *SYSTEM_PROMPTS, *TOOLS, *of_a_pair):
        if _is_filled(unread, name):
            cause = "would not reach the model, though the answer may rest on it"
            raise _in_doubt(name, where, cause, "Put it into the prompt")


def _is_filled(fields: dict[str, Any], name: str) -> bool:
    return name in fields and fields[name] not in ([], {}, "[]", "{}")


def _as_scalar(value: Any) -> Any:
    """A CSV file holds its booleans and numbers as text."""
    if not isinstance(value, str):
        return value
    try:
        return float(value.replace(",", "."))
    except ValueError:
        return {"true": True, "false": False}.get(plain_name(value), value)


def _in_doubt(name: str, where: str, cause: str, remedy: str) -> DataError:
    return DataError(f"{where}: column {name!r} {cause}. {remedy}, or set data.ignore_columns=[{name}]")
