"""Documents to tokens.

A token that is a target of the loss is stored as its id, and any other as `~id`, which is negative. A document's
first token is never a target, so no label reaches across a border.
"""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from moe_layer.train.data import chat
from moe_layer.train.data.config import DataError
from moe_layer.train.data.documents import Completion, Document, Tokens
from moe_layer.train.data.omissions import Omissions
from moe_layer.train.data.template import Template
from moe_layer.train.data.tokenizer import byte_tokenizer

TOKEN = np.dtype("<i4")
_CUT = "\ufdd0"  # a noncharacter: Unicode keeps it for a program's own use


class Encoder:
    """Text that spells a special token stays text: a row cannot end a document or open a turn by quoting one."""

    def __init__(self, tokenizer: Any) -> None:
        from tokenizers import Tokenizer

        self._tokenizer, self.dropped = tokenizer, Omissions()
        self._templates: dict[str, Template] = {}
        # A copy, because transformers leaves the padding and truncation of its last call set.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._post_processor = self._backend.post_processor
        definition = self._backend.to_str()
        self._is_bytes = definition == byte_tokenizer().backend_tokenizer.to_str()
        special = [token.content for token in self._backend.get_added_tokens_decoder().values() if token.special]
        self._special = re.compile("|".join(re.escape(token) for token in special if len(token) > 1) or "(?!)")
        self.identity = [
            hashlib.sha256(definition.encode()).hexdigest(),
            tokenizer.chat_template,
            {name: str(token) for name, token in tokenizer.special_tokens_map.items()},
        ]

    def encode(self, documents: Sequence[Document]) -> list[np.ndarray]:
        texts = iter(self._texts([d.content for d in documents if isinstance(d.content, str)]))
        chats = iter(self._conversations([d for d in documents if isinstance(d.content, list)]))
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
        """Of the tokens that end an answer."""
        stops = self._template(None).stop_tokens() if self._tokenizer.chat_template else []
        return self._tokenizer.convert_tokens_to_ids(stops)

    def _template(self, tools: list[Any] | None) -> Template:
        if (source := self._tokenizer.get_chat_template(tools=tools)) not in self._templates:
            self._templates[source] = Template(self._tokenizer, source)
        return self._templates[source]

    def _completion(self, pair: Completion) -> np.ndarray:
        """Tokenised as one text. A token across the border counts as the completion's."""
        whole, prompt = self._texts([pair.prompt + pair.completion, pair.prompt])
        shared = min(len(whole), len(prompt)) - 1  # without the end of the text
        border = next(iter(np.flatnonzero(whole[:shared] != prompt[:shared])), shared)
        return np.concatenate([~whole[:border], whole[border:]])

    def _rendered(self, document: Document) -> chat.Rendered:
        if not self._tokenizer.chat_template:
            raise DataError(
                f"{document.where}: holds messages, but the tokenizer has no chat template; "
                "set data.chat_template to a Jinja file, or data.tokenizer to an instruction model's"
            )
        messages, tools = self._defused(document.content), self._defused(document.tools)
        rendered = chat.render(self._template(tools), messages, tools, self._tokenizer.eos_token, document.where)
        for what, count in rendered.dropped.items():
            self.dropped.add(f"{what} that the chat template has", document.where, count)
        return rendered

    def _texts(self, texts: list[str]) -> list[np.ndarray]:
        rows: list[Any]
        if self._is_bytes:  # the same ids, a hundred times sooner
            rows = [np.frombuffer(text.encode(), np.uint8) for text in texts]
        else:
            self._backend.encode_special_tokens, self._backend.post_processor = True, self._post_processor
            rows = [encoding.ids for encoding in self._backend.encode_batch_fast(texts)]
        end = self._tokenizer.eos_token_id
        return [
            np.array(ids, TOKEN) if end is None or (len(ids) and ids[-1] == end) else np.append(ids, end).astype(TOKEN)
            for ids in rows
        ]

    def _conversations(self, documents: list[Document]) -> list[np.ndarray]:
        rendered = [self._rendered(document) for document in documents]
        # The template writes the special tokens. A post-processor would also trim white space from the offsets.
        self._backend.encode_special_tokens, self._backend.post_processor = False, None
        parts = [part for text, *_ in rendered for part in text.split(_CUT)]
        encodings = iter(self._backend.encode_batch(parts, add_special_tokens=False))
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
        """Puts a cut inside each special token that the messages spell. Its two sides are tokenised apart."""
        if isinstance(value, str):
            return self._special.sub(lambda found: found[0][0] + _CUT + found[0][1:], value)
        if isinstance(value, dict):
            return {key: self._defused(item) for key, item in value.items()}
        return [self._defused(item) for item in value] if isinstance(value, list) else value
