"""`moe-layer preview`: a job's first sequences as the model will get them. It loads no weights."""

import argparse
import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

from moe_layer.core.checks import require_int
from moe_layer.train.commands.plan import add_settings_arguments, command_of
from moe_layer.train.data import Data, MicroBatch
from moe_layer.train.data.batch import IGNORED
from moe_layer.train.data.notes import counted, describe_epochs
from moe_layer.train.planning.resolve import resolve_for_reading
from moe_layer.train.run.request import find_start, request_of
from moe_layer.train.settings.config import TrainConfig

_OPEN, _CLOSE = "⟦", "⟧"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser)
    parser.add_argument("--rows", type=int, default=2, metavar="N", help="sequences to print (default: %(default)s)")
    parser.epilog = "example: moe-layer preview model=OWNER/NAME data.path=chats.jsonl"


def run(args: argparse.Namespace) -> None:
    require_int("--rows", args.rows, 0)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    command = command_of(args)
    request = request_of(command, find_start(command), None)
    job = resolve_for_reading(request)
    data = job.data  # its batches are single sequences
    assert data is not None
    for number in range(1, min(args.rows, data.epoch_size) + 1):
        (sequence,), (source,) = data.batch(number).micro_batches, data.sources_of(number)
        origin = f", from {source}" if data.is_mix else ""
        print(f"Sequence {number}{origin}: {sequence.tokens:,} tokens, {sequence.targets:,} targets")
        for document in _documents(sequence, job.tokenizer):
            print(f"--- document\n{document}")
        print()
    print(f"The loss covers what stands between {_OPEN} and {_CLOSE}.", *job.notes, f"Data: {data.summary}", sep="\n")
    print(*_amounts(data, request.config.train), sep="\n")


def _amounts(data: Data, train: TrainConfig) -> Iterator[str]:
    batch, totals = train.global_batch_size, data.epoch_totals()
    contents = "" if totals is None else f", {totals[0]:,} tokens and {totals[1]:,} targets,"
    yield (
        f"An epoch has {counted(data.epoch_size, 'sequence')}{contents} and takes "
        f"{counted(math.ceil(data.epoch_size / batch), 'step')} of {counted(batch, 'sequence')}"
    )
    if data.is_mix:
        steps = train.steps if train.epochs is None else math.ceil(data.steps_for(train.epochs) / batch)
        yield describe_epochs(data.source_epochs(steps * batch), steps)


def _documents(sequence: MicroBatch, tokenizer: Any) -> Iterator[str]:
    ids, labels = sequence.input_ids[0].tolist(), sequence.labels[0].tolist()
    for start, end in itertools.pairwise(sequence.cu_seqlens.tolist()):
        if start >= sequence.tokens:
            return  # padding
        tokens = [(ids[at], at > start and labels[at - 1] != IGNORED) for at in range(start, end)]
        if labels[end - 1] != IGNORED:  # this token is predicted, and lies beyond the sequence
            tokens.append((labels[end - 1], True))
        runs = [(learned, [id for id, _ in run]) for learned, run in itertools.groupby(tokens, lambda each: each[1])]
        texts = ((learned, tokenizer.decode(run)) for learned, run in runs)
        yield "".join(f"{_OPEN}{text}{_CLOSE}" if learned else text for learned, text in texts)
