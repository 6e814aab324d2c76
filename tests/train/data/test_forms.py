"""The files that fine-tuners have, and those that leave a doubt."""

import pytest

from moe_layer.cli import main
from moe_layer.train.data import Data, DataConfig, DataError
from tests.train.data.samples import chat, write_rows

END = "<|im_end|>"
FORMS = {
    "alpaca": ({"instruction": "Add", "input": "1, 2", "output": "3"}, chat("Add\n\n1, 2", "3")),
    "no input": ({"Instruction": "Add", "input": "", "output": "3"}, chat("Add", "3")),
    "dolly": ({"instruction": "Add", "context": "1, 2", "response": "3"}, chat("Add\n\n1, 2", "3")),
    "history": (
        {"instruction": "R", "output": "B", "system": "S", "history": [["Q", "A"]]},
        [{"role": "system", "content": "S"}, *chat("Q", "A", "R", "B")],
    ),
    "lists": (
        {"prompt": chat("Q", "A", "R"), "completion": chat("", "B")[1:]},
        [*chat("Q"), {"role": "assistant", "content": "A", "weight": 0}, *chat("R", "B")],
    ),
}


@pytest.mark.parametrize(("row", "messages"), FORMS.values(), ids=FORMS)
def test_questions_and_answers_are_conversations(read, tokenizer, row, messages):
    assert read(tokenizer, [row])[:2] == read(tokenizer, [messages])[:2]


def test_a_completion_is_learned_and_its_prompt_is_not(read, tokenizer):
    assert read(tokenizer, [{"prompt": "2 + 2", "completion": " = 4"}])[:2] == (
        "2 + 2 = 4<|endoftext|>",
        " = 4<|endoftext|>",
    )


def test_tokens_are_taken_as_they_are(read, tokenizer):
    row = {"input_ids": [*b"abcd", 0], "attention_mask": [1, 1, 1, 1, 0]}
    assert read(tokenizer, [row], named="bytes")[:2] == ("abcd", "bcd")
    assert read(tokenizer, [row | {"labels": [-100, -100, 99, -100, 0]}], named="bytes")[:2] == ("abcd", "c")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "Do not shift"),
        ({"input_ids": [1, 2, 3], "labels": [1]}, "3 input_ids and 1 values"),
        ({"input_ids": [1, -2]}, "negative"),
        ({"input_ids": [1.5]}, "list of integers"),
        ({"prompt": "Q", "completion": chat("", "A")[1:]}, "both be text"),
        ({"question": "Q", "answer": "A"}, "'instruction' and 'output'"),
        ({"role": "user", "content": "Q"}, "the row is one message"),
        ({"system": "S", "messages": [{"role": "system", "content": "T"}, *chat("Q", "A")]}, "keep one"),
    ],
)
def test_a_row_in_doubt_is_refused(read, tokenizer, row, cause):
    with pytest.raises(DataError, match=f"line 1: .*{cause}"):
        read(tokenizer, [row])


def test_a_saved_data_set_is_read_without_its_caches_and_by_split(read, tokenizer, tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {name: datasets.Dataset.from_list([{"text": name}]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(folder := tmp_path / "saved")
    datasets.load_from_disk(folder).map(lambda row: {"text": "mapped"})
    assert list(folder.glob("train/cache-*.arrow"))
    assert read(tokenizer, folder)[0] == "train<|endoftext|>"
    assert read(tokenizer, folder, split="test")[0] == read(tokenizer, folder / "test")[0] == "test<|endoftext|>"
    with pytest.raises(DataError, match="has the splits test, train"):
        read(tokenizer, folder, split="dev")
    next(folder.glob("train/data-*")).unlink()
    with pytest.raises(DataError, match=r"data-00000-of-00001\.arrow"):
        read(tokenizer, folder)


def test_arrows_file_format_is_read_too(read, tokenizer, tmp_path):
    from pyarrow import feather, table

    feather.write_feather(table({"text": ["one"]}), tmp_path / "rows.arrow")
    assert read(tokenizer, tmp_path / "rows.arrow")[0] == "one<|endoftext|>"


def test_paths_are_read_in_the_order_of_their_list(tokenizer, tmp_path):
    paths = [str(write_rows(tmp_path / f"{name}.jsonl", [name])) for name in "ba"]
    config = DataConfig(path=paths, cache_dir=str(tmp_path / "cache"), eval_fraction=0)
    (row,) = Data(config, tokenizer, seq_len=8, global_batch_size=1, micro_batch_size=1).batch(1).micro_batches
    assert row.input_ids[row.mask].tolist() == [98, 256, 97, 256]


@pytest.mark.parametrize(("content", "kind"), [('{"text": "one"}\n', "json"), ("id,text\n1,one\n", "csv")])
def test_rows_under_an_unknown_ending_need_their_format(read, tokenizer, tmp_path, content, kind):
    (path := tmp_path / "train.dat").write_text(content)
    with pytest.raises(DataError, match=f"data.format={kind} or data.format=text"):
        read(tokenizer, path)
    assert read(tokenizer, path, format=kind)[0] == "one<|endoftext|>"
    assert read(tokenizer, path, format="text")[0] == content.strip() + "<|endoftext|>"


@pytest.mark.parametrize("cells", [['"Hello"'], ['"Hello" she said'], ['"Hello', 'and goodbye"']])
def test_a_quote_in_a_tsv_file_is_text_only_on_request(read, tokenizer, tmp_path, cells):
    (path := tmp_path / "rows.tsv").write_text("id\ttext\n" + "".join(f"1\t{cell}\n" for cell in cells))
    with pytest.raises(DataError, match=r"line 2: .*data\.format=tsv"):
        read(tokenizer, path)
    assert read(tokenizer, path, format="tsv")[0] == "".join(f"{cell}<|endoftext|>" for cell in cells)


def test_lines_taken_for_titles_and_headers_are_counted(read, tokenizer, tmp_path):
    (path := tmp_path / "rows.csv").write_text("first\nid,text\n1,one\nid,text\n")
    summary = read(tokenizer, path)[2].summary
    assert f"Lines above a header left out: 1, from {path}, line 1. Repeated headers left out: 1" in summary


@pytest.mark.parametrize(
    ("overlong", "targets", "word"), [("split", 101, "split"), ("truncate", 35, "truncated"), ("drop", 0, "dropped")]
)
def test_overlong_conversations(read, tokenizer, overlong, targets, word):
    data = read(tokenizer, [chat("Q", "A" * 100), chat("Q", "A"), "t" * 99], seq_len=54, overlong=overlong)[2]
    assert data.epoch_totals()[1] == targets + 2 + 99
    assert data.summary.endswith(f"Conversations {word} because they are longer than train.seq_len: 1")


def test_preview_marks_the_targets_and_counts_an_epoch(tmp_path, capsys):
    path = write_rows(tmp_path / "rows.jsonl", [chat("Question", "Answer")] * 8)
    settings = [
        f"data.path={path}",
        f"data.cache_dir={tmp_path / 'cache'}",
        "train.seq_len=40",
        "data.eval_fraction=0",
    ]
    assert main(["preview", *settings, "train.global_batch_size=3", "--rows", "1"]) == 0
    output = capsys.readouterr().out
    assert output.count(f"<|im_start|>user\nQuestion{END}\n<|im_start|>assistant\n⟦Answer{END}⟧") == 1
    assert "An epoch has 8 sequences, 280 tokens and 56 targets, and takes 3 steps of 3 sequences" in output
