"""What a run holds out, it never trains on, whatever happens to its data."""

import itertools
import random
import re

import numpy as np
import pytest

from moe_layer.train.data import opening
from tests.train.data.samples import chat, sequences, write_rows

MARK = re.compile(r"<\d+>")  # each stands in one document, or at one place of a long text


def marks(batches):
    rows = (ids for batch in batches for ids, _ in sequences(batch))
    return {mark for ids in rows for mark in MARK.findall(bytes(id for id in ids if id < 256).decode())}


def held_out(data):
    return marks(each.batch for each in data.held_out_sets().values())


def trained_on(data, first=1):
    """In steps that pass over every source at least once."""
    last = first + 2 * len(data.shares) * data.epoch_size // 8
    return marks(map(data.batch, range(first, last + 1))), last


def documents(numbers):
    return [f"<{n}> " + "".join(random.Random(n).choices("abcdef", k=n % 23)) for n in numbers]


def as_text(path, numbers):
    return write_rows(path.with_suffix(".jsonl"), documents(numbers))


def as_chats(path, numbers):
    return write_rows(path.with_suffix(".jsonl"), [chat("Q", text) for text in documents(numbers)])


def as_tokens(path, numbers):
    np.save(path.with_suffix(".npy"), [id for text in documents(numbers) for id in (*text.encode(), 256)])
    return path.with_suffix(".npy")


FIRST = range(300)
CHANGES = {
    "nothing": (FIRST, {}),
    "a row on top": ([999, *FIRST], {}),
    "rows removed": (FIRST[::2], {}),
    "reversed, and each twice": ([*reversed(FIRST)] * 2, {}),
    "another length": (FIRST, {"seq_len": 200}),
    "a larger share": (FIRST, {"eval_fraction": 0.5}),
    "more data and a larger share": (range(400), {"eval_fraction": 0.5}),
}
QUICK = [(as_text, change, False) for change in CHANGES] + [(as_chats, "nothing", False), (as_tokens, "nothing", True)]
CROSSED = itertools.product([as_text, as_chats, as_tokens], CHANGES, [False, True])


@pytest.mark.parametrize(
    ("write", "change", "into_a_mix"), [pytest.param(*c, marks=[] if c in QUICK else pytest.mark.slow) for c in CROSSED]
)
def test_no_document_is_on_both_sides_after_the_data_has_changed(load, tmp_path, write, change, into_a_mix):
    settings = {"seq_len": 128, "global_batch_size": 8, "eval_fraction": 0.1, "named": "bytes"}
    before = load(write(tmp_path / "first", FIRST), **settings)
    trained, step = trained_on(before)
    numbers, changed = CHANGES[change]
    source = {"path": str(write(tmp_path / "second", numbers))}
    if into_a_mix:  # beside a source that has the same documents, and holds out none of its own
        source = {"mix": {"a": source, "b": {"path": str(write(tmp_path / "copy", FIRST)), "eval_fraction": 0}}}
    after = load(**source, **settings | changed, saved=before.state(step))
    assert len(held_out(before)) > 10
    assert len(held_out(after)) > 5
    assert not held_out(after) & trained
    assert not (held_out(after) | (held_out(before) & set(MARK.findall(str(documents(numbers)))))) & (
        trained | trained_on(after, step + 1)[0]
    )


def test_a_long_text_file_has_passages_held_out_which_an_edit_does_not_move(load, tmp_path):
    text = " ".join(documents(range(5000)))
    settings = {"seq_len": 100_000, "global_batch_size": 1, "eval_fraction": 0.1}
    (path := tmp_path / "book.txt").write_text(text)
    before = load(path, **settings)
    path.write_text("A new first line\n" + text)
    after = load(path, **settings, saved=before.state(0))
    assert 0.02 < len(held_out(before)) / 5000 < 0.25
    edited = {f"<{n}>" for n in range(200)}  # the first passage, which is now another
    assert held_out(after) - edited == held_out(before) - edited
    assert not held_out(after) & marks([after.batch(1)])
    assert after.epoch_totals()[1] + after.held_out().targets == path.stat().st_size


def test_another_system_prompt_holds_out_the_same_conversations(load, tmp_path):
    def with_prompt(system):
        rows = [{"system": system, "messages": chat("Q", text)} for text in documents(FIRST)]
        return held_out(load(write_rows(tmp_path / f"{system}.jsonl", rows), seq_len=128, eval_fraction=0.1))

    assert with_prompt("Brief") == with_prompt("Long") != set()


def test_a_few_documents_still_have_one_held_out_and_it_stays(load, tmp_path):
    settings = {"global_batch_size": 1, "eval_fraction": 1e-6}
    before = load(as_text(tmp_path / "a", range(12)), **settings)
    after = load(as_text(tmp_path / "b", range(200)), **settings, saved=before.state(3))
    assert len(held_out(before)) == 1
    assert held_out(after) == held_out(before)
    assert not held_out(after) & marks(map(after.batch, range(4, 4 + after.epoch_size)))


def test_copies_of_the_held_out_files_documents_are_left_out_and_counted(load, tmp_path):
    eval_path = str(as_text(tmp_path / "held", range(295, 310)))
    data = load(as_text(tmp_path / "all", FIRST), eval_path=eval_path, seq_len=128, global_batch_size=8)
    assert not held_out(data) & trained_on(data)[0]
    assert "held out elsewhere: 5" in data.summary


@pytest.mark.parametrize("earlier", ["held out by position", "held nothing out"])
def test_weights_that_may_have_seen_every_document_get_no_held_out_loss(load, tmp_path, earlier):
    path = as_text(tmp_path / "a", FIRST)
    by_position = {"step": 5, "drawn": 20, "fingerprint": "of other tokens"}
    data = load(path, saved=by_position if earlier == "held out by position" else load(path, eval_fraction=0).state(5))
    assert data.held_out() is None
    assert "the weights have been trained on what would be" in data.summary


def test_a_new_run_on_trained_weights_starts_afresh_and_holds_out_nothing_that_they_saw(load, tmp_path):
    path = as_text(tmp_path / "a", FIRST)
    before = load(path, eval_fraction=0.1)
    after = load(path, eval_fraction=0.5, saved=before.state(9), resumes=False)
    assert (held_out(after), sequences(after.batch(1))) == (held_out(before), sequences(before.batch(1)))


def test_token_files_too_large_to_scan_hold_out_their_ends(load, tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "MOST_TOKENS_SCANNED", 0)
    settings = {"global_batch_size": 8, "eval_fraction": 0.1, "named": "bytes"}
    before = load(as_tokens(tmp_path / "b", FIRST), seq_len=128, **settings)
    as_tokens(tmp_path / "a", range(300, 500))
    after = load(tmp_path / "*.npy", seq_len=100, **settings, saved=before.state(0))
    assert {"<299>", "<499>"} <= held_out(after)
    assert not (held_out(before) | held_out(after)) & (trained_on(before)[0] | trained_on(after)[0])
    as_tokens(tmp_path / "b", FIRST[::-1])
    assert load(tmp_path / "*.npy", seq_len=100, **settings, saved=after.state(0)).held_out() is None
