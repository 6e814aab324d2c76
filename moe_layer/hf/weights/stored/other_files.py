"""Which of a published model's files an export carries over: all but its weights, and the state of its training."""

import shutil
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

# Names at the top of a model's folder, of files or of folders.
_WEIGHTS = {"model*.safetensors*", "pytorch_model*", "tf_model*", "flax_model*", "adapter*", "*.gguf", "*.onnx*"}
_WEIGHTS |= {"consolidated*", "params.json", "original", "metal", "onnx", "openvino", "hf_quant_config.json"}
_TRAINING = {"checkpoint-*", "global_step*", "moe_layer_state", "runs", "wandb", "latest", "zero_to_fp32.py"}
_TRAINING |= {"optimizer*", "scheduler.pt", "scaler.pt", "rng_state*", "trainer_state.json", "training_args.bin"}
_STALE = ("SHA256SUMS",)  # it vouches for the base's weights


def is_carried(name: str) -> bool:
    """Whether the file at this path within a model's folder belongs in an export of the model."""
    parts = PurePosixPath(name).parts
    is_hidden = any(part.startswith((".", "__pycache__")) for part in parts)
    return not is_hidden and not any(fnmatch(parts[0], pattern) for pattern in (*_WEIGHTS, *_TRAINING, *_STALE))


def copy_other_files(base: Path, weight_files: set[str], to: Path) -> None:
    """Copies the tokenizer, the processor, the licence, the model's own code and whatever else `base` has."""
    for path in _files_of(base, to):
        name = path.relative_to(base).as_posix()
        if name not in weight_files and is_carried(name):
            (to / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, to / name)


def _files_of(folder: Path, output: Path) -> Iterator[Path]:
    """A folder on the user's disk may also hold their runs and exports, which are no part of the model."""
    for path in sorted(folder.iterdir()):
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink() and not output.resolve().is_relative_to(path.resolve()):
            is_output = any((path / name).exists() for name in ("metrics.jsonl", "generation_config.json"))
            if is_carried(path.name) and not is_output:
                yield from _files_of(path, output)
