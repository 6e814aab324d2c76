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
from moe_layer.train.data.documents import Document
from moe_layer.train.data.tokenizer import byte_tokenizer

TOKEN = np.dtype("<i4")
_CUT = "\ufdd0"  # a noncharacter: Unicode keeps it for a program's own use


class Encoder:
    """Text that spells a special token stays text: a row cannot end a document or open a turn by quoting one."""

    def __init__(self, tokenizer: Any) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = tokenizer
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
        chats = iter(self._conversations([d for d in documents if not isinstance(d.content, str)]))
        encoded = [next(texts if isinstance(document.content, str) else chats) for document in documents]
        for tokens in encoded:
            if len(tokens) and tokens[0] >= 0:
                tokens[0] = ~tokens[0]
        return encoded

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
        rendered = [chat.render(self._tokenizer, self._defused(document)) for document in documents]
        # The template writes the special tokens. A post-processor would also trim white space from the offsets.
        self._backend.encode_special_tokens, self._backend.post_processor = False, None
        parts = [part for text, _ in rendered for part in text.split(_CUT)]
        encodings = iter(self._backend.encode_batch(parts, add_special_tokens=False))
        encoded = []
        for document, (text, spans) in zip(documents, rendered, strict=True):
            ids, offsets, at = [], [], 0
            for part in text.split(_CUT):
                encoding = next(encodings)
                ids.append(np.array(encoding.ids, TOKEN))
                offsets.append(np.array(encoding.offsets, np.int64).reshape(-1, 2) + at)
                at += len(part) + len(_CUT)
            tokens, (starts, ends) = np.concatenate(ids), np.concatenate(offsets).T
            is_target = np.zeros(len(tokens), bool)
            for start, end in spans:
                is_target |= (starts < end) & (ends > start)
            if not is_target.any():
                raise DataError(f"{document.where}: the chat template writes nothing for the assistant's turns")
            encoded.append(np.where(is_target, tokens, ~tokens))
        return encoded

    def _defused(self, document: Document) -> Document:
        """Puts a cut inside each special token that the messages spell. Its two sides are tokenised apart."""

        def defuse(value: Any) -> Any:
            if isinstance(value, str):
                return self._special.sub(lambda found: found[0][0] + _CUT + found[0][1:], value)
            if isinstance(value, dict):
                return {key: defuse(item) for key, item in value.items()}
            return [defuse(item) for item in value] if isinstance(value, list) else value

        return document._replace(content=defuse(document.content), tools=defuse(document.tools))
