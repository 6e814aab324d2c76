"""Documents to tokens.

A token that is a target of the loss is stored as its id, and any other as `~id`, which is negative. A document's
first token is never a target, so no label reaches across a border.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from moe_layer.train.data.config import DataError
from moe_layer.train.data.encoding import chat, long_text
from moe_layer.train.data.encoding.template import Template
from moe_layer.train.data.notes import Notes
from moe_layer.train.data.reading.documents import Completion, Document, Tokens
from moe_layer.train.data.tokenizer import byte_tokenizer

TOKEN = np.dtype("<i4")
LONGEST_CONVERSATION = 1 << 21  # characters. Unlike a text, it is tokenised in one piece
_CUT = "\ufdd0"  # a noncharacter: Unicode keeps it for a program's own use
_OUR_KEYS = ("role", "content", "reasoning", "tool_calls", "learn")  # of a message


class Encoder:
    """Text that spells a marker stays text, so that a row cannot end a document or open a turn by quoting one.

    The markers are the special tokens that the chat template writes, or that have a job such as ending a text. Any
    other special token was added to be written in the data, and becomes its id.
    """

    def __init__(self, tokenizer: Any) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = tokenizer
        self._templates: dict[str, Template] = {}
        named = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
        sources = tokenizer.chat_template or []
        sources = [sources] if isinstance(sources, str) else [*dict(sources).values()]
        written = "".join(Template(tokenizer, source).own_text() for source in sources)

        # A copy, without the padding and truncation that transformers leaves set after its last call.
        definition = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        for token in definition["added_tokens"]:
            token["special"] &= token["content"] in named.values() or token["content"] in written
        markers = [token["content"] for token in definition["added_tokens"] if token["special"]]
        self._marker = re.compile("|".join(re.escape(marker) for marker in markers if len(marker) > 1) or "(?!)")
        self._backend = Tokenizer.from_str(json.dumps(definition))
        self._post_processor = self._backend.post_processor
        self._is_bytes = definition == json.loads(byte_tokenizer().backend_tokenizer.to_str())
        self.identity = hashlib.sha256(self._backend.to_str().encode()).hexdigest(), tokenizer.chat_template, named

    def encode(self, documents: Sequence[Document], notes: Notes) -> list[np.ndarray]:
        for document in documents:
            self._count_markers(document, notes)
        texts = iter(self._texts([d.content for d in documents if isinstance(d.content, str)]))
        chats = iter(self._conversations([d for d in documents if isinstance(d.content, list)], notes))
        encoded = []
        for content, *_ in documents:
            if isinstance(content, Tokens):
                tokens = np.where(True if content.is_target is None else content.is_target, content.ids, ~content.ids)
            else:
                tokens = (
                    self._completion(content)
                    if isinstance(content, Completion)
                    else next(texts if isinstance(content, str) else chats)
                )
            if len(tokens) and tokens[0] >= 0:
                tokens[0] = ~tokens[0]
            encoded.append(tokens.astype(TOKEN, copy=False))
        return encoded

    def stop_ids(self) -> list[int]:
        """Returns the ids of the tokens that end an answer."""
        stops = self._template(None).stop_tokens() if self._tokenizer.chat_template else []
        return self._tokenizer.convert_tokens_to_ids(stops)

    def prompt_ids(self, text: str, *, as_question: bool) -> list[int]:
        """Returns what a model is given to go on from: the start of a text, or a user's turn that awaits its answer."""
        if not as_question:
            (ids,) = self._texts([text])
            return (ids[:-1] if len(ids) > 1 and ids[-1] == self._tokenizer.eos_token_id else ids).tolist()
        prompt = self._template(None).text([{"role": "user", "content": self._defused(text)}], prompt=True)
        return [id for encoding in self._encode_rendered(prompt.split(_CUT)) for id in encoding.ids]

    def _count_markers(self, document: Document, notes: Notes) -> None:
        content = document.content
        if not isinstance(content, Tokens):
            text = (
                content
                if isinstance(content, str)
                else json.dumps([content, document.tools], ensure_ascii=False, default=str)
            )
            for marker, times in Counter(self._marker.findall(text)).items():
                notes.count(f"Times that the special token {marker} is quoted, and stays text", document.where, times)

    def _template(self, tools: list[Any] | None) -> Template:
        if (source := self._tokenizer.get_chat_template(tools=tools)) not in self._templates:
            self._templates[source] = Template(self._tokenizer, source)
        return self._templates[source]

    def _completion(self, pair: Completion) -> np.ndarray:
        """Tokenises the two as one text. A token across the border counts as the completion's."""
        whole, prompt = self._texts([pair.prompt + pair.completion, pair.prompt])
        shared = min(len(whole), len(prompt)) - 1  # without the end of the text
        border = next(iter(np.flatnonzero(whole[:shared] != prompt[:shared])), shared)
        return np.concatenate([~whole[:border], whole[border:]])

    def _rendered(self, document: Document, notes: Notes) -> chat.Rendered:
        if document.size > LONGEST_CONVERSATION:
            raise DataError(f"{document.where}: the conversation has more than {LONGEST_CONVERSATION:,} characters")
        if not self._tokenizer.chat_template:
            raise DataError(
                f"{document.where}: holds messages, but the tokenizer has no chat template; "
                "set data.chat_template to a Jinja file, or data.tokenizer to an instruction model's"
            )
        messages, tools = self._defused(document.content), self._defused(document.tools)
        template = self._template(tools)
        keys = dict.fromkeys(key for message in messages for key in message if key not in _OUR_KEYS)
        notes.name_unread(f"messages.{key}" for key in keys if not template.mentions(key))
        rendered = chat.render(template, messages, tools, self._tokenizer.eos_token, document.where)
        for what, count in rendered.dropped.items():
            notes.count(f"{what} that the chat template has left out", document.where, count)
        return rendered

    def _texts(self, texts: list[str]) -> list[np.ndarray]:
        rows: list[Any]
        if self._is_bytes:  # the same ids, a hundred times sooner
            rows = [np.frombuffer(text.encode(), np.uint8) for text in texts]
        else:
            self._backend.encode_special_tokens, self._backend.post_processor = True, self._post_processor
            short = iter(self._backend.encode_batch_fast([text for text in texts if len(text) <= 2 * long_text.PART]))
            rows = [
                next(short).ids if len(text) <= 2 * long_text.PART else long_text.encode_in_parts(self._backend, text)
                for text in texts
            ]
        end = self._tokenizer.eos_token_id
        rows = [np.asarray(ids, TOKEN) for ids in rows]
        return [ids if end is None or end in ids[-1:] else np.append(ids, TOKEN.type(end)) for ids in rows]

    def _encode_rendered(self, texts: list[str]) -> list[Any]:
        # The template writes the markers. A post-processor would also trim white space from the offsets.
        self._backend.encode_special_tokens, self._backend.post_processor = False, None
        return self._backend.encode_batch(texts, add_special_tokens=False)

    def _conversations(self, documents: list[Document], notes: Notes) -> list[np.ndarray]:
        rendered = [self._rendered(document, notes) for document in documents]
        encodings = iter(self._encode_rendered([part for text, *_ in rendered for part in text.split(_CUT)]))
        encoded = []
        for document, (text, spans, _) in zip(documents, rendered, strict=True):
            ids, offsets, at = [], [], 0
            for part in text.split(_CUT):
                encoding = next(encodings)
                ids.append(np.array(encoding.ids, TOKEN))
                offsets.append(np.array(encoding.offsets, np.int64).reshape(-1, 2) + at)
                at += len(part) + len(_CUT)
            tokens, (starts, ends) = np.concatenate(ids), np.concatenate(offsets).T
            is_target = np.zeros(len(tokens), bool)
            for start, end in spans:
                is_target[np.searchsorted(ends, start, "right") : np.searchsorted(starts, end)] = True
            if not is_target.any():
                raise DataError(f"{document.where}: the chat template writes nothing for the assistant's turns")
            encoded.append(np.where(is_target, tokens, ~tokens))
        return encoded

    def _defused(self, value: Any) -> Any:
        """Puts a cut inside each marker that the messages spell. Its two sides are tokenised apart."""
        if isinstance(value, str):
            return self._marker.sub(lambda found: found[0][0] + _CUT + found[0][1:], value)
        if isinstance(value, dict):
            return {key: self._defused(item) for key, item in value.items()}
        return [self._defused(item) for item in value] if isinstance(value, list) else value
