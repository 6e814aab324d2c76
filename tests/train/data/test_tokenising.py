"""Tokenising goes file by file, on several cores, and keeps what it has done."""

import multiprocessing
import os
import signal
import time

import psutil
import pytest

from moe_layer.train.data import DataError
from moe_layer.train.data.cache import store, tokenising
from moe_layer.train.data.encoding import encoder, long_text
from moe_layer.train.data.reading import datasets
from tests.train.data.samples import chat, sequences, texts, write_rows, write_texts
from tests.train.data.test_tokens import encode, merging_tokenizer


@pytest.fixture
def corpus(tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    for number in range(6):
        write_texts(folder / f"{number}.jsonl", 10, seed=number)
    return folder


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """Returns (file's name, process) for each file that any process has read since the last call."""
    log, open_file = tmp_path / "reads", datasets.open_file

    def logged(path, encoding):
        with open(log, "a") as file:
            print(path.name, os.getpid(), file=file)
        return open_file(path, encoding)

    def since():
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return sorted((name, int(process)) for name, process in map(str.split, lines))

    monkeypatch.setattr(datasets, "open_file", logged)
    return since


@pytest.fixture
def cores(monkeypatch):
    monkeypatch.setattr(tokenising, "_BATCH_CHARACTERS", 1000)
    return lambda count: monkeypatch.setattr(tokenising, "usable_cores", lambda: count)


def test_only_new_and_changed_files_are_tokenised(load, corpus, reads):
    load(corpus)
    reads()
    write_texts(corpus / "2b.jsonl", 5)
    write_texts(corpus / "4.jsonl", 11)
    load(corpus)
    assert [name for name, _ in reads()] == ["2b.jsonl", "4.jsonl"]


def test_many_small_files_share_shards_of_which_a_new_file_changes_one(load, corpus, reads, monkeypatch, tmp_path):
    for number in range(60):
        (corpus / f"{number:02}.txt").write_text(f"text {number}")
    apart = load(corpus).fingerprint
    monkeypatch.setattr(datasets, "_MOST_FILES_APART", 10)
    monkeypatch.setattr(datasets, "_FILES_IN_A_SHARD", 4)
    assert load(corpus, cache_dir=str(tmp_path / "other")).fingerprint == apart
    assert len(list(tmp_path.glob("other/*/tokens.bin"))) < 45
    reads()
    (corpus / "30b.txt").write_text("new")
    load(corpus, cache_dir=str(tmp_path / "other"))
    assert 1 <= len(reads()) < 60


def test_several_cores_give_what_one_does(load, corpus, cores, reads, tmp_path):
    write_rows(corpus / "3-large.jsonl", [{"messages": chat("Q", text), "id": 1} for text in texts(200)] + [""])
    results = []
    for count in (1, 2):
        cores(count)
        data = load(corpus, seq_len=128, cache_dir=str(tmp_path / f"cache-{count}"))
        results.append((data.fingerprint, data.summary, sequences(data.batch(1))))
        in_this_process = [name for name, process in reads() if process == os.getpid()]
    assert results[0] == results[1]
    assert in_this_process == ["3-large.jsonl"]  # whose batches were dealt out


def test_a_bad_row_is_named_by_a_worker_and_the_files_before_it_are_kept(load, corpus, cores, reads):
    cores(2)
    (corpus / "9.jsonl").write_text('"fine"\n{broken\n')
    with pytest.raises(DataError, match=r"9\.jsonl, line 2"):
        load(corpus)
    reads()
    write_texts(corpus / "9.jsonl", 3)
    load(corpus)
    assert [name for name, _ in reads()] == ["9.jsonl"]


def test_a_job_that_is_killed_leaves_no_worker_and_the_next_goes_on(load, corpus, cores, reads, tmp_path, monkeypatch):
    cores(2)
    write, stuck = tokenising._write, tmp_path / "stuck"

    def hang_on_the_last(task, *others, **more):
        if task.shard.name.endswith("5.jsonl") and not stuck.exists():
            stuck.touch()
            time.sleep(60)
        return write(task, *others, **more)

    monkeypatch.setattr(tokenising, "_write", hang_on_the_last)
    (job := multiprocessing.get_context("fork").Process(target=load, args=(corpus,))).start()
    while job.is_alive() and not (stuck.exists() and len(list(tmp_path.glob(".cache/v?-" + "?" * 24))) == 5):
        time.sleep(0.01)
    workers = psutil.Process(job.pid).children()
    os.kill(job.pid, signal.SIGKILL)
    job.join()
    reads()
    load(corpus)
    assert [name for name, _ in reads()] == ["5.jsonl"]
    _, left = psutil.wait_procs(workers, timeout=0.5)
    assert len(workers) == 1  # the job itself is the other
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in left)


def test_nodes_share_the_files_between_them(load, corpus, cores, reads, monkeypatch):
    cores(1)
    write, context = tokenising._write, multiprocessing.get_context("fork")
    both_have_one = context.Barrier(2)

    def in_step(*args):
        both_have_one.wait(20)
        return write(*args)

    def node(name):
        monkeypatch.setattr(store.socket, "gethostname", lambda: name)
        load(corpus)

    monkeypatch.setattr(tokenising, "_write", in_step)
    nodes = [context.Process(target=node, args=(name,)) for name in "ab"]
    for action in (context.Process.start, context.Process.join):
        list(map(action, nodes))
    assert [each.exitcode for each in nodes] == [0, 0]
    assert sorted(process for _, process in reads()) == sorted([each.pid for each in nodes] * 3)


@pytest.mark.parametrize("prefix_space", [False, True])
def test_a_long_text_is_tokenised_in_parts_with_the_same_result(monkeypatch, prefix_space):
    tokenizer, text = merging_tokenizer(), "yes or no, not again\nassistant  user é </s> " * 200 + "x" * 500
    tokenizer.backend_tokenizer.pre_tokenizer.add_prefix_space = prefix_space
    whole = encode(tokenizer, text)
    monkeypatch.setattr(long_text, "PART", 97)
    assert encode(tokenizer, text) == whole


def test_a_conversation_too_long_to_tokenise_is_refused(tokenizer, monkeypatch):
    monkeypatch.setattr(encoder, "LONGEST_CONVERSATION", 1000)
    with pytest.raises(DataError, match="line 4: the conversation has more than 1,000 characters"):
        encode(tokenizer, chat("Q", "A" * 1000))
