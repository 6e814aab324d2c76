import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from moe_layer.train.data import DataError
from moe_layer.train.data.order import shuffled
from tests.train.data.samples import IGNORED, chat, sequences, texts, write_rows, write_texts

END = 256


@pytest.fixture
def text_file(tmp_path):
    return write_texts(tmp_path / "text.jsonl")


@pytest.fixture
def chat_file(tmp_path):
    rng = random.Random(0)
    rows = [chat("q" * rng.randint(1, 30), f"{n}" + "A" * rng.randint(0, 20)) for n in range(200)]
    return write_rows(tmp_path / "chat.jsonl", rows)


def epoch(data, number=0):
    """For a global batch of one sequence."""
    size = round(1 / data.epochs(1))
    return [row for step in range(number * size, (number + 1) * size) for row in sequences(data.batch(step + 1))]


def pieces(micro):
    borders = micro.cu_seqlens.tolist()
    real = torch.ones(borders[-1], dtype=torch.bool) if micro.mask is None else micro.mask.flatten()
    return [slice(start, end) for start, end in itertools.pairwise(borders) if real[start]]


@pytest.mark.parametrize("seq_len", [1, 7, 32, 200])
def test_an_epoch_and_the_held_out_set_hold_each_next_token_once(load, tmp_path, seq_len):
    data = load(write_texts(tmp_path / "a.jsonl", 20), seq_len=seq_len, global_batch_size=1, eval_fraction=0.1)
    rows = epoch(data) + sequences(data.held_out())
    seen = Counter(pair for row in rows for pair in zip(*row, strict=True) if pair[1] != IGNORED)
    assert seen == Counter(pair for text in texts(20) for pair in itertools.pairwise([*text.encode(), END]))


def test_positions_and_borders_restart_where_a_document_does(load, text_file):
    for micro in load(text_file, global_batch_size=48, micro_batch_size=4).batch(1).micro_batches:
        starts = torch.ones_like(micro.input_ids, dtype=torch.bool)
        starts[:, 1:] = micro.input_ids[:, :-1] == END
        if micro.mask is not None:
            starts[:, 1:] &= micro.mask[:, :-1]
        assert micro.cu_seqlens.tolist() == [*starts.flatten().nonzero()[:, 0].tolist(), 4 * 32]
        lengths = micro.cu_seqlens.diff().tolist()
        assert micro.position_ids.flatten().tolist() == [position for n in lengths for position in range(n)]
        assert (micro.max_seqlen, micro.packed) == (max(lengths), bool(starts[:, 1:].any()))


def test_a_packed_document_gets_the_logits_that_it_gets_alone(load, chat_file):
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_experts": 2, "num_experts_per_tok": 2, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1, "initializer_range": 0.5}
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(vocab_size=259, **sizes, **heads)).eval()
    (micro,) = load(chat_file, seq_len=128, global_batch_size=2, micro_batch_size=2).batch(1).micro_batches
    packed = model(micro.input_ids, position_ids=micro.position_ids, use_cache=False).logits.flatten(0, 1)
    assert len(pieces(micro)) > 2
    for piece in pieces(micro):
        alone = model(micro.input_ids.flatten()[None, piece]).logits[0]
        torch.testing.assert_close(packed[piece], alone, atol=1e-4, rtol=1e-4)


def test_conversations_stay_whole_with_little_padding(load, chat_file, tokenizer):
    data = load(chat_file, seq_len=256, global_batch_size=1, eval_fraction=0)
    batches = [data.batch(step + 1) for step in range(round(1 / data.epochs(1)))]
    answers = []
    for (micro,) in (batch.micro_batches for batch in batches):
        for piece in pieces(micro):
            assert tokenizer.decode(micro.input_ids[0, piece]).startswith("<|im_start|>user\nq")
            labels = micro.labels[0, piece]
            answers.append(tokenizer.decode(labels[labels != IGNORED]).removesuffix("<|im_end|>").rstrip("A"))
        assert micro.mask is None or (micro.labels[~micro.mask] == IGNORED).all()
    assert sorted(map(int, answers)) == list(range(200))
    assert sum(batch.tokens for batch in batches) > 0.93 * 256 * len(batches)


