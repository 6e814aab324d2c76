import errno
import fcntl
import json
import os
import signal
import time
import tracemalloc
from pathlib import Path

import pytest
import torch.distributed as dist
from transformers import PreTrainedTokenizerFast  # noqa: F401  (once for all ranks, before they fork)

from moe_layer.train.data import Data, DataConfig, DataError
from moe_layer.train.data.cache import store, tokenising
from moe_layer.train.data.encoding.encoder import Encoder
from moe_layer.train.data.tokenizer import byte_tokenizer
from tests.ranks import run_ranks
from tests.train.data.samples import chat, sequences, write_rows, write_texts


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    """What these tests count would otherwise happen in other processes."""
    monkeypatch.setattr(tokenising, "usable_cores", lambda: 1)


@pytest.fixture
def builds(monkeypatch):
    """Grows by one whenever a shard is tokenised."""
    calls, write = [], tokenising._write
    monkeypatch.setattr(tokenising, "_write", lambda *args, **more: calls.append(1) or write(*args, **more))
    return calls


def test_data_is_tokenised_once_for_every_length_seed_and_split(load, tmp_path, builds):
    path = write_texts(tmp_path / "a.jsonl")
    for settings in ({}, {}, {"seq_len": 16}, {"seed": 3}, {"eval_fraction": 0.3}):
        load(path, **settings, tokenizer=byte_tokenizer())
    assert len(builds) == 1


def test_an_edit_is_noticed_even_if_it_keeps_the_size_and_the_time(load, tmp_path):
    path = write_texts(tmp_path / "a.jsonl")
    before, stat = load(path).fingerprint, path.stat()
    time.sleep(0.02)  # a tick of the file system's clock
    path.write_text(path.read_text().replace("a", "z"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert load(path).fingerprint != before


def test_everything_that_changes_the_tokens_changes_the_fingerprint(load, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"messages": chat("q", "a" * 200), "text": "b" * 200}])
    (tmp_path / "b.txt").write_text("é\n" * 100)
    template, end, larger = byte_tokenizer(), byte_tokenizer(), byte_tokenizer()
    template.chat_template = "Intro " + template.chat_template
    end.eos_token = "<|im_end|>"
    larger.add_tokens(["aaaa"])
    changes = [{}, {"column": "text"}, {"document": "line"}, {"encoding": "latin-1"}, {"seq_len": 16}]
    changes += [{"tokenizer": tokenizer} for tokenizer in (template, end, larger)]
    fingerprints = [load(tmp_path, **change).fingerprint for change in changes]
    write_texts(tmp_path / "c.jsonl")
    assert len({*fingerprints, load(tmp_path).fingerprint}) == len(changes) + 1


def test_the_fingerprint_survives_a_move(load, tmp_path):
    path = write_texts(tmp_path / "a.jsonl")
    assert load(path).fingerprint == load(path.rename(tmp_path / "b.jsonl")).fingerprint


@pytest.mark.parametrize("name", ["tokens.bin", "facts.json", "sequences-32-*/pieces.bin"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 16)], ids=["deleted", "cut"])
def test_a_damaged_cache_is_built_again(load, tmp_path, name, damage):
    path = write_texts(tmp_path / "a.jsonl")
    expected = sequences(load(path).batch(1))
    for file in (files := list((tmp_path / ".cache").glob(f"*/{name}"))):
        damage(file)
    assert files
    assert sequences(load(path).batch(1)) == expected


def test_a_cache_in_another_format_is_not_read(load, tmp_path, builds):
    load(path := write_texts(tmp_path / "a.jsonl"))
    facts = next((tmp_path / ".cache").glob("*/tokens.bin")).with_name("facts.json")
    facts.write_text(json.dumps({**json.loads(facts.read_text()), "format_version": 99}))
    load(path)
    assert len(builds) == 2


def test_a_file_that_grows_while_it_is_read_is_not_cached(load, tmp_path, monkeypatch):
    path, encode = write_texts(tmp_path / "a.jsonl"), Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *args: write_texts(path, 61) and encode(*args))
    with pytest.raises(DataError, match="changed while it was being read"):
        load(path)
    assert not [entry for entry in (tmp_path / ".cache").iterdir() if entry.is_dir()]


def test_a_cache_that_cannot_be_written_names_the_setting(load, tmp_path):
    path = write_texts(tmp_path / "a.jsonl")
    with pytest.raises(DataError, match=r"cannot write the token cache .* data\.cache_dir"):
        load(path, cache_dir=str(path / "cache"))


