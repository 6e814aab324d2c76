"""A chat template, and how it wants things spelt. Templates do not declare that, so each is asked with probes."""

import itertools
import json
import re
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from moe_layer.train.data.reading.messages import REASONING_KEYS, Message

Span = tuple[int, int]  # of characters
PROBE = "\ue000"
QUESTION, ANSWER = {"role": "user", "content": "Question"}, {"role": "assistant", "content": PROBE}
_MARKS_ITS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
# Some templates write today's date. The same files must give the same tokens on another node, and after a resume.
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_FIXED_DATE = datetime(2025, 1, 1)
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
# transformers drops a key whose value is None, which is how DeepSeek's templates recognise a call.
_WITH_NULL_CONTENT = (
    "{% set restored = namespace(messages=[]) %}{% for message in messages %}"
    "{% set restored.messages = restored.messages + [dict({'content': none}, **message)] %}{% endfor %}"
    "{% set messages = restored.messages %}"
)
_TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": {"type": "object"}}}


class CallSpelling(NamedTuple):
    flat: bool = False  # the name and the arguments are not under "function"
    as_text: bool = False  # the arguments are JSON text
    null_content: bool = False  # beside a call, no text is None
    needs_ids: bool = False


class Template:
    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer = tokenizer
        self._source = _TODAY.sub(lambda call: json.dumps(_FIXED_DATE.strftime(call[2])), source)
        self.marks_its_turns = _MARKS_ITS_TURNS.search(source) is not None
        added = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
        self.added_token = re.compile("|".join(re.escape(token) for token in added if token.strip()) or "(?!)")

    def text(self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool = False) -> str:
        source = _WITH_NULL_CONTENT * any(message["content"] is None for message in messages) + self._source
        return self._tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, add_generation_prompt=prompt, chat_template=source
        )

    def generation_blocks(self, messages: list[Message], tools: list[Any] | None) -> list[Span]:
        from transformers.utils.chat_template_utils import render_jinja_template

        options = {"tools": tools, "chat_template": self._source, **self._tokenizer.special_tokens_map}
        return render_jinja_template(conversations=[messages], return_assistant_tokens_mask=True, **options)[1][0]

    def mentions(self, name: str) -> bool:
        """Whether the template spells this role, or this key of a message, and so may do something with it."""
        return re.search(rf"""['".]{re.escape(name)}\b""", self._source) is not None

    def own_text(self) -> str:
        """Returns the source and a rendering of each role, since a template may build a marker from a role's name."""
        system, developer, tool = ({"role": role, "content": "Text"} for role in ("system", "developer", "tool"))
        probes = ([QUESTION, ANSWER], [system, QUESTION], [developer, QUESTION], [QUESTION, ANSWER, tool])
        return "".join([self._source, *map(self._tried, probes)])

    def with_reasoning_apart(self, message: Message) -> Message:
        """Moves reasoning out of <think> tags, for a template that has a place for it and would not look there."""
        is_inline = message["role"] == "assistant" and "reasoning" not in message and "</think>" not in self._source
        if is_inline and (found := _INLINE_REASONING.match(message["content"])) and self.reasoning_key:
            return message | {"reasoning": found[1].strip(), "content": message["content"][found.end() :]}
        return message

    def spelt(self, messages: list[Message], calls: CallSpelling | None = None) -> list[Message]:
        numbers, unanswered, result = itertools.count(), list[str](), []
        for given in messages:
            message = {key: value for key, value in given.items() if key not in ("learn", "reasoning")}
            if "reasoning" in given and self.reasoning_key:
                message[self.reasoning_key] = given["reasoning"]
            if message["role"] == "developer" and not self.knows_developer:
                message["role"] = "system"
            if "tool_calls" in message:
                calls = calls or self.call_spelling
                message["tool_calls"] = [_spelt_call(call, calls, next(numbers)) for call in message["tool_calls"]]
                message["content"] = message["content"] or (None if calls.null_content else "")
                unanswered = [call["id"] for call in message["tool_calls"] if calls.needs_ids]
            elif message["role"] == "tool" and unanswered:
                message.setdefault("tool_call_id", unanswered.pop(0))
            result.append(message)
        return result

    @cached_property
    def reasoning_key(self) -> str | None:
        answers = {key: {"role": "assistant", "content": "Answer", key: PROBE} for key in REASONING_KEYS}
        return next((key for key, answer in answers.items() if PROBE in self._tried([QUESTION, answer])), None)

    @cached_property
    def knows_developer(self) -> bool:
        return PROBE in self._tried([{"role": "developer", "content": PROBE}, QUESTION])

    @cached_property
    def shows_tools(self) -> bool:
        return self._tried([QUESTION], [_TOOL]) != self._tried([QUESTION])

    @cached_property
    def call_spelling(self) -> CallSpelling:
        """The first spelling whose arguments come out as JSON: not as Python's repr, and not as a quoted string."""
        for spelling in itertools.starmap(CallSpelling, itertools.product((False, True), repeat=4)):
            text = self._tried(self.spelt([*_calling("f", PROBE), {"role": "tool", "content": "Result"}], spelling))
            if PROBE in text and "'key'" not in text and '\\"key' not in text:
                return spelling
        return CallSpelling()

    @cached_property
    def shows_names(self) -> bool:
        return PROBE in self._tried(self.spelt(_calling(PROBE, "value")))

    @cached_property
    def is_open_ended(self) -> bool:
        """Nothing closes an answer but the marker of the next message."""
        _, found, after = self._tried([QUESTION, ANSWER]).partition(PROBE)
        return bool(found) and not after.strip()

    @cached_property
    def closing(self) -> str | None:
        return self.stop_before(None)

    def stop_before(self, role: str | None) -> str | None:
        """The token that ends an answer which a message of `role` follows, or nothing."""
        following = [] if role is None else [{"role": role, "content": "Next"}]
        after = self._tried([QUESTION, ANSWER, *following]).partition(PROBE)[2].lstrip()
        return found[0] if (found := self.added_token.match(after)) else None

    def stop_tokens(self) -> list[str]:
        """Returns the tokens at which generation must stop, once a model has learned this template."""
        stops = [self.stop_before(role) for role in (("user", "tool") if self.is_open_ended else (None,))]
        return [stop for stop in dict.fromkeys(stops) if stop is not None]

    def _tried(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        from jinja2 import TemplateError

        try:
            return self.text(messages, tools)
        except (TemplateError, TypeError, ValueError):  # which is the answer to the probe
            return ""


def _calling(name: str, value: str) -> list[Message]:
    call = {"type": "function", "function": {"name": name, "arguments": {"key": value}}}
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]


def _spelt_call(call: dict[str, Any], spelling: CallSpelling, number: int) -> dict[str, Any]:
    function = dict(call["function"])
    if spelling.as_text:
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    if spelling.needs_ids:
        call = {"id": f"call{number:05d}"} | call  # Mistral's templates want nine letters and digits
    return (
        {**({"id": call["id"]} if "id" in call else {}), **function} if spelling.flat else call | {"function": function}
    )
