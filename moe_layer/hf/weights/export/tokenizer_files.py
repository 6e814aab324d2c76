"""Writes a tokenizer as its base's own files, with only what was changed. transformers would respell all of them."""

import json
import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from moe_layer.hf.weights.stored.configs import write_json
from moe_layer.hf.weights.stored.tensor_files import read_json

_FILES = {"tokenizer*", "tokenization_*.py", "special_tokens_map.json", "added_tokens.json", "chat_template.*"}
_FILES |= {"vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json", "additional_chat_templates"}
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_SETTINGS = (*_SPECIAL_TOKENS, "padding_side", "truncation_side", "model_max_length", "chat_template")


def stored_tokenizer(folder: Path) -> Any:
    """None if there is none. Asked outright, transformers may make up an empty tokenizer from the config."""
    if not any((folder / name).is_file() for name in ("tokenizer_config.json", "tokenizer.json")):
        return None
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def write_tokenizer(folder: Path, tokenizer: Any, base: Path | None) -> None:
    """`tokenizer` may be a processor, or None for the one in `base`, the folder that the model came from."""
    inner = getattr(tokenizer, "tokenizer", tokenizer) if _is_processor(tokenizer) else tokenizer
    changes = {} if tokenizer is None else _changes(inner, base)
    if changes is None or inner is not tokenizer:
        _remove_tokenizer(folder)
        tokenizer.save_pretrained(folder)
    if changes is None or base is None:
        return
    _remove_tokenizer(folder)
    for path in _tokenizer_files(base):
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, folder / path.name)
    if changes:
        _apply(folder, changes)


def _is_processor(tokenizer: Any) -> bool:
    return any(each.__name__ == "ProcessorMixin" for each in type(tokenizer).__mro__)


def _tokenizer_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if any(fnmatch(path.name, pattern) for pattern in _FILES)]


def _remove_tokenizer(folder: Path) -> None:
    for path in _tokenizer_files(folder):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _changes(tokenizer: Any, base: Path | None) -> dict[str, Any] | None:
    """The settings in which `tokenizer` differs from the base's. None if it is another tokenizer altogether."""
    try:
        original = None if base is None else stored_tokenizer(base)
    except (OSError, ValueError, ImportError):  # such as one that needs remote code
        return None
    if original is None or not hasattr(tokenizer, "get_vocab"):
        return None
    named = {getattr(each, key, None) for each in (tokenizer, original) for key in _SPECIAL_TOKENS}
    if _vocabulary(tokenizer, named) != _vocabulary(original, named):
        return None
    changes = {
        key: value for key in _SETTINGS if (value := getattr(tokenizer, key, None)) != getattr(original, key, None)
    }
    has_one_template = all(isinstance(each.chat_template, str | None) for each in (tokenizer, original))
    return changes if "chat_template" not in changes or (has_one_template and changes["chat_template"]) else None


def _vocabulary(tokenizer: Any, named: set[str | None]) -> Any:
    """All that decides how text becomes ids. The `named` special tokens are compared as settings."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    pipeline = {} if backend is None else json.loads(backend.to_str())
    stages = [pipeline.get(stage) for stage in ("normalizer", "pre_tokenizer", "model", "post_processor", "decoder")]
    added = {str(token) for token in tokenizer.added_tokens_decoder.values()}
    return tokenizer.get_vocab(), stages, added - named, set(tokenizer.all_special_tokens) - named


def _apply(folder: Path, changes: dict[str, Any]) -> None:
    """Changes each setting in every file that spells it."""
    main, template = folder / "tokenizer_config.json", folder / "chat_template.jinja"
    written = read_json(main) if main.is_file() else {}
    if "chat_template" in changes and (template.is_file() or "chat_template" not in written):
        template.write_text(changes["chat_template"], encoding="utf-8")
    write_json(
        main, written | {key: value for key, value in changes.items() if key != "chat_template" or key in written}
    )
    for path in (folder / "special_tokens_map.json", folder / "chat_template.json"):
        if path.is_file():
            fields = read_json(path)
            write_json(path, fields | {key: changes[key] for key in changes.keys() & fields.keys()})
