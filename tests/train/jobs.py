"""Runs the real job, from its command line, on forked ranks. The slow imports are here so that they are paid once."""

import contextlib
import functools
import gc
import importlib.util
import io
import json
import pydoc_data.topics
from typing import NamedTuple

import pytest
import torch
import transformers.models.qwen3_moe.modeling_qwen3_moe  # noqa: F401
import yaml

import moe_layer.train.job
from moe_layer.parallel.checkpoint.reader import CheckpointReader
from moe_layer.train import cli
from moe_layer.train.checkpoint.files import find_checkpoint
from moe_layer.train.settings.arguments import parse
from moe_layer.train.settings.command import Command
from moe_layer.train.settings.config import changed
from tests.ranks import Failure, run_ranks

HAS_DEEPSPEED = importlib.util.find_spec("deepspeed") is not None
if HAS_DEEPSPEED:
    import deepspeed.ops

    import moe_layer.deepspeed  # noqa: F401

    with contextlib.suppress(ImportError):  # what DeepSpeed would spend seconds on in every rank
        import deepspeed.runtime.zero.muon.muon_optimizer
    assert deepspeed.ops.__compatible_ops__

needs_deepspeed = pytest.mark.skipif(not HAS_DEEPSPEED, reason="needs DeepSpeed")
slow_deepspeed = [needs_deepspeed, pytest.mark.slow]
ENGINES = ["fsdp", pytest.param("deepspeed", marks=needs_deepspeed)]
ENGINES_IF_SLOW = ["fsdp", pytest.param("deepspeed", marks=slow_deepspeed)]  # where the engine matters little

SMALL_MODEL = (
    "model.config.hidden_size=32",
    "model.config.head_dim=8",
    "moe.intermediate_size=16",
    "moe.num_experts=4",
)
SHORT_RUN = (
    "moe=none",
    "parallel.rebalance_every=0",  # so that checkpoints of any layout hold the same tensors
    "train.steps=3",
    "train.seq_len=32",
    "train.global_batch_size=8",
    "train.micro_batch_size=2",
    "train.eval_every=0",
    "train.device=cpu",
    "data.document=line",  # so that rows hold several documents
    "data.eval_sequences=5",
    "optimizer.warmup_steps=2",
    "optimizer.schedule_steps=6",
)


class Outcome(NamedTuple):
    status: int
    output: str  # stdout and stderr
    found: object  # what `patch` collected


class Job:
    """One run folder, and the settings that its launches share."""

    def __init__(self, folder, *settings, model=SMALL_MODEL):
        self.folder = folder
        self.text = folder.parent / "text.txt"
        if not self.text.exists():
            self.text.write_text(pydoc_data.topics.topics["assignment"], encoding="utf-8")
        paths = (f"run.dir={folder}", f"data.path={self.text}", f"data.cache_dir={folder.parent / 'cache'}")
        self.settings = (*model, *SHORT_RUN, *paths, *settings)

    def launch(self, *settings, ranks=1, patch=None, device="cpu", hydra=False):
        """An `Outcome` or a `Failure` for each rank. `patch(found)` runs on each first, and may fill that list.

        Hydra takes as long as these jobs do, so only with `hydra=True` does each rank parse the command line.
        """
        arguments = [*self.settings, *settings]
        command = None if hydra else _quick_parse(arguments)
        return run_ranks(_main, ranks, arguments, command, patch, init_group=False, check=False, device=device)

    def run(self, *settings, **options):
        outcomes = self.launch(*settings, **options)
        assert all(isinstance(outcome, Outcome) and outcome.status == 0 for outcome in outcomes), outcomes
        return outcomes

    def error(self, *settings, **options):
        """The one line that the job printed as all its ranks failed."""
        outcomes = self.launch(*settings, **options)
        assert not any(isinstance(outcome, Failure) or outcome.status == 0 for outcome in outcomes), outcomes
        (line,) = [line for outcome in outcomes for line in outcome.output.splitlines() if line.startswith("error: ")]
        assert not any("Traceback" in outcome.output for outcome in outcomes)
        return line

    def metric(self, name):
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line).get(name) for line in lines]

    def config(self):
        """The settings of the latest launch, with its choices."""
        return yaml.safe_load((self.folder / "config.yaml").read_text())

    def checkpoints(self):
        return sorted(path.name for path in (self.folder / "checkpoints").iterdir())

    def tensors(self, step=None):
        """Every tensor of a checkpoint, whole."""
        folder = self.folder if step is None else self.folder / "checkpoints" / f"step-{step:08d}"
        reader = CheckpointReader(find_checkpoint(folder))
        whole = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in reader.tensors.items()}
        for key, entry in reader.tensors.items():
            for chunk in entry.chunks:
                region = tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
                whole[key][region] = reader.read_chunk(key, chunk)
        return whole

    def weights(self, step=None):
        return {key: tensor for key, tensor in self.tensors(step).items() if key.startswith("model.")}


_parse_once = functools.cache(parse)


def _quick_parse(arguments):
    settings = dict(argument.lstrip("+").split("=", 1) for argument in arguments)
    presets = _parse_once(tuple(f"{key}={value}" for key, value in settings.items() if "." not in key))
    values = {key: _value(value) for key, value in settings.items() if "." in key}
    return Command(changed(presets.config, values), (*presets.typed, *values), presets.presets)


def _value(text):
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return yaml.safe_load(text)


def _main(arguments, command, patch):
    gc.disable()  # in a forked process a collection copies every page
    found, output = [], io.StringIO()
    if command is not None:
        cli.parse = lambda _: command
    if patch is not None:
        patch(found)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = cli.main(arguments)
    return Outcome(status, output.getvalue(), found)
