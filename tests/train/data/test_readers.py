import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest

from moe_layer.train.data import DataConfig, DataError
from moe_layer.train.data.reading import json_rows, readers
from moe_layer.train.data.reading.datasets import FileShard
from moe_layer.train.data.reading.files import find_files
from tests.train.data.samples import chat, write_rows

TEXTS = ['Café, "au" lait; two\n\nparagraphs', "text", "007", "NA", "=1+1 | 日本語\t😀", "a\u2028b"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
CHAT = chat("Hi", "Hello")


def read(path, **settings):
    config = DataConfig(str(path), **settings)
    return [document.content for document, _ in FileShard(find_files(config).paths, config).read() if document.content]


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def as_csv(separator=",", header=("id", "text"), rows=ROWS):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows([header, *(row.values() for row in rows)])
    return out.getvalue()


def as_parquet(rows):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out, row_group_size=2)
    return out.getvalue()


JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CLEAN = {
    "a.jsonl": (JSON_LINES, TEXTS),
    "a.json": (json.dumps(ROWS, indent=2, ensure_ascii=False), TEXTS),
    "a.csv": (as_csv(), TEXTS),
    "a.tsv": (as_csv("\t"), TEXTS),
    "a.txt": ("  One é\n\n\nTwo\n", ["  One é\n\n\nTwo"]),
}
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n \n".encode(),
    "no last line break": lambda text: text.rstrip("\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le, no mark": lambda text: text.encode("utf-16-le"),
    "utf-16-be, no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("name", CLEAN)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, way):
    text, expected = CLEAN[name]
    assert read(saved(tmp_path / name, SAVED_AS[way](text))) == expected


LAYOUTS = {
    "semicolons.csv": as_csv(";"),
    "tabs.csv": as_csv("\t"),
    "pipes.csv": as_csv("|"),
    "UPPER.CSV": as_csv(header=("ID", " Text ")),
    "title.csv": "Export of May\n\n" + as_csv(),
    "excel.csv": "sep=;\n" + as_csv(";") + ";\n;\n",
    "joined.csv": as_csv(rows=ROWS[:2]) + as_csv(rows=ROWS[2:]),
    "one-column.csv": as_csv(";", ["text"], [{"text": text} for text in TEXTS]),
    "lines.json": JSON_LINES,
    "gaps.jsonl": JSON_LINES.replace("}\n", "}\n\n\ufeff"),
    "upper.jsonl": JSON_LINES.replace('"text":', '"TEXT":'),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "array.jsonl": json.dumps(ROWS),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "a.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "unpacked.jsonl.gz": JSON_LINES,
    "a.parquet": as_parquet(ROWS),
    "crlf.parquet": as_parquet([{"Text": text.replace("\n", "\r\n")} for text in TEXTS]),
    "a.parquet.gz": gzip.compress(as_parquet(ROWS)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_rows(tmp_path, name):
    assert read(saved(tmp_path / name, LAYOUTS[name])) == TEXTS


def test_one_column_needs_no_quotes_around_commas(tmp_path):
    assert read(saved(tmp_path / "a.csv", "text\nWell, yes\n")) == ["Well, yes"]


def test_a_cell_may_be_longer_than_the_csv_modules_limit(tmp_path):
    assert read(saved(tmp_path / "a.csv", "id,text\n1," + "x" * 200_000)) == ["x" * 200_000]


@pytest.mark.parametrize("block", [1, 7, 50])
@pytest.mark.parametrize("name", ["lines.json", "array.jsonl", "indented.jsonl"])
def test_json_rows_may_cross_the_buffers_end_anywhere(tmp_path, monkeypatch, name, block):
    monkeypatch.setattr(json_rows, "_BLOCK", block)
    assert read(saved(tmp_path / name, LAYOUTS[name])) == TEXTS
    with pytest.raises(DataError, match="line 7:"):
        read(saved(tmp_path / name, JSON_LINES + '{"text": "open\n' + JSON_LINES))


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("a.jsonl", '{"text": "a", "text": "%s"}'),
        ("a.jsonl", '{"messages": [{"role": "assistant", "content": "a", "content": "%s"}]}'),
        ("a.csv", 'messages\n"[{""role"": ""assistant"", ""content"": ""a"", ""content"": ""%s""}]"'),
        ("a.csv", "text,source,source,,\nwords,a,%s,1,2"),
    ],
)
def test_a_name_that_stands_twice_must_have_one_value(tmp_path, name, template):
    assert len(read(saved(tmp_path / name, template % "a"))) == 1
    with pytest.raises(DataError, match=r"line \d: '\w+' stands twice"):
        read(saved(tmp_path / name, template % "b"))


CONVERSATIONS = {
    "a.jsonl": json.dumps({"messages": CHAT, "text": "rendered"}),
    "bare.jsonl": json.dumps(CHAT),
    "bare.json": json.dumps([CHAT]),
    "sharegpt.json": json.dumps(
        [{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}]
    ),
    "parts.jsonl": json.dumps({"Messages": chat("Hi", [{"type": "text", "text": "Hello"}])}),
    "a.csv": as_csv(header=["id", "messages"], rows=[{"id": 1, "messages": json.dumps(CHAT)}]),
    "a.parquet": as_parquet([{"messages": [{**message, "tool_calls": None} for message in CHAT]}]),
}


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_conversations_read_the_same_in_every_form(tmp_path, name):
    assert read(saved(tmp_path / name, CONVERSATIONS[name])) == [CHAT]


def test_a_table_may_mix_text_and_conversations(tmp_path):
    rows = [{"text": "plain", "messages": None}, {"text": None, "messages": CHAT}]
    assert read(saved(tmp_path / "a.parquet", as_parquet(rows))) == ["plain", CHAT]


def test_the_named_column_is_read(tmp_path):
    assert read(write_rows(tmp_path / "a.jsonl", [{"text": "no", "Body": "yes"}]), column="body") == ["yes"]


def test_a_named_encoding_is_used(tmp_path):
    assert read(saved(tmp_path / "a.txt", "Café €".encode("cp1252")), encoding="cp1252") == ["Café €"]


@pytest.mark.parametrize(
    ("document", "expected"),
    [("file", ["a\n b\n\n\nc"]), ("paragraph", ["a\n b", "c"]), ("line", ["a", " b", "c"])],
)
def test_plain_text_is_divided_as_asked(tmp_path, document, expected):
    assert read(saved(tmp_path / "a.txt", "a\n b\n\n\nc\n"), document=document) == expected


def test_a_long_text_file_is_divided_at_paragraphs(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "LONGEST_TEXT", 100)
    text = "\n\n".join(f"paragraph {number}\nends here" for number in range(50))
    documents = read(saved(tmp_path / "a.txt", text))
    assert max(map(len, documents)) <= 100
    assert "\n\n".join(documents) == text
    assert read(saved(tmp_path / "b.txt", "x" * 250)) == ["x" * 100, "x" * 100, "x" * 50]


BROKEN = [
    ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n{"text": "c"}\n', r"a\.jsonl, line 3: .*not valid JSON"),
    ("a.jsonl", '{"text": "a"}\n{"text": "cut', "line 2: .*not valid JSON"),
    ("a.json", '[\n{"text": "a"},\n{text: "b"}\n]', "line 3: .*not valid JSON"),
    ("a.json", '[\n{"text": "a"},\n', "ends before"),
    ("a.jsonl", '{"text": "a"}\n{"text": 7}\n', "line 2: column 'text' must hold text .* got 7"),
    ("a.jsonl", '{"text": "a"}\n{"id": 1, "body": "b"}\n', "line 2: no column .* are 'id', 'body'.*data.column"),
    ("a.jsonl", '{"messages": [{"role": "user"}]}', "line 1: a message must have"),
    ("a.jsonl", '{"messages": [{"role": "user", "content": [{"image": "a.png"}]}]}', "line 1: a message must have"),
    ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .*surrogate"),
    ("a.jsonl", b'{"text": "a"}\n' * 9000 + b'{"text": "caf\xe9"}\n', "line 9001: is not utf-8.*data.encoding"),
    ("a.txt", b"a\nb\ncaf\xe9\n", "line 3: is not utf-8"),
    ("a.txt", "a long enough line\nand another\0\n", "line 2: holds a NUL"),
    ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4: the row has 3 cells and the header 2"),
    ("a.csv", "text,id\na,1\nb\n", "line 3: the row has 1 cells"),
    ("a.csv", 'id,text\n1,a\n2,"open\n3,c\n', "line 3: a quoted cell is not closed"),
    ("a.csv", "kind;body\ntext;hello\n", "line 1: no column .* are 'kind', 'body'"),
    ("a.csv", "text,text\na,b\n", "2 columns are named 'text'"),
    ("a.csv", b"PK\x03\x04\x14\x00\x06\x00 a spreadsheet", "Office"),
    ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.jsonl.gz", gzip.compress(JSON_LINES.encode())[:-20], r"a\.jsonl\.gz: cannot be read"),
    ("a.parquet", as_parquet(ROWS)[:-20], "cannot be read as Parquet"),
    ("a.parquet", as_parquet([{"id": 1, "body": "b"}]), "the columns are 'id', 'body'"),
    ("a.parquet", as_parquet([{"text": None}] * 2 + [{"text": 3}]), r"a\.parquet, row 3"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_fault_is_reported_in_one_line_with_its_place(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message) as caught:
        read(saved(tmp_path / name, content))
    assert "\n" not in str(caught.value)


def test_a_folder_is_read_in_order_without_what_is_not_data(tmp_path):
    for name in ["b.txt", "a/z.md", "README.md", ".git/c.txt", "._b.txt", "photo.png", "x.py"]:
        saved(tmp_path / "corpus [1]" / name, name)
    (tmp_path / "corpus [1]/a/loop").symlink_to(tmp_path / "corpus [1]")
    assert read(tmp_path / "corpus [1]") == ["a/z.md", "b.txt"]
    name = find_files(DataConfig(str(tmp_path / "corpus [1]"))).name
    assert name.endswith("(2 files; 3 passed over, such as README.md, photo.png, x.py)")


def test_a_glob_reads_whatever_it_matches(tmp_path):
    for name in ["b.py", "a/c.py", "d.txt"]:
        saved(tmp_path / name, name)
    assert read(tmp_path / "**/*.py") == ["a/c.py", "b.py"]


def test_a_path_with_no_data_says_so(tmp_path):
    with pytest.raises(DataError, match=r"data\.path: nothing is at .*missing"):
        read(tmp_path / "missing*")
    with pytest.raises(DataError, match=r"holds no \.txt"):
        read(saved(tmp_path / "photo.png", "").parent)
