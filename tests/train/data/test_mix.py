import threading
from collections import Counter

import numpy as np
import pytest

from moe_layer.cli import main
from moe_layer.train.data import DataConfig, seq_len_for
from moe_layer.train.data.order import shares_of
from moe_layer.train.data.prefetch import Prefetcher
from tests.train.data.samples import chat, sequences, write_rows

WEIGHTS = {"a": 1, "b": 3, "c": 0.37, "d": 0}


@pytest.fixture
def mix(tmp_path):
    """Each document is one sequence, and starts with the name of its source."""
    sizes = {"a": 40, "b": 70, "c": 23, "d": 30}
    rows = {name: [f"{name}{n}".ljust(31) for n in range(size)] for name, size in sizes.items()}
    paths = {name: str(write_rows(tmp_path / f"{name}.jsonl", rows[name])) for name in sizes}
    return {name: {"path": paths[name], "weight": weight} for name, weight in WEIGHTS.items()}


def drawn(data, steps):
    return [bytes(ids[:-1]).decode().strip() for step in steps for ids, _ in sequences(data.batch(step))]


def test_any_thousand_sequences_have_each_sources_share(load, mix):
    data = load(mix=mix, global_batch_size=100, micro_batch_size=100)
    names = np.array([row[0] for row in drawn(data, range(1, 21))])
    assert names.tolist() == [name for step in range(1, 21) for name in data.sources_of(step)]
    for name, weight in WEIGHTS.items():
        in_windows = np.convolve(names == name, np.ones(1000), "valid") / 1000
        assert abs(in_windows - weight / sum(WEIGHTS.values())).max() < 0.01


@pytest.mark.parametrize("sources", [2, 3, 17, 200])
@pytest.mark.parametrize("start", [0, 10**11])
def test_each_draw_goes_to_one_source_and_none_strays_from_its_share(sources, start):
    weights = np.random.default_rng(sources).exponential(size=sources) ** 3
    counts = shares_of(np.arange(start, start + 3000), weights.tolist())
    assert (np.sort(np.diff(counts), axis=0) == np.eye(sources)[:, -1:]).all()
    assert abs(counts[:, 1000:] - counts[:, :-1000] - 1000 * (weights / weights.sum())[:, None]).max() < 5


def test_a_source_keeps_the_order_that_it_has_alone(load, mix):
    rows = drawn(load(mix=mix, global_batch_size=1), range(1, 161))
    alone = drawn(load(mix["b"]["path"], global_batch_size=1), range(1, 161))
    own = [row for row in rows if row[0] == "b"]
    assert own == alone[: len(own)]
    assert load(mix={"b": mix["b"], "gone": None}).fingerprint == load(mix["b"]["path"]).fingerprint


@pytest.mark.parametrize("readers", [1, 2, 4])
def test_the_batches_are_the_same_on_any_ranks_and_across_a_resume(load, mix, readers):
    whole = load(mix=mix, global_batch_size=8)
    saved = load(mix=mix, global_batch_size=8, saved=whole.state(3)).state(7)
    layout = {"global_batch_size": 8, "readers": readers, "saved": saved}
    ranks = [load(mix=dict(reversed(mix.items())), data_rank=rank, **layout) for rank in range(readers)]
    for step in (8, 9, 500):
        want, shares = whole.batch(step), [rank.batch(step) for rank in ranks]
        assert [row for turn in zip(*map(sequences, shares), strict=True) for row in turn] == sequences(want)
        assert {(share.tokens, share.targets) for share in shares} == {(want.tokens, want.targets)}
        assert ranks[0].source_epochs(step) == whole.source_epochs(step)


def test_no_rank_always_gets_the_same_source(load, mix):
    even = {name: mix[name] | {"weight": 1} for name in "ab"}
    names = Counter(row[0] for row in drawn(load(mix=even, global_batch_size=16, readers=2), range(1, 11)))
    assert 25 < names["a"] < 55


def test_when_the_mix_changes_each_source_goes_on_where_it_was(load, mix):
    """One source becomes a mix, leaves it, and comes back under another name and weight."""
    phases = [{"path": mix["b"]["path"]}, {"mix": mix}, {"mix": mix | {"b": None}}]
    phases.append({"mix": {"a": mix["a"], "e": mix["b"] | {"weight": 9}}})
    rows, saved = [], None
    for number, phase in enumerate(phases):
        data = load(**phase, global_batch_size=1, eval_fraction=0, saved=saved)
        rows += drawn(data, range(20 * number + 1, 20 * number + 21))
        saved = data.state(20 * number + 20)
    counts = Counter(row[0] for row in rows)
    assert len(set(rows)) == len(rows)
    assert data.source_epochs(80) == {"a": counts["a"] / 40, "e": counts["b"] / 70}
    assert Counter(row[0] for row in rows[60:]) == {"a": 2, "b": 18}


