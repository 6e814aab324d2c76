"""`moe-layer preview`: the rows of a job's first step as the model will get them. It loads no weights."""

import argparse
import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

from moe_layer.core.checks import require_int
from moe_layer.train.commands.plan import parsed_settings
from moe_layer.train.data import Data, MicroBatch, load_tokenizer
from moe_layer.train.data.batch import IGNORED
from moe_layer.train.job import choose_packing
from moe_layer.train.models.source import files_of, new_model

_OPEN, _CLOSE = "⟦", "⟧"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="the trainer's settings")
    parser.add_argument("--rows", type=int, default=2, metavar="N", help="to print (default: %(default)s)")
    parser.add_argument("--config-dir", help="a folder with presets of your own")
    parser.epilog = "example: moe-layer preview model=OWNER/NAME data.path=chats.jsonl"


def run(args: argparse.Namespace) -> None:
    require_int("--rows", args.rows, 0)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    config = parsed_settings(args)
    train, tokenizer = config.train, load_tokenizer(config.data, default=files_of(config.model))
    source = new_model(config, tokenizer)
    notes, vocabulary = choose_packing(config, source), source.config.get_text_config().vocab_size
    sizes = {"seq_len": train.seq_len, "global_batch_size": 1, "micro_batch_size": 1}
    data = Data(config.data, tokenizer, **sizes, seed=train.seed, vocab_size=vocabulary)
    for number in range(1, min(args.rows, data.epoch_size) + 1):
        (row,) = data.batch(number).micro_batches
        print(f"Row {number}: {row.tokens:,} tokens, {row.targets:,} targets")
        for document in _documents(row, tokenizer):
            print(f"--- document\n{document}")
        print()
    tokens, targets = data.epoch_totals()
    steps = math.ceil(data.epoch_size / train.global_batch_size)
    print(f"The loss covers what stands between {_OPEN} and {_CLOSE}.", *notes, f"Data: {data.summary}", sep="\n")
    print(
        f"An epoch has {data.epoch_size:,} rows, {tokens:,} tokens and {targets:,} targets, and takes {steps:,} "
        f"step{'s' * (steps > 1)} of {train.global_batch_size:,} rows"
    )


def _documents(row: MicroBatch, tokenizer: Any) -> Iterator[str]:
    ids, labels = row.input_ids[0].tolist(), row.labels[0].tolist()
    for start, end in itertools.pairwise(row.cu_seqlens.tolist()):
        if start >= row.tokens:
            return  # padding
        tokens = [(ids[at], at > start and labels[at - 1] != IGNORED) for at in range(start, end)]
        tokens += [(labels[end - 1], True)] * (labels[end - 1] != IGNORED)  # it is predicted, and lies beyond the row
        runs = [(learned, [id for id, _ in run]) for learned, run in itertools.groupby(tokens, lambda each: each[1])]
        yield "".join(f"{_OPEN * learned}{tokenizer.decode(run)}{_CLOSE * learned}" for learned, run in runs)
