"""Loads a tokenizer, or builds the byte tokenizer, which needs no download."""

from pathlib import Path
from typing import Any

from moe_layer.train.console import one_line
from moe_layer.train.data.config import DataConfig, DataError

BYTES = "bytes"
_LARGEST_BYTE_VOCABULARY = 1024  # with special tokens and padding
_SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
# ChatML, with tools and reasoning in Qwen's tags. Unlike Qwen's own template, it keeps every turn's reasoning.
_CHATML = (
    "{% if tools %}<|im_start|>tools{{ '\\n' }}{{ tools | tojson }}<|im_end|>{{ '\\n' }}{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\\n' }}"
    "{% if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def load_tokenizer(config: DataConfig, *, default: str | None = None, trained: bool = False) -> Any:
    """Returns the transformers tokenizer that `data.tokenizer` names, or else `default`'s, or else the byte tokenizer.

    `default` is the model's folder or hub name. If its weights are `trained`, ids must mean what they meant to them.
    """
    name = config.tokenizer or default or BYTES
    tokenizer = byte_tokenizer() if name == BYTES else _pretrained(name)
    if trained and default is not None and name != default:
        _require_the_models_ids(tokenizer, name, default)
    if config.chat_template is not None:
        try:
            tokenizer.chat_template = Path(config.chat_template).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise DataError(f"data.chat_template must be a Jinja file in UTF-8: {one_line(error)}") from None
    return tokenizer


def byte_tokenizer() -> Any:
    """Ids 0 to 255 are the bytes of UTF-8. It is saved and loaded as any other tokenizer is, with no code of ours."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    # ByteLevel spells a printable byte as itself, and the others as the characters from 256 on, in order.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (character for character in alphabet if ord(character) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(_SPECIAL_TOKENS))
    end = _SPECIAL_TOKENS[0]
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=end, pad_token=end, chat_template=_CHATML, name_or_path=BYTES
    )


def require_named(tokenizer: Any, config: DataConfig, where: str) -> None:
    """Raises for ids that came with no tokenizer. The byte tokenizer, which would be exported, cannot read them."""
    if config.tokenizer is None and tokenizer.name_or_path == BYTES:
        raise DataError(f"{where}: holds token ids, so set data.tokenizer to the tokenizer that made them")


def _require_the_models_ids(tokenizer: Any, name: str, model: str) -> None:
    """Added tokens may differ, as they do between a base model and its instruction-tuned one."""
    from transformers import AutoConfig

    try:
        own = _pretrained(model)
    except DataError:  # without a tokenizer, only the size of its vocabulary says anything
        size = AutoConfig.from_pretrained(model, trust_remote_code=False).get_text_config().vocab_size
        if name == BYTES and size > _LARGEST_BYTE_VOCABULARY:
            raise DataError(
                f"data.tokenizer={BYTES} does not fit {model}, which was trained on a vocabulary of {size:,} tokens; "
                "name the tokenizer that it was trained with"
            ) from None
        return
    given, added = tokenizer.get_vocab(), own.get_added_vocab()
    if any(given.get(token) != id for token, id in own.get_vocab().items() if token not in added):
        raise DataError(
            f"data.tokenizer={name} gives other ids than the tokenizer that {model} was trained with. Set "
            "data.tokenizer=null, or, if the weights are meant for that tokenizer, save it in the model's folder"
        )


def _pretrained(name: str) -> Any:
    from transformers import AutoTokenizer

    advice = f"set data.tokenizer to a hub name, a folder or {BYTES}"
    try:
        tokenizer = AutoTokenizer.from_pretrained(str(Path(name).expanduser()), trust_remote_code=False)
    except Exception as error:  # the hub, the network and each backend have their own kinds
        raise DataError(f"cannot load a tokenizer from {name!r} ({advice}): {one_line(error)}") from error
    # For a folder with a model's config and no tokenizer files, transformers makes one with no vocabulary.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise DataError(f"{name!r} holds no tokenizer; {advice}")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise DataError(f"the tokenizer of {name!r} has no tokenizer.json; {advice}")
    return tokenizer