def test_one_epoch_on_new_data_is_one_pass_over_it_in_a_new_order(load, mix, tmp_path):
    before = load(mix["b"]["path"], eval_fraction=0)
    rows = [f"b{n}".ljust(31) for n in range(72)]
    after = load(write_rows(tmp_path / "more.jsonl", rows), eval_fraction=0, saved=before.state(5))
    assert (after.steps_for(1), after.epochs(23)) == (5 + 18, 1)
    assert sorted(drawn(after, range(6, 24))) == sorted(map(str.strip, rows))
    assert len(set(drawn(after, range(6, 11))) & set(drawn(before, range(1, 6)))) < 12


def test_each_source_has_its_own_options_and_its_own_held_out_set(load, mix, tmp_path):
    (table := tmp_path / "rows.dat").write_bytes("id;body\n1;é\n".encode("cp1252"))
    own = {"path": str(table), "eval_path": str(table.with_name("held.dat")), "format": "csv", "column": "body"}
    table.with_name("held.dat").write_text("body\nheld\n")
    data = load(mix=mix | {"c": own | {"encoding": "cp1252"}})
    first = {name: {chr(ids[0]) for ids, _ in sequences(each.batch)} for name, each in data.held_out_sets().items()}
    assert first == {"a": {"a"}, "b": {"b"}, "c": {"h"}, "d": {"d"}}
    assert f"\n  c, 20.00%: {table}: 1 document, 3 tokens" in data.summary


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"wieght": 2}, "no setting data.mix.a.wieght; did you mean weight"),
        ({"tokenizer": "x"}, "all sources share data.tokenizer"),
        ({"weight": -1}, "data.mix.a.weight must be"),
        ({"weight": "3,5"}, "data.mix.a.weight must be"),
        ({"weight": 0}, "weight of 0"),
        ({"path": None}, "data.mix.a has no data"),
        ({"path": "missing"}, "data.mix.a.path: nothing is at"),
        ({"document": "page"}, "data.mix.a.document must be one of"),
        ({"eval_fraction": "half"}, "data.mix.a.eval_fraction must be"),
    ],
)
def test_a_fault_in_a_source_names_that_sources_key(load, mix, source, message):
    with pytest.raises(ValueError, match=message):
        load(mix={"a": mix["a"] | source})


def test_a_path_beside_a_mix_is_refused(load, mix):
    with pytest.raises(ValueError, match=r"set data\.path=null"):
        load(mix["a"]["path"], mix=mix)


@pytest.mark.parametrize(
    ("answer", "at_most", "want"), [(95, 512, 128), (100, 512, 128), (101, 512, 256), (900, 300, 300)]
)
def test_a_sequence_is_long_enough_for_the_longest_conversation(tokenizer, mix, tmp_path, answer, at_most, want):
    rows = [chat("Q", "A"), chat("Question", "A" * answer), "plain text does not count" * 99]
    mix["chats"] = {"path": str(write_rows(tmp_path / "chats.jsonl", rows))}
    config = DataConfig(mix=mix, cache_dir=str(tmp_path / "cache"))
    assert seq_len_for(config, tokenizer, at_least=32, at_most=at_most) == want


def test_preview_shows_each_sources_share_and_epochs(mix, tmp_path, capsys):
    settings = [f"+data.mix.{name}.{key}={value}" for name in "ab" for key, value in mix[name].items()]
    settings += [f"data.cache_dir={tmp_path / 'cache'}", "data.eval_fraction=0", "train.seq_len=32", "train.steps=10"]
    assert main(["preview", *settings]) == 0
    output = capsys.readouterr().out
    assert all(part in output for part in ("Sequence 1, from b: ", "\n  a, 25.00%: ", "\n  b, 75.00%: "))
    assert output.endswith("Epochs of each source by step 10: a 1.00, b 1.71\n")
    with pytest.raises(SystemExit):
        main(["preview", *settings, "train.global_batch_size=0"])
    assert "train.global_batch_size must be" in capsys.readouterr().err


def test_the_next_batch_is_prepared_in_another_thread_and_its_error_waits_for_its_step():
    def batch(step):
        return 1 / (step - 3), threading.current_thread() is threading.main_thread()

    batches = Prefetcher(batch)
    batches.prepare(2)
    assert [batches.take(1), batches.take(2)] == [(-0.5, True), (-1, False)]
    batches.prepare(3)
    with pytest.raises(ZeroDivisionError):
        batches.take(3)
    batches.close()
