import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from moe_layer.train.data import DataError, opening
from moe_layer.train.data.cache import passages
from tests.train.data.samples import sequences, texts, write_rows

DOCUMENTS = [[*text.encode(), 256] for text in texts(120)]


def joined(documents, dtype):
    return np.concatenate(documents).astype(dtype)


def megatron(path, documents, dtype="<u2", code=8):
    """Each document is two of Megatron's sequences, as when it was split into sentences."""
    lengths = np.array([part for ids in documents for part in (len(ids) // 2, len(ids) - len(ids) // 2)], "<i4")
    places = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    borders = np.arange(0, len(lengths) + 1, 2, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(borders))
    path.with_suffix(".idx").write_bytes(header + lengths.tobytes() + places.tobytes() + borders.tobytes())
    joined(documents, dtype).tofile(path.with_suffix(".bin"))


def llm_c(path, documents, dtype="<u2", magic=20240520):
    ids = joined(documents, dtype)
    path.with_suffix(".bin").write_bytes(struct.pack("<3i", magic, 1, len(ids)).ljust(1024, b"\0") + ids.tobytes())


WRITERS = {
    "megatron": (megatron, None),
    "megatron, int32": (lambda path, documents: megatron(path, documents, "<i4", 4), None),
    "llm.c": (llm_c, None),
    "llm.c, uint32": (lambda path, documents: llm_c(path, documents, "<u4", 20240801), None),
    "npy": (lambda path, documents: np.save(path.with_suffix(".npy"), joined(documents, ">i8")), None),
    "npy with no header": (lambda path, documents: joined(documents, "<u4").tofile(f"{path}.npy"), "uint32"),
    "bare": (lambda path, documents: joined(documents, "<u2").tofile(f"{path}.bin"), "uint16"),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tokens").mkdir()
    return tmp_path / "tokens"


def contents(data):
    batches = [data.batch(1), data.batch(2), *(each.batch for each in data.held_out_sets().values())]
    return [(sequences(b), b.tokens, b.targets, [m.position_ids.tolist() for m in b.micro_batches]) for b in batches]


@pytest.mark.parametrize("way", ["scanned", pytest.param("unpacked", marks=pytest.mark.slow), "too large to scan"])
@pytest.mark.parametrize("kind", WRITERS)
def test_token_files_give_the_batches_of_the_same_tokens_as_rows(load, tmp_path, folder, monkeypatch, kind, way):
    write, dtype = WRITERS[kind]
    write(folder / "a", DOCUMENTS[:70])
    write(folder / "b", DOCUMENTS[70:])
    settings = {"named": "bytes", "global_batch_size": 80, "micro_batch_size": 80, "pack": way != "unpacked"}
    settings["eval_fraction"] = 0 if way == "too large to scan" else 0.1
    monkeypatch.setattr(passages, "_BLOCK", 61)
    if way != "scanned":
        monkeypatch.setattr(opening, "MOST_TOKENS_SCANNED", 0)
    got = contents(data := load(folder, token_dtype=dtype, **settings))
    assert not any(file.stat().st_size for file in tmp_path.glob(".cache/*/tokens.bin"))
    assert "passed over" not in data.summary
    assert got == contents(load(write_rows(tmp_path / "a.jsonl", [{"input_ids": d} for d in DOCUMENTS]), **settings))


@pytest.mark.parametrize("name", ["a", "a.idx", "a.bin", "a.*"])
def test_megatrons_index_marks_documents_that_have_no_end_token(load, folder, name):
    megatron(folder / "a", [[1, 2, 3], [4, 5]])
    data = load(folder / name, named="bytes", seq_len=5, global_batch_size=1, eval_fraction=0)
    assert sequences(data.batch(1)) == [((1, 2, 3, 4, 5), (2, 3, -100, 5, -100))]


def cut_short(folder):
    megatron(folder / "a", DOCUMENTS)
    (folder / "a.bin").write_bytes((folder / "a.bin").read_bytes()[:-2])


def bare(dtype, content=lambda data: data):
    return lambda folder: (folder / "a.bin").write_bytes(content(joined(DOCUMENTS, dtype).tobytes()))


FAULTS = [
    (bare("<u2"), {"named": None, "token_dtype": "uint16"}, "set data.tokenizer to the tokenizer that made them"),
    (bare("<u2"), {}, "set data.token_dtype"),
    (bare("<u4"), {"token_dtype": "uint16"}, "wider than data.token_dtype=uint16"),
    (bare("<u2", lambda data: data[:400]), {"token_dtype": "uint32"}, "is not in the model's vocabulary"),
    (bare("<u2", lambda data: data + b"\0"), {"token_dtype": "uint16"}, "do not hold a whole number"),
    (bare("<u2", gzip.compress), {"token_dtype": "uint16"}, "is compressed"),
    (cut_short, {}, "stated tokens of uint16"),
    (lambda folder: np.save(folder / "a.npy", [1, 2, 999, 256]), {}, "token 3: id 999 is not in the model's"),
    (lambda folder: np.save(folder / "a.npy", [1, -100, 256]), {}, "token 2: id -100"),
    (lambda folder: np.save(folder / "a.npy", np.ones((4, 4), int)), {}, "in one dimension"),
    (lambda folder: np.save(folder / "a.npy", np.ones(4)), {}, "must hold integers"),
    (lambda folder: np.save(folder / "a.npy", np.array([[1], [2, 3]], object)), {}, "cannot be read as an array"),
]


@pytest.mark.parametrize("most_scanned", [0, 10**9])
@pytest.mark.parametrize(("write", "settings", "message"), FAULTS, ids=[case[2] for case in FAULTS])
def test_a_fault_is_one_line_that_names_the_file(load, folder, monkeypatch, write, settings, message, most_scanned):
    monkeypatch.setattr(opening, "MOST_TOKENS_SCANNED", most_scanned)
    write(folder)
    with pytest.raises(DataError, match=rf"tokens/a\.\w+[:,] .*{message}"):
        load(folder, **{"named": "bytes", "vocab_size": 259} | settings)


def test_a_hundred_billion_tokens_are_not_read_to_make_a_batch(load, folder):
    with open(folder / "a.bin", "wb") as file:
        file.truncate(2 * 10**11)
    tracemalloc.start()
    try:
        data = load(folder, token_dtype="uint16", named="bytes", seq_len=4096, eval_sequences=4)
        assert (data.batch(10**6).tokens, data.held_out().tokens) == (4 * 4096, 4 * 4096)
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()
    assert data.epoch_size == pytest.approx(0.98 * 10**11 / 4096)
