"""Renders a conversation with the tokenizer's template, and finds the assistant's turns in the result."""

import json
import re
from datetime import datetime
from typing import Any

from moe_layer.train.console import one_line
from moe_layer.train.data.config import DataError
from moe_layer.train.data.documents import Document, Message

Span = tuple[int, int]  # of characters
_MARKS_ITS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
# Some templates write today's date. The same files must give the same tokens on another node, and after a resume.
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_FIXED_DATE = datetime(2025, 1, 1)
_PROBE = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "\ue000"}]


def render(tokenizer: Any, document: Document) -> tuple[str, list[Span]]:
    """The text, and the parts of it that the assistant writes, each with the token that ends its turn."""
    if not tokenizer.chat_template:
        raise DataError(
            f"{document.where}: holds messages, but the tokenizer has no chat template; "
            "set data.chat_template to a Jinja file, or data.tokenizer to an instruction model's"
        )
    from jinja2 import TemplateError

    assert isinstance(document.content, list)
    if not any(message["role"] == "assistant" for message in document.content):
        roles = ", ".join(dict.fromkeys(repr(message["role"]) for message in document.content))
        raise DataError(f"{document.where}: the conversation has no 'assistant' turn to learn from, only {roles}")
    try:
        return _Conversation(tokenizer, document.content, document.tools).render()
    except (TemplateError, TypeError, ValueError) as error:
        raise DataError(f"{document.where}: the chat template fails on this row: {one_line(error)}") from None


class _Conversation:
    def __init__(self, tokenizer: Any, messages: list[Message], tools: list[Any] | None) -> None:
        self._tokenizer, self._messages, self._tools = tokenizer, messages, tools
        template = tokenizer.get_chat_template(tools=tools)
        self._template = _TODAY.sub(lambda call: json.dumps(_FIXED_DATE.strftime(call[2])), template)

    def render(self) -> tuple[str, list[Span]]:
        if _MARKS_ITS_TURNS.search(self._template):
            return self._render_marked()
        text = self._text(self._messages)
        turns = [index for index, message in enumerate(self._messages) if message["role"] == "assistant"]
        return text, [self._span(text, turn) for turn in turns]

    def _text(self, messages: list[Message], prompt: bool = False) -> str:
        return self._tokenizer.apply_chat_template(
            messages, tools=self._tools, tokenize=False, add_generation_prompt=prompt, chat_template=self._template
        )

    def _render_marked(self) -> tuple[str, list[Span]]:
        from transformers.utils.chat_template_utils import render_jinja_template

        texts, spans = render_jinja_template(
            conversations=[self._messages],
            tools=self._tools,
            chat_template=self._template,
            return_assistant_tokens_mask=True,
            **self._tokenizer.special_tokens_map,
        )
        return texts[0], spans[0]

    def _span(self, text: str, turn: int) -> Span:
        """A turn starts where the prompt for it ends, and ends where the conversation up to it does."""
        through = self._text(self._messages[: turn + 1]).rstrip()
        start = self._start(text, turn)
        if text.startswith(through):
            return start, len(through)
        # Some templates write the last turn in its own way: Qwen3's keeps the reasoning only there.
        closing = self._closing()
        end = text.find(closing, start) if closing else -1
        if end < 0:
            raise self._lost(turn)
        return start, end + len(closing)

    def _start(self, text: str, turn: int) -> int:
        if turn == 0:  # transformers renders no empty conversation
            return _shared(text, self._text(_PROBE[1:]))
        before = self._messages[:turn]
        prompt = self._text(before, prompt=True)
        if text.startswith(prompt):
            return len(prompt)
        # The prompt may end in something that finished turns lack, such as an opening <think>.
        if _shared(text, prompt) >= _shared(prompt, self._text(before)):
            return _shared(text, prompt)
        # Or the turns before are written differently once another question follows. Change this one, and compare.
        changed = [*before, _PROBE[1], *self._messages[turn + 1 :]]
        if (start := _shared(text, self._text(changed))) == len(text):
            raise self._lost(turn)
        return start

    def _closing(self) -> str:
        """The first thing that the template writes after an answer."""
        after = self._text([*_PROBE, _PROBE[0]]).partition(_PROBE[1]["content"])[2].lstrip()
        added = [token for token in self._tokenizer.get_added_vocab() if after.startswith(token)]
        return max(added, key=len, default="")

    def _lost(self, turn: int) -> ValueError:
        return ValueError(
            f"cannot tell where message {turn + 1} lies in the result; set data.chat_template to a template that "
            "has {% generation %} and {% endgeneration %} around the assistant's turns"
        )


def _shared(one: str, other: str) -> int:
    """The length of the start that both have."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (mine, theirs) in pairs if mine != theirs), min(len(one), len(other)))
