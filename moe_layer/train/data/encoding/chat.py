"""Renders a conversation, checks what the template made of it, and finds the assistant's turns in the result.

Every piece of a message gets a mark near its end. One rendering then shows which pieces reach the text, and where. A
turn starts where the prompt for it would end, and ends where the conversation up to it would: both are read off a
rendering of the turn's neighbours alone, from the same mark on, so the time is in proportion to the length.
"""

import bisect
import re
from collections import Counter
from itertools import zip_longest
from typing import Any, NamedTuple

from moe_layer.train.console import one_line
from moe_layer.train.data.config import DataError
from moe_layer.train.data.encoding.template import ANSWER, Span, Template
from moe_layer.train.data.reading.messages import Message

_OPEN, _CLOSE = "\ufdd1", "\ufdd2"  # noncharacters: Unicode keeps them for a program's own use
_MARK = re.compile(f"{_OPEN}\\d+{_CLOSE}")
_LAST_TAG = re.compile(r"(<[^<>]*>)?\s*$")
_BEGUN_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_LONGEST_TAG = 64
_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING, _BESIDE_CALLS, _TOOLS = "Pieces of reasoning", "Texts beside tool calls", "Lists of tools"


class Rendered(NamedTuple):
    text: str
    targets: list[Span]  # what the assistant writes, with the token that stops each turn
    dropped: Counter[str]  # what the template leaves out by design


class _Piece(NamedTuple):
    message: int
    kind: str
    droppable: bool = False


def render(
    template: Template, messages: list[Message], tools: list[Any] | None, eos: str | None, where: str
) -> Rendered:
    from jinja2 import TemplateError

    for message in messages:
        if (role := message["role"]) not in _ROLES and not template.mentions(role):
            raise DataError(
                f"{where}: the role {role!r:.40} is unknown, and its text would be left out of the loss. Write one of "
                f"{', '.join(_ROLES)}, or set data.chat_template to a template that has the role in quotes"
            )
    if not any(message["role"] == "assistant" for message in messages):
        roles = ", ".join(dict.fromkeys(repr(message["role"]) for message in messages))
        raise DataError(f"{where}: the conversation has no 'assistant' turn to learn from, only {roles}")
    try:
        return _Conversation(template, messages, tools, eos).render()
    except (TemplateError, TypeError, ValueError) as error:
        raise DataError(f"{where}: the chat template fails on this row: {one_line(error)}") from None