def test_a_conversation_that_is_too_long_is_split_on_request_and_counted(load, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [chat("q" * 200, "A" * 100), chat("q", "B")])
    data = load(path, seq_len=64, global_batch_size=1, eval_fraction=0, overlong="split")
    labels = [[label for label in row[1] if label != IGNORED] for row in epoch(data)]
    assert all(labels)  # no sequence holds only a prompt
    assert Counter(itertools.chain(*labels)) == {ord("A"): 100, ord("B"): 1, 258: 2}
    assert data.summary.endswith("longer than train.seq_len: 1")


@pytest.mark.parametrize(("readers", "micro_batch_size"), [(1, 2), (2, 1), (2, 4), (4, 2), (8, 1)])
def test_batches_and_their_counts_do_not_depend_on_the_layout(load, chat_file, readers, micro_batch_size):
    common = {"seq_len": 96, "global_batch_size": 8, "eval_fraction": 0.5, "eval_sequences": 5}
    alone = load(chat_file, micro_batch_size=8, **common)
    layout = {"readers": readers, "micro_batch_size": micro_batch_size}
    ranks = [load(chat_file, data_rank=rank, **layout, **common) for rank in range(readers)]
    for take in (lambda data: data.batch(1), lambda data: data.batch(1000), lambda data: data.held_out()):
        shares, whole = [take(data) for data in ranks], take(alone)
        assert Counter(row for share in shares for row in sequences(share)) == Counter(sequences(whole))
        micro_batches = [micro for share in shares for micro in share.micro_batches]
        assert {len(share.micro_batches) * readers for share in shares} == {len(micro_batches)}
        assert {micro.input_ids.shape for micro in micro_batches} == {(micro_batch_size, 96)}
        targets = sum(int((micro.labels != IGNORED).sum()) for micro in micro_batches)
        tokens = sum(int((micro.input_ids != END).sum()) for micro in micro_batches)
        assert {(share.targets, share.tokens) for share in shares} == {(targets, tokens)}
        assert sum(micro.targets for micro in micro_batches) == targets
        assert sum(micro.tokens for micro in micro_batches) == tokens


@pytest.mark.parametrize("file", ["text_file", "chat_file"])
def test_the_count_of_targets_is_right_where_documents_are_cut(load, request, file):
    data = load(request.getfixturevalue(file), seq_len=16, global_batch_size=1, overlong="split")
    for batch in map(data.batch, range(1, 60)):
        assert batch.targets == (batch.micro_batches[0].labels != IGNORED).sum()


def test_the_order_follows_the_seed_and_the_epoch_but_the_held_out_set_does_not(load, text_file):
    one, again, other = (load(text_file, global_batch_size=1, eval_fraction=0.2, seed=seed) for seed in (1, 1, 2))
    again.batch(500)
    assert epoch(one) == epoch(again)
    for different in (epoch(other), epoch(one, 1)):
        assert different != epoch(one)
        assert sorted(different) == sorted(epoch(one))
    assert sequences(one.held_out()) == sequences(other.held_out())
    assert not set(sequences(one.held_out())) & set(epoch(one))


def test_a_batch_runs_on_into_the_next_epoch(load, text_file):
    single, fives = load(text_file, global_batch_size=1), load(text_file, global_batch_size=5)
    expected = epoch(single) + epoch(single, 1)
    assert len(epoch(single)) % 5
    assert [row for step in range(1, 60) for row in sequences(fives.batch(step))][: len(expected)] == expected


def test_the_data_goes_on_where_it_was_after_the_batch_size_changed(load, text_file):
    single, before = (load(text_file, global_batch_size=size) for size in (1, 3))
    after = load(text_file, global_batch_size=8, saved=before.state(5))
    seen = [row for step in range(1, 8) for row in sequences((before if step <= 5 else after).batch(step))]
    assert seen == epoch(single)[: 5 * 3 + 2 * 8]
    for data in (single, before, after):
        for epochs in (0.5, 1, 1.1, 3):
            assert data.epochs(data.steps_for(epochs) - 1) < epochs <= data.epochs(data.steps_for(epochs))


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 4097])
def test_the_shuffle_is_a_permutation(size):
    assert sorted(shuffled(np.arange(size), size, "key")) == list(range(size))


