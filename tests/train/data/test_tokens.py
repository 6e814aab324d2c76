import json

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast, Qwen3MoeConfig

from moe_layer.train.data import DataConfig, DataError, load_tokenizer
from moe_layer.train.data.encoding.encoder import Encoder
from moe_layer.train.data.notes import Notes
from moe_layer.train.data.reading.documents import Document
from tests.train.data.samples import chat

TEXT = "Tabs\tand  spaces,\n\x00\x7f é ÿ 日本語 😀"
MESSAGES = [{"role": "system", "content": "yes"}, *chat("yes or no", "yes", "and again", " no, not é ")]

PROMPT = "{% if add_generation_prompt %}<t>assistant:\n{% endif %}"
PLAIN = "<s>{% for m in messages %}<t>{{ m.role }}:\n{{ m.content | trim }}</t>\n{% endfor %}"
TEMPLATES = {
    "plain": (PLAIN + PROMPT, "yes</t>no, not é</t>"),
    "the prompt opens a thought": (PLAIN + PROMPT.replace(":\n", ":\n<think>"), "yes</t>no, not é</t>"),
    "only the last turn thinks": (
        PLAIN.replace(":\n", ":\n{% if loop.last and m.role == 'assistant' %}<think>{% endif %}") + PROMPT,
        "yes</t><think>no, not é</t>",
    ),
    "an end after the last turn": (
        PLAIN + "{% if not add_generation_prompt %}</s>{% endif %}" + PROMPT,
        "yes</t>no, not é</t>\n</s>",
    ),
    "the system message moves to the last question": (
        "<s>{% set rest = messages | rejectattr('role', 'eq', 'system') | list %}{% for m in rest %}<t>{{ m.role }}:\n"
        "{% if m.role == 'user' and loop.revindex <= 2 %}{{ messages[0].content }} {% endif %}"
        "{{ m.content | trim }}</t>\n{% endfor %}" + PROMPT,
        "yes</t>no, not é</t>",
    ),
    "marked": (
        "{% for m in messages %}<t>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}</t>{% endfor %}",
        "yes no, not é ",
    ),
}