class _Conversation:
    def __init__(self, template: Template, messages: list[Message], tools: list[Any] | None, eos: str | None) -> None:
        self._template, self._tools, self._eos = template, tools, eos
        self._given = [template.with_reasoning_apart(message) for message in messages]
        self._pieces: dict[str, _Piece] = {}  # by mark
        self._messages = template.spelt([self._marked(*each) for each in enumerate(self._given)])
        self._text = template.text(self._messages, tools)
        self._place = {found[0]: found.start() for found in reversed(list(_MARK.finditer(self._text)))}  # the first
        self._last_mark = {
            self._pieces[m].message: m for m in sorted(self._place, key=self._place.__getitem__) if m in self._pieces
        }
        self._questions = [index for index, message in enumerate(messages) if message["role"] == "user"]

    def render(self) -> Rendered:
        dropped = self._dropped()
        turns = [index for index, message in enumerate(self._given) if message["role"] == "assistant"]
        plain = self._template.text(self._template.spelt(self._given), self._tools)
        if _MARK.sub("", self._text) != plain or self._place.keys() - self._pieces.keys():
            raise _lost(turns[0])
        if self._template.marks_its_turns:
            blocks = self._template.generation_blocks(self._messages, self._tools)
            spans = dict(zip(turns, blocks, strict=True)) if len(blocks) == len(turns) else None
            if spans is None and not all(self._given[turn].get("learn", True) for turn in turns):
                raise ValueError(
                    "it has no {% generation %} block for each answer, so none can be left out of the loss"
                )
            if spans is None:
                return Rendered(plain, self._without_marks(blocks), dropped)
        else:
            spans = {turn: (self._start(turn), self._end(turn)) for turn in turns}
            self._check_roles(spans)
        spans = dict(zip(spans, self._without_marks(list(spans.values())), strict=True))
        if self._template.is_open_ended and not self._template.marks_its_turns:
            plain, spans = self._with_stops(plain, spans)
        return Rendered(plain, [span for turn, span in spans.items() if self._given[turn].get("learn", True)], dropped)

    def _marked(self, index: int, message: Message) -> Message:
        def mark(kind: str, droppable: bool = False) -> str:
            self._pieces[name := f"{_OPEN}{len(self._pieces)}{_CLOSE}"] = _Piece(index, kind, droppable)
            return name

        def near_end(text: str, kind: str, droppable: bool = False) -> str:
            """Templates strip text, and test whether it ends in a tag."""
            end = len(text.rstrip())
            at = _LAST_TAG.search(text, max(end - _LONGEST_TAG, 1)).start() if end else len(text)  # type: ignore[union-attr]
            return text[:at] + mark(kind, droppable) + text[at:]

        marked, calls, role = dict(message), message.get("tool_calls", []), message["role"]
        thought, tag, text = (
            message["content"].rpartition("</think>") if role == "assistant" else ("", "", message["content"])
        )
        if thought.replace("<think>", "").strip():
            end = len(thought.rstrip())
            thought = thought[:end] + mark(_REASONING, True) + thought[end:]
        if calls and text.strip():
            text = near_end(text, _BESIDE_CALLS, True)
        elif not calls and (text.strip() or role != "system"):
            text = near_end(text, f"the {role!r} message")
        marked["content"] = thought + tag + text
        if message.get("reasoning", "").strip():
            marked["reasoning"] = near_end(message["reasoning"], _REASONING, True)
        if calls:
            marked["tool_calls"] = [self._marked_call(call, mark("a tool call")) for call in calls]
        return marked

    def _marked_call(self, call: dict[str, Any], mark: str) -> dict[str, Any]:
        """Marks the call's name, or its first argument if the template writes an id in place of the name."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if self._template.shows_names or not isinstance(arguments, dict):
            return call | {"function": {"name": name + mark, "arguments": arguments}}
        marked = {key + mark * (place == 0): value for place, (key, value) in enumerate(arguments.items())}
        return call | {"function": {"name": name, "arguments": marked}}

    def _dropped(self) -> Counter[str]:
        missing = [piece for mark, piece in self._pieces.items() if mark not in self._place]
        for piece in missing:
            if not piece.droppable:
                raise ValueError(
                    f"it leaves out {piece.kind} (message {piece.message + 1}). Set data.chat_template to a template "
                    "that writes it"
                )
        return Counter(
            [piece.kind for piece in missing] + [_TOOLS] * bool(self._tools and not self._template.shows_tools)
        )

    def _before(self, turn: int) -> list[Message]:
        """As few of the messages before a turn as make a valid conversation that ends as they do."""
        first = turn - 1
        while first > 0 and self._given[first]["role"] not in ("user", "assistant"):
            first -= 1
        asked = bisect.bisect_left(self._questions, turn)
        questions = self._questions[max(asked - 1, 0) : asked]
        system = [0] if turn and self._given[0]["role"] in ("system", "developer") else []
        return [self._messages[index] for index in sorted({*system, *questions, *range(max(first, 0), turn)})]

    def _agreement(self, mark: str | None, local: str, turn: int) -> tuple[int, bool]:
        """Up to where the text goes on from `mark` as `local` does, and whether that is all of `local`."""
        if mark is not None and mark not in local:
            raise _lost(turn)
        start, rest = (0, local) if mark is None else (self._place[mark], local[local.index(mark) :])
        pairs = enumerate(zip_longest(rest, self._text[start : start + len(rest)]))
        shared = next((index for index, (theirs, ours) in pairs if theirs != ours), len(rest))
        return start + shared, shared == len(rest)

    def _start(self, turn: int) -> int:
        """A prompt may end in something that finished turns lack, such as an opening <think>."""
        if turn == 0:  # transformers renders no empty conversation
            return self._agreement(None, self._template.text([ANSWER], self._tools), turn)[0]
        prompt = self._template.text(self._before(turn), self._tools, prompt=True)
        start, is_whole = self._agreement(self._last_mark.get(turn - 1), prompt, turn)
        begun = None if is_whole else _BEGUN_TAG.search(self._text, max(start - _LONGEST_TAG, 0), start)
        return begun.start() if begun else start  # <think> and <call> agree on a character that is the answer's

    def _end(self, turn: int) -> int:
        if turn == len(self._given) - 1:
            return len(self._text.rstrip())
        mark, local = (
            self._last_mark[turn],
            self._template.text([*self._before(turn), self._messages[turn]], self._tools),
        )
        end, is_whole = self._agreement(mark, local.rstrip(), turn)
        if is_whole:
            return end
        # A conversation's last turn ends in its own way: with another token, or with one more.
        closed = None
        for token in self._template.added_token.finditer(self._text, self._place[mark]):
            if token.end() > end:
                follows_closing = closed is not None and not self._text[closed : min(token.start(), end)].strip()
                return closed if closed is not None and follows_closing else token.end()
            closed = token.end()
            if token[0] == self._template.closing:
                return closed
        raise _lost(turn)

    def _check_roles(self, spans: dict[int, Span]) -> None:
        """Each turn holds all of its own pieces, and none of another message."""
        turns, starts = list(spans), [start for start, _ in spans.values()]
        for mark, place in self._place.items():
            nearest, own = turns[max(bisect.bisect_right(starts, place) - 1, 0)], self._pieces[mark].message
            holder = nearest if spans[nearest][0] <= place < spans[nearest][1] else None
            if holder != (own if own in spans else None):
                raise _lost(own)

    def _without_marks(self, spans: list[Span]) -> list[Span]:
        marks = list(_MARK.finditer(self._text))
        ends, removed = [mark.end() for mark in marks], [0]
        for mark in marks:
            removed.append(removed[-1] + len(mark[0]))
        return [
            (start - removed[bisect.bisect_right(ends, start)], end - removed[bisect.bisect_right(ends, end)])
            for start, end in spans
        ]

    def _with_stops(self, text: str, spans: dict[int, Span]) -> tuple[str, dict[int, Span]]:
        """Adds the next message's marker to each answer. Where none follows, one is written."""
        parts, stopped, at, added = [], {}, 0, 0
        for turn, (start, end) in spans.items():
            blank = len(gap := text[end : end + _LONGEST_TAG]) - len(gap.lstrip())
            if marker := self._template.added_token.match(text, end + blank):
                stopped[turn] = start + added, marker.end() + added
                continue
            following = "tool" if "tool_calls" in self._given[turn] else "user"
            if (stop := self._template.stop_before(following) or self._eos) is None:
                raise ValueError("nothing ends an answer, and the tokenizer has no end-of-text token to do so")
            parts += [text[at:end], stop]
            stopped[turn] = start + added, end + added + len(stop)
            at, added = end, added + len(stop)
        return "".join([*parts, text[at:]]), stopped


def _lost(message: int) -> ValueError:
    return ValueError(
        f"cannot tell where message {message + 1} lies in the result; set data.chat_template to a template that "
        "has {% generation %} and {% endgeneration %} around the assistant's turns"
    )
