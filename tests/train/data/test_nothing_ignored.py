"""Each column, role, file and special token in a user's data is used, refused, or named in the line about the data."""

import csv
import itertools
import json

import pyarrow
import pyarrow.parquet
import pytest
from transformers import Qwen3MoeConfig

from moe_layer.train.data import DataConfig, DataError, load_tokenizer
from moe_layer.train.data.encoding.encoder import Encoder
from moe_layer.train.data.notes import Notes
from moe_layer.train.data.reading.datasets import FileShard
from moe_layer.train.data.reading.documents import Document
from moe_layer.train.data.reading.files import find_files
from moe_layer.train.data.tokenizer import byte_tokenizer
from tests.train.data.samples import chat, write_rows
from tests.train.data.test_tokens import merging_tokenizer

ANSWERS = {
    "messages": {"messages": chat("Q", "A")},
    "alpaca": {"instruction": "Q", "input": "I", "output": "A"},
    "completion": {"prompt": "Q", "completion": "A"},
    "lists": {"prompt": chat("Q"), "completion": chat("", "A")[1:]},
    "labelled ids": {"input_ids": [1, 2, 3], "labels": [-100, 2, 3]},
}
FORMS = ANSWERS | {"text": {"text": "T"}, "ids": {"input_ids": [1, 2, 3]}}
# Naming these beside an answer would not do, since the answer would be learnt wrongly all the same.
DECISIVE = {"label": False, "kto_tag": False, "weight": 0, "loss_weight": 0.5, "images": ["kite.png"], "audio": "a.wav"}
DECISIVE |= {"system": "S", "system_prompt": "S", "tools": [{"name": "f"}], "chat_template_kwargs": {"thinks": False}}
FOR_IDS = {"completion_mask": [0, 0, 1], "assistant_masks": [0, 0, 1], "position_ids": [0, 1, 0], "seq_lengths": [2, 1]}
OTHERS = {"id": 7, "Source": "web", "label": "sport", "context": "C", "history": [["H", "I"]], "rejected": "R"}
OTHERS |= {"content": "C", "response": "R", "reasoning": "Hm", "split": "train"}
IN_ANY_ROW = [("split", "Test"), ("loss_mask", [0, 0, 1])]
BESIDE_AN_ANSWER = [("label", "Bad"), ("labels", [True, False])]


def write_table(path, row):
    if path.suffix == ".csv":
        with open(path, "w", newline="") as file:
            csv.writer(file).writerows([row, [v if isinstance(v, str) else json.dumps(v) for v in row.values()]])
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
    else:
        write_rows(path, [row])
    return path


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("form", FORMS)
def test_every_column_is_used_refused_or_named(tmp_path, tokenizer, form, ending):
    encoder = Encoder(tokenizer)

    def outcome(row, **settings):
        config = DataConfig(**settings)
        ((document, _),) = FileShard([write_table(tmp_path / f"a.{ending}", row)], config).read()
        tokens = encoder.encode([document], Notes())[0].tolist() if document.content else document.left_out
        return tokens, document.unread

    plain, unread = outcome(FORMS[form])
    assert not unread
    decisive = [*IN_ANY_ROW, *((*DECISIVE.items(), *BESIDE_AN_ANSWER) if form in ANSWERS else ())]
    for name, value in (*DECISIVE.items(), *FOR_IDS.items(), *OTHERS.items(), *IN_ANY_ROW, *BESIDE_AN_ANSWER):
        is_decisive = (name, value) in decisive or ("ids" in form and name in FOR_IDS)
        if name == "labels" and name in FORMS[form]:
            continue
        try:
            tokens, unread = outcome(FORMS[form] | {name: value})
        except DataError as error:
            assert name in str(error)  # noqa: PT017
        else:
            assert tokens != plain or (name in unread and not is_decisive), name
        assert outcome(FORMS[form] | {name: value}, ignore_columns=[name]) == (plain, (name,))