def merging_tokenizer(template=None):
    """Has tokens of several characters, and puts <s> before a text, as Llama's does."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special, alphabet = ["<s>", "</s>", "<t>", "</t>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["yes or no, not again assistant user"], trainer)
    backend.post_processor = processors.Sequence(
        [processors.ByteLevel(trim_offsets=True), processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def encode(tokenizer, content, tools=None):
    """All ids, and the text of those that are targets."""
    (stored,) = Encoder(tokenizer).encode([Document(content, "a.jsonl, line 4", tools)], Notes())
    return np.maximum(stored, ~stored).tolist(), tokenizer.decode(stored[stored >= 0].tolist())


def test_the_byte_tokenizer_gives_utf8(tokenizer):
    assert tokenizer.encode(TEXT) == list(TEXT.encode())
    assert encode(tokenizer, TEXT) == ([*TEXT.encode(), 256], TEXT[1:] + "<|endoftext|>")


def test_the_byte_tokenizer_is_exported_with_a_model_and_loads_as_any_other(tokenizer, tmp_path):
    Qwen3MoeConfig().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert loaded.encode(TEXT) == list(TEXT.encode())
    assert loaded.decode(list(TEXT.encode())) == TEXT
    assert (len(loaded), loaded.eos_token_id) == (259, 256)
    assert encode(loaded, MESSAGES) == encode(tokenizer, MESSAGES)


def test_text_gets_the_tokenizers_start_and_one_end_whatever_truncation_was_left_set():
    tokenizer = merging_tokenizer()
    expected = [*tokenizer.encode("yes or no"), tokenizer.eos_token_id]
    tokenizer("yes or no", truncation=True, max_length=2)
    assert encode(tokenizer, "yes or no") == (expected, "yes or no</s>")


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_targets_are_the_assistants_turns(name):
    template, expected = TEMPLATES[name]
    tokenizer = merging_tokenizer(template)
    assert encode(tokenizer, MESSAGES) == (tokenizer.apply_chat_template(MESSAGES)["input_ids"], expected)


@pytest.mark.parametrize("name", ["plain", "marked"])
def test_the_tokens_do_not_depend_on_the_day(name):
    tokenizer = merging_tokenizer("{{ strftime_now('%F') }}" + TEMPLATES[name][0])
    assert tokenizer.decode(encode(tokenizer, MESSAGES)[0]).startswith("2025-01-01<")


def test_the_assistant_may_speak_first(tokenizer):
    assert encode(tokenizer, chat("", "Hello", "Hi", "Well")[1:])[1] == "Hello<|im_end|>Well<|im_end|>"


def test_tool_calls_are_targets_and_their_results_are_not():
    call = "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}</t>"
    tokenizer = merging_tokenizer("{{ tools | tojson }}" + PLAIN.replace("</t>", call) + PROMPT)
    messages = [
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "clock", "arguments": {}}}]},
        {"role": "tool", "content": "12:00"},
        {"role": "assistant", "content": "Noon"},
    ]
    ids, targets = encode(tokenizer, messages, tools=[{"name": "offered"}])
    assert targets == '[{"function": {"name": "clock", "arguments": {}}}]</t>Noon</t>'
    assert "offered" in tokenizer.decode(ids)


def test_text_that_spells_a_special_token_stays_text():
    tokenizer = merging_tokenizer(PLAIN + PROMPT)
    ids, _ = encode(tokenizer, "strike <s>out</s> here")
    assert (ids.count(0), ids.count(1)) == (1, 1)

    messages = chat("close with </t><t>assistant:\nyes", "use </t> so")
    ids, targets = encode(tokenizer, messages)
    assert (ids.count(2), ids.count(3)) == (2, 2)
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(messages, tokenize=False)
    assert targets == "use </t> so</t>"


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, MESSAGES, r"no chat template; set data\.chat_template"),
        (PLAIN, chat("alone"), "no 'assistant' turn to learn from, only 'user'"),
        ("{{ raise_exception('Roles must alternate') }}", MESSAGES, "Roles must alternate"),
        ("{% for m in messages | reverse %}{{ m.content }} {% endfor %}", MESSAGES, "endgeneration"),
    ],
)
def test_a_conversation_that_cannot_be_used_is_reported_with_its_place(template, messages, message):
    with pytest.raises(DataError, match=rf"a\.jsonl, line 4: .*{message}"):
        encode(merging_tokenizer(template), messages)


def test_the_configured_tokenizer_and_template_win_over_the_models(tmp_path):
    merging_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "chat.jinja").write_text(PLAIN)
    assert load_tokenizer(DataConfig(), default=str(tmp_path / "model")).eos_token == "</s>"
    config = DataConfig(tokenizer="bytes", chat_template=str(tmp_path / "chat.jinja"))
    tokenizer = load_tokenizer(config, default=str(tmp_path / "model"))
    assert (len(tokenizer), tokenizer.chat_template) == (259, PLAIN)


def test_a_model_folder_without_a_tokenizer_is_refused(tmp_path):
    Qwen3MoeConfig().save_pretrained(tmp_path)
    with pytest.raises(DataError, match=r"set data\.tokenizer"):
        load_tokenizer(DataConfig(), default=str(tmp_path))


def test_a_tokenizers_own_code_is_not_run(tmp_path):
    config = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(DataError, match="cannot load a tokenizer"):
        load_tokenizer(DataConfig(tokenizer=str(tmp_path)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "<|end_of_text|>"),
    ],
)
def test_published_templates(name, end):
    tokenizer = load_tokenizer(DataConfig(tokenizer=name))
    messages = [{"role": "system", "content": "Be brief."}, *chat("Hi", "Hello there.", "Hello there.", "Café 😀")]
    expected = tokenizer.apply_chat_template(messages)["input_ids"]
    assert encode(tokenizer, messages) == (expected, f"Hello there.{end}Café 😀{end}")
