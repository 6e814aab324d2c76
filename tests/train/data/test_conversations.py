"""What the loss covers and what reaches the text, for random conversations in every spelling and template."""

import csv
import json
import random
import re

import pytest

from moe_layer.train.data import DataError
from moe_layer.train.data.encoding.template import Template
from tests.train.data.samples import chat
from tests.train.data.templates import FAMILIES, tokenizer_of

every_family = pytest.mark.parametrize("family", [*FAMILIES, "bytes"])
TOOL = {"name": "tide", "description": "OFFERED"}
WORD = re.compile(r"[A-Z]\d+x")  # System, Question, Observation; Reasoning, Name, Value, Beside a call, Answer


def random_turns(seed, questions=None):
    """(role, text, reasoning, calls as (name, arguments), learn). Each word occurs once."""
    rng, numbers = random.Random(seed), iter(range(10_000))

    def word(kind, chance=1.0):
        return f"{kind}{next(numbers)}x" if rng.random() < chance else ""

    turns = [("system", word("S"), "", [], True)] * rng.randrange(2)
    for _ in range(questions or rng.randint(1, 4)):
        turns.append(("user", word("Q") + rng.choice(["", " é\n", " <b>"]), "", [], True))
        for _ in range(rng.choice([0, 0, 1, 2])):
            calls = [(word("N"), {"at": word("V")}) for _ in range(rng.randint(1, 2))]
            turns += [("assistant", word("B", 0.3), word("R", 0.5), calls, True)]
            turns += [("tool", word("O"), "", [], True) for _ in calls]
        turns.append(("assistant", word("A") + rng.choice(["", " </b>"]), word("R", 0.5), [], rng.random() > 0.2))
    return [*turns[:-1], (*turns[-1][:-1], True)]


def as_openai(turns):
    messages = []
    for role, text, reasoning, calls, learn in turns:
        message = {"role": role, "content": text or None, "reasoning_content": reasoning or None, "weight": int(learn)}
        functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
        messages.append(message | {"tool_calls": [{"type": "function", "function": each} for each in functions]})
    return {"messages": messages, "tools": [{"type": "function", "function": TOOL}]}


def as_parts(turns):
    messages = []
    for role, text, reasoning, calls, learn in turns:
        parts = [{"type": "thinking", "thinking": reasoning}] * bool(reasoning) + [{"type": "text", "text": text}]
        flat = [{"name": name, "arguments": arguments} for name, arguments in calls]
        messages.append({"Role": role.title(), "content": parts, "tool_calls": flat, "loss": learn})
    return {"messages": messages, "functions": [TOOL]}


def as_sharegpt(turns):
    row = {"conversations": [], "tools": json.dumps([TOOL]), "system": ""}
    for role, text, reasoning, calls, learn in turns:
        called = json.dumps([{"name": name, "arguments": arguments} for name, arguments in calls])
        message = {"from": {"user": "human", "assistant": "gpt", "tool": "observation"}.get(role), "value": text}
        if calls:
            message |= {"tool_calls": called} if text else {"from": "function_call", "value": called}
        if role == "system":
            row["system"] = text
        else:
            row["conversations"].append(message | {"thinking": reasoning, "train": learn})
    return row


@every_family
def test_the_loss_covers_whole_answers_with_a_stop_each_and_nothing_is_lost_uncounted(read, family):
    tokenizer, stops = tokenizer_of(family), FAMILIES[family].stops if family in FAMILIES else ("<|im_end|>",)
    for seed in range(25):
        turns = random_turns(seed)
        text, learned, data = read(tokenizer, [as_openai(turns)])
        answers = [turn for turn in turns if turn[0] == "assistant" and turn[-1]]
        shown = set(WORD.findall(text))
        assert WORD.findall(learned) == [word for word in WORD.findall(learned) if word[0] in "RNVBA"]
        assert sorted(WORD.findall(learned)) == sorted(set(WORD.findall(str(answers))) & shown), seed
        assert sum(map(learned.count, stops)) == len(answers), (seed, learned)
        assert learned.endswith(stops)
        assert "assistant:" not in learned
        assert "<|assistant|>" not in learned
        assert family not in FAMILIES or FAMILIES[family].opening in learned

        missing = [word[0] for word in set(WORD.findall(str(turns))) - shown] + ["T"] * ("OFFERED" not in text)
        counted = dict(re.findall(r"\. (\w+)[\w ]+ left out: (\d+)", data.summary))
        names = {"R": "Pieces", "B": "Texts", "T": "Lists"}
        assert counted == {names[kind]: str(missing.count(kind)) for kind in missing}, seed
        assert not (family == "bytes" and missing)


@every_family
def test_every_spelling_and_file_format_gives_the_same_tokens(read, family, tmp_path):
    datasets, tokenizer = pytest.importorskip("datasets"), tokenizer_of(family)
    for seed in range(4):
        turns = random_turns(seed, questions=3)
        want, row = read(tokenizer, [as_openai(turns)])[:2], as_openai(turns)
        with open(tmp_path / "rows.csv", "w", newline="") as file:
            csv.writer(file).writerows([row, map(json.dumps, row.values())])
        table = datasets.Dataset.from_list([row])
        table.to_parquet(tmp_path / "rows.parquet")
        table.save_to_disk(tmp_path / f"saved-{seed}")
        files = [tmp_path / name for name in ("rows.csv", "rows.parquet", f"saved-{seed}")]
        for rows in ([as_parts(turns)], [as_sharegpt(turns)], *files):
            assert read(tokenizer, rows)[:2] == want, rows