def race(folder, first_dies):
    """Whether this process tokenised, and what it then read."""
    built, encode = [], Encoder.encode

    def slow_encode(*args):
        time.sleep(0.2)
        if first_dies and not (folder / "died").exists():
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        built.append(True)
        return encode(*args)

    Encoder.encode = slow_encode
    config, tokenizer = DataConfig(path=str(folder / "a.jsonl"), cache_dir=str(folder / ".cache")), byte_tokenizer()
    dist.barrier()
    data = Data(config, tokenizer, seq_len=32, global_batch_size=4, micro_batch_size=1)
    return bool(built), sequences(data.batch(1))


@pytest.mark.parametrize("first_dies", [False, True])
def test_of_processes_that_start_together_one_tokenises(load, tmp_path, first_dies):
    expected = sequences(load(write_texts(tmp_path / "a.jsonl"), cache_dir=str(tmp_path / ".alone")).batch(1))
    results = run_ranks(race, 3, tmp_path, first_dies, check=not first_dies)
    survivors = [result for result in results if type(result) is tuple]
    assert len(survivors) == 3 - first_dies
    assert sum(built for built, _ in survivors) == 1
    assert all(batch == expected for _, batch in survivors)


WRITERS = {
    "a.txt": lambda rows: "\n".join(rows),
    "a.jsonl": lambda rows: "\n".join(json.dumps({"text": row}) for row in rows),
    "a.json": lambda rows: json.dumps([{"text": row} for row in rows]),
    "a.csv": lambda rows: "\n".join(["text", *rows]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_memory_is_flat_at_ten_times_the_data(load, tmp_path, monkeypatch, name):
    monkeypatch.setattr(tokenising, "_BATCH_CHARACTERS", 1 << 16)

    def peak(rows):
        (tmp_path / name).write_text(WRITERS[name](["word " * 800] * rows))
        tracemalloc.start()
        try:
            load(tmp_path / name, seq_len=4096).batch(1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(200)
    assert peak(2000) < 1.2 * small


LONG = "word " * 200
ASKED, ANSWERED = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
LONG_PARTS = {
    "content": {"messages": [ASKED, ANSWERED | {"content": LONG}]},
    "reasoning": {"messages": [ASKED, ANSWERED | {"reasoning": LONG}]},
    "call": {"messages": [ASKED, ANSWERED | {"tool_calls": [{"name": "save", "arguments": {"text": LONG}}]}]},
    "tools": {"messages": [ASKED, ANSWERED], "tools": [{"name": "save", "description": LONG}]},
    "prompt": {"prompt": LONG, "completion": "A"},
    "tokens": {"input_ids": [1] * len(LONG)},
}


@pytest.mark.parametrize("row", LONG_PARTS.values(), ids=LONG_PARTS)
def test_few_rows_are_encoded_at_once_whichever_part_of_them_is_long(load, tmp_path, monkeypatch, row):
    monkeypatch.setattr(tokenising, "_BATCH_CHARACTERS", 4 * len(LONG))
    at_once, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda e, rows, n: at_once.append(len(rows)) or encode(e, rows, n))
    load(write_rows(tmp_path / "a.jsonl", [row] * 12), seq_len=2048, eval_fraction=0, named="bytes")
    assert (sum(at_once), max(at_once)) == (12, 4)


@pytest.mark.parametrize("name", ["tokens.bin", "sequences-32-*/pieces.bin", "sequences-32-*/sequences.bin"])
def test_one_flipped_bit_is_named_and_the_next_start_builds_the_cache_again(load, tmp_path, name):
    path = write_texts(tmp_path / "a.jsonl")
    want = sequences(load(path).batch(1))
    for file in (tmp_path / ".cache").glob(f"*/{name}"):
        file.write_bytes(bytes([file.read_bytes()[0] ^ 1]) + file.read_bytes()[1:])
    with pytest.raises(DataError, match=f"damaged: .*{Path(name).name}"):
        load(path).batch(1)
    assert sequences(load(path).batch(1)) == want


def test_without_flock_the_cache_says_so(load, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with pytest.raises(DataError, match="a file system with flock"):
        load(write_texts(tmp_path / "a.jsonl"))


def test_nodes_whose_locks_are_their_own_publish_one_whole_folder(tmp_path, monkeypatch):
    def build(content, meanwhile):
        def write(draft):
            (draft / "a.bin").write_bytes(content)
            meanwhile()
            return {"content": content.decode()}

        return store._build(tmp_path / "entry", write)

    def another_node():
        monkeypatch.setattr(store.socket, "gethostname", lambda: "another")
        build(b"theirs", lambda: None)

    assert build(b"ours", another_node)["content"] == (tmp_path / "entry/a.bin").read_text() == "theirs"
    assert [path.name for path in tmp_path.iterdir()] == ["entry"]