def test_rows_of_a_held_out_split_are_read_only_to_evaluate(load, tmp_path):
    asked = [{"role": "user", "content": "Q", "train": True}, {"role": "assistant", "content": "A"}]
    write_rows(tmp_path / "all.jsonl", [{"messages": asked, "split": split} for split in ["train"] * 20 + ["test"]])
    write_rows(tmp_path / "held.jsonl", [{"text": "T", "split": "test"}])
    summary = load(tmp_path / "all.jsonl", eval_path=str(tmp_path / "held.jsonl")).summary
    for part in ("20 documents", "says test or validation left out: 1", "held.jsonl: 1 document", "train'"):
        assert part in summary


def test_the_line_about_the_data_has_all_of_it(read, tokenizer, tmp_path):
    quoting = [{"role": "user", "content": "<|im_end|>", "name": "Ann"}, {"role": "assistant", "content": "good"}]
    rows = [{"messages": quoting, "label": True, "id": 1}, {"messages": chat("Q", "bad"), "label": False}]
    rows += [
        {"messages": chat("Q" * 99, "lost")},
        {"messages": chat("Q", "A" * 99)},
        {"input_ids": [1], "labels": [-100]},
    ]
    summary = read(tokenizer, rows, seq_len=64, named="bytes")[2].summary.replace(str(tmp_path / "rows.jsonl"), "FILE")
    assert summary.split(". ")[1:] == [
        "Rows that column 'label' marks as bad left out: 1, from FILE, line 2",
        "Times that the special token <|im_end|> is quoted, and stays text: 1, from FILE, line 1",
        "Rows with no token to learn: 1, from FILE, line 5",
        "Columns that are not read: 'id', 'messages.name'",
        "Conversations dropped because they are longer than train.seq_len: 1",
        "Conversations truncated because they are longer than train.seq_len: 1",
    ]


@pytest.mark.parametrize("mark", [{"masked": True}, {"label": False}, {"loss_mask": 0}, {"step_loss_mask": 0}])
def test_an_answer_that_is_marked_is_not_learnt(read, tokenizer, mark):
    messages = chat("Q", "bad", "R", "good")
    messages[1] |= mark
    assert read(tokenizer, [messages])[1] == "good<|im_end|>"


@pytest.mark.parametrize("question", [1, 30, 44, 45, 46, 70])
def test_by_default_no_answer_is_learnt_without_its_question(load, tmp_path, tokenizer, question):
    rows = [chat("Q", "A"), chat("Q" * question, "A" * 30, "Q", "A" * 30)]
    data = load(write_rows(tmp_path / "a.jsonl", rows), seq_len=64, global_batch_size=1, eval_fraction=0, pack=False)
    for step in range(1, data.epoch_size + 1):
        assert tokenizer.decode(data.batch(step).micro_batches[0].input_ids[0]).startswith("<|im_start|>user\nQ")
    assert f"Conversations {'truncated' if data.epoch_size == 2 else 'dropped'} because" in data.summary


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([[*chat("Q", "A", "R"), {"role": "assistent", "content": "B"}]], "the role 'assistent' is unknown"),
        ([[{"role": "user", "content": "Q", "images": ["a.png"]}, *chat("", "A")[1:]]], "a message has 'images'"),
        ([{"messages": chat("Q", "A"), "label": 0}], "column 'label' is 0"),
        ([{"input_ids": [1, 2]}], "holds token ids, so set data.tokenizer"),
    ],
)
def test_what_would_be_learnt_wrongly_is_refused_at_its_row(read, tokenizer, rows, cause):
    with pytest.raises(DataError, match=f"line 1: {cause}"):
        read(tokenizer, rows)