@pytest.mark.parametrize("family", ["qwen", "gpt-oss", "glm"])
def test_reasoning_may_stand_in_think_tags(read, family):
    apart = [*chat("Q"), {"role": "assistant", "content": "A", "reasoning": "Hm"}]
    tokenizer = tokenizer_of(family)
    tokenizer.chat_template = tokenizer.chat_template.replace("</think>", "</t>" if family == "glm" else "</think>")
    _, want, _ = read(tokenizer, [apart])
    assert "Hm" in want
    assert read(tokenizer, [chat("Q", "<think>\nHm\n</think>\n\nA")])[1] == want


def test_reasoning_that_the_template_cuts_from_the_text_is_counted(read):
    text, _, data = read(tokenizer_of("deepseek"), [chat("Q", "<think>Hm</think>A")])
    assert "Hm" not in text
    assert "Pieces of reasoning that the chat template has left out: 1, from " in data.summary


@every_family
def test_a_developer_message_reaches_the_text(read, family):
    assert "RULES" in read(tokenizer_of(family), [[{"role": "developer", "content": "RULES"}, *chat("Q", "A")]])[0]


def test_a_template_that_would_lose_a_call_or_a_message_is_refused_at_its_row(read):
    tokenizer = tokenizer_of("bytes")
    tokenizer.chat_template = "{% for m in messages if m.role != 'critic' %}{{ m.content }}<|im_end|>{% endfor %}"
    call = {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": {"at": 1}}]}
    with pytest.raises(DataError, match=r"line 2: .* leaves out a tool call \(message 2\)"):
        read(tokenizer, [chat("Q", "A"), [*chat("Q"), call]])
    with pytest.raises(DataError, match=r"line 1: .* leaves out the 'critic' message \(message 1\)"):
        read(tokenizer, [[{"role": "critic", "content": "C"}, *chat("Q", "A")]])


def test_a_template_with_no_marker_at_all_gets_the_end_of_text_after_each_answer(read):
    tokenizer = tokenizer_of("bytes")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    tokenizer.chat_template += "{{ 'assistant: ' * add_generation_prompt }}"
    assert read(tokenizer, [chat("Q", "A", "R", "B")])[1] == "A<|endoftext|>B<|endoftext|>"


@pytest.mark.parametrize(("family", "stops"), [("gpt-oss", ["<|return|>"]), ("glm", ["<|user|>", "<|observation|>"])])
def test_the_stop_tokens_are_those_that_end_a_last_answer(read, family, stops):
    tokenizer = tokenizer_of(family)
    assert tokenizer.convert_ids_to_tokens(read(tokenizer, [chat("Q", "A")])[2].stop_ids) == stops


def test_the_template_renders_in_proportion_to_a_conversations_length(read, monkeypatch):
    def messages_rendered(questions):
        counts, text = [], Template.text
        with monkeypatch.context() as patch:
            patch.setattr(Template, "text", lambda t, ms, *a, **k: counts.append(len(ms)) or text(t, ms, *a, **k))
            read(tokenizer_of("qwen"), [as_openai(turns := random_turns(0, questions))])
        return sum(counts) / len(turns)

    assert messages_rendered(200) < 1.2 * messages_rendered(50)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"weight": 0.5}, "'weight' must be 0 or 1"),
        ({"tool_calls": [{"name": "f", "arguments": "{broken"}]}, "the call of f must hold JSON"),
        ({"tool_calls": [{"arguments": {}}]}, "must have a 'name'"),
        ({"extra": json.loads("[" * 600 + "]" * 600)}, "more than 64 deep"),
        ({"tool_calls": "[" * 100_000}, "more than 64 deep"),
        ({"content": [{"type": "image"}]}, "text as its 'content'"),
    ],
)
def test_a_bad_message_is_one_line(read, message, cause):
    with pytest.raises(DataError, match=f"rows.jsonl, line 1: .*{cause}"):
        read(tokenizer_of("bytes"), [[*chat("Q"), {"role": "assistant", "content": "A"} | message]])


@pytest.mark.parametrize("answer", ["<b>Bold</b>", "<thing>", "[1] says so"])
@pytest.mark.parametrize("opening", ["<think>", "[THINK]"])
def test_an_answer_that_begins_as_the_prompts_last_tag_does_is_learnt_whole(read, opening, answer):
    tokenizer = tokenizer_of("deepseek")
    tokenizer.chat_template = tokenizer.chat_template.replace("%}<think>{%", f"%}}{opening}{{%")
    assert read(tokenizer, [chat("Q", answer, "R", answer)])[1] == f"{answer}<|end|>" * 2


def test_a_template_that_knows_a_call_by_its_null_content_gets_one(read):
    tokenizer = tokenizer_of("deepseek")
    tokenizer.chat_template = tokenizer.chat_template.replace("in m.tool_calls", "in m.tool_calls if m.content is none")
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "tide", "arguments": {"at": 1}}]}
    assert read(tokenizer, [[*chat("Q"), call]])[1] == '<call>tide {"at": 1}<|end|>'
