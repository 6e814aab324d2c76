"""Makes the compilers' disk caches serve a later run what this version of the package compiled, and nothing else."""

import hashlib
import os
from pathlib import Path

import torch

from moe_layer.core.private_api import private_api_of

_PACKAGE = Path(__file__).parents[1]


def key_by_our_source() -> None:
    """torch knows a custom op only by its name, but caches what it traced of the op's backward and result shapes."""
    source = b"".join(file.read_bytes() for file in sorted(_PACKAGE.rglob("*.py")))
    ours = f"moe_layer-{hashlib.sha256(source).hexdigest()[:16]}"
    config = torch.compiler.config
    tag = config.cache_key_tag = config.cache_key_tag.removesuffix(ours) + ours  # A parent process may have added it.
    # Inductor's workers store their choice of tiles under the tag that they inherit.
    os.environ["TORCH_COMPILE_CACHE_KEY_TAG"] = tag
    # Newer torch keeps a setting for the thread that made it, and a job may train in another.
    with private_api_of("torch"):
        config._config["cache_key_tag"].env_value_default = tag  # type: ignore[attr-defined]


def settle_assembler() -> None:
    """Some builds of torch bring a ptxas, to which Inductor switches Triton only once it has something to compile.

    Triton's cache keys name the assembler, so a second run would otherwise find none of the first one's kernels.
    """
    if (ptxas := Path(torch.__file__).parent / "bin" / "ptxas").exists():
        os.environ.setdefault("TRITON_PTXAS_PATH", str(ptxas))