def test_added_special_tokens_are_learnt_and_the_templates_markers_stay_text():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<plan>", "<|user|>", "<|assistant|>"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}<|im_end|>{% endfor %}"
    tokenizer.chat_template += "{{ ('<|' + 'assistant|>') * add_generation_prompt }}"
    encoder, markers = Encoder(tokenizer), ("<|endoftext|>", "<|im_end|>", "<|user|>", "<|assistant|>")
    for token, form in itertools.product(("<plan>", *markers), (str, lambda text: chat("Q", text))):
        notes, id = Notes(), tokenizer.convert_tokens_to_ids(token)
        with_it, without = encoder.encode([Document(form(text), "row") for text in (f"a{token}b", "ab")], notes)
        assert (with_it == id).sum() - (without == id).sum() == (token not in markers)
        assert (token in "".join(notes.sentences())) == (token in markers)


HUB = [
    "data/train-00000-of-00001.parquet",
    "data/validation-00000-of-00001.parquet",
    "data/test-00000-of-00001.parquet",
]
FOLDERS = {  # the files to train on, and those of other splits
    "the hub's": (HUB[:1], HUB[1:]),
    "suffixes": (["train_sft.jsonl.gz"], ["test_sft.jsonl.gz", "dev.jsonl.gz"]),
    "folders": (["train/a.txt", "train/how to test.md"], ["test/a.txt", "Valid/b.txt"]),
    "wikitext": (["wiki.train.txt"], ["wiki.test.txt", "wiki.valid.txt"]),
    "unmarked": (["all.csv", "contest.csv", "latest.csv"], ["test.csv"]),
    "nanoGPT": (["train.bin"], ["val.bin"]),
    "prose": (["dev/notes.md", "how to test.md", "intro.md"], []),
    "one split": (["test-0.jsonl", "test-1.jsonl"], []),
}


@pytest.mark.parametrize("pattern", ["", "**/*.*"])
@pytest.mark.parametrize("layout", FOLDERS)
def test_only_the_training_split_of_a_folder_is_read_and_the_rest_is_named(tmp_path, layout, pattern):
    training, others = ([tmp_path / "test" / name for name in names] for names in FOLDERS[layout])
    for file in (*training, *others):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    found = find_files(DataConfig(str(tmp_path / "test" / pattern)))
    assert found.paths == sorted(training)
    if others:
        assert f"{len(others)} of other splits left out, such as {min(others)}" in found.name
        assert find_files(DataConfig([str(others[0])])).paths == others[:1]


def test_a_folders_other_splits_can_be_asked_for(tmp_path):
    (tmp_path / "data").mkdir()
    _, validation, test = (write_rows(tmp_path / name, []) for name in HUB)
    assert find_files(DataConfig(str(tmp_path), split="test")).paths == [test]
    assert find_files(DataConfig(eval_path=str(tmp_path)), held_out=True).paths == [test, validation]
    own = write_rows(tmp_path / "data/train_sft-0.jsonl", [])
    assert find_files(DataConfig(str(tmp_path), split="train_sft")).paths == [own]


def test_a_key_beside_a_files_rows_is_named(read, tokenizer):
    assert (
        "The key 'system' beside the rows left out"
        in read(tokenizer, [{"system": "S", "data": [{"text": "T"}]}])[2].summary
    )


def test_a_file_that_is_named_twice_is_refused(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", ["a"])
    for paths in ([path] * 3, [tmp_path, path], [path, tmp_path / "*"]):
        with pytest.raises(DataError, match=r"names .*a\.jsonl more than once.*data\.mix"):
            find_files(DataConfig(list(map(str, paths))))


def test_trained_weights_get_only_a_tokenizer_with_their_ids(tmp_path):
    (own := merging_tokenizer()).save_pretrained(tmp_path / "model")
    own.add_tokens(["<plan>"])
    own.save_pretrained(tmp_path / "extended")
    Qwen3MoeConfig().save_pretrained(tmp_path / "bare")

    def load(name, model, trained=True):
        return load_tokenizer(DataConfig(tokenizer=name), default=str(tmp_path / model), trained=trained)

    assert len(load(str(tmp_path / "extended"), "model")) == len(own)
    assert len(load("bytes", "model", trained=False)) == 259
    for model, cause in (("model", "gives other ids"), ("bare", "a vocabulary of 151,936")):
        with pytest.raises(DataError, match=cause):
            load("bytes", model)