def test_the_shuffle_mixes_and_is_the_same_in_every_release():
    order = shuffled(np.arange(10_000), 10_000, "key")
    assert abs(np.corrcoef(order, np.arange(10_000))[0, 1]) < 0.04
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.04
    # Checkpoints hold only the step, so another order would silently repeat data after a resume.
    assert shuffled(np.arange(3), 10**12, "0 0").tolist() == [667510876563, 504443155512, 246426973659]


def test_a_run_that_holds_out_by_position_keeps_its_batches_and_its_fingerprint(load, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [letter * 31 for letter in "abcdefghijkl"])
    saved = {"step": 0, "drawn": 0, "fingerprint": "82ca2391e9bc3e5c"}
    for _ in range(2):
        data = load(path, overlong="split", saved=saved)
        assert ["".join(chr(ids[0]) for ids, _ in sequences(data.batch(step))) for step in (1, 4)] == ["ilaf", "jcil"]
        assert data.fingerprint == "82ca2391e9bc3e5c"
        saved = data.state(2)


def test_held_out_files_take_nothing_from_training(load, text_file, tmp_path):
    held_out = write_rows(tmp_path / "held.jsonl", ["HELD OUT"])
    data = load(text_file, eval_path=str(held_out))
    assert data.held_out().targets == len("HELD OUT")
    assert data.fingerprint == load(text_file, eval_fraction=0).fingerprint != load(text_file).fingerprint
    assert load(text_file, eval_fraction=0).held_out() is None
    with pytest.raises(DataError, match=r"held\.jsonl is in both"):
        load(tmp_path, eval_path=str(held_out))


def test_empty_rows_and_files_are_counted(load, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"text": "x" * 500}, {"text": None}, {"text": " "}])
    (tmp_path / "b.csv").touch()
    assert load(tmp_path, eval_fraction=0).summary.endswith(f"left out: 3, from {tmp_path / 'a.jsonl'}, line 2")
    with pytest.raises(DataError, match="holds no text"):
        load(tmp_path / "b.csv")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seq_len": 4096}, r"too little data for one batch of 4 .*60 documents.*lower train\.global_batch_size"),
        ({"vocab_size": 200}, "gives id 256, but the model's vocabulary has 200"),
        ({"readers": 3}, r"train\.global_batch_size must be a multiple .* 1 × 3, got 4"),
        ({"dataset": "a/b"}, "not both"),
        ({"split": "test"}, r"data\.dataset, which is not set"),
        ({"document": "page"}, r"data\.document must be one of"),
        ({"eval_fraction": 1}, r"data\.eval_fraction"),
        ({"encoding": "utf-9"}, r"data\.encoding"),
    ],
)
def test_settings_that_cannot_work_stop_before_training(load, text_file, settings, message):
    with pytest.raises(ValueError, match=message):
        load(text_file, **settings)


def test_the_default_is_millions_of_tokens_of_real_text(load, tokenizer):
    data = load(seq_len=512, global_batch_size=16, micro_batch_size=16)
    assert data.epochs(500) < 1
    assert " the " in tokenizer.decode(data.batch(1).micro_batches[0].input_ids.flatten())


def test_a_hugging_face_data_set_gives_the_tokens_of_its_files(load, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "stories").mkdir()
    train, test = write_texts(folder / "train.jsonl"), write_texts(folder / "test.jsonl", seed=1)
    assert load(dataset=str(folder)).fingerprint == load(train).fingerprint
    assert load(dataset=str(folder), split="test").fingerprint == load(test).fingerprint
    write_texts(train, seed=2)
    assert load(dataset=str(folder)).fingerprint == load(train).fingerprint
    with pytest.raises(DataError, match="the columns are 'text'"):
        load(dataset=str(folder), column="body")
    with pytest.raises(DataError, match=r"cannot load .*dev"):
        load(dataset=str(folder), split="dev")


@pytest.mark.gpu
def test_moving_a_micro_batch_to_the_gpu_does_not_wait(load, chat_file):
    micro = load(chat_file, seq_len=96).batch(1).micro_batches[0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        moved = micro.to("cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert moved.cu_seqlens.is_cuda
    assert torch.equal(moved.labels.cpu(), micro.labels)
