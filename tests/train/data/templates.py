"""Small templates that behave like those of six families, each with the tokens that stop its answers."""

from typing import NamedTuple

from moe_layer.train.data.tokenizer import byte_tokenizer

_LAST_QUESTION = (
    "{% set s = namespace(last=0) %}{% for m in messages %}"
    "{% if m.role == 'user' and not m.content.endswith('</result>') %}{% set s.last = loop.index0 %}{% endif %}"
    "{% endfor %}"
)
_TOOLS = "{% if tools %}<|tools|>{{ tools | tojson }}{% endif %}"


class Family(NamedTuple):
    template: str
    stops: tuple
    opening: str  # what follows the prompt in some turn, before any text of the row


FAMILIES = {
    # Reasoning is kept after the last question alone, and results are shown as a question.
    "qwen": Family(
        _LAST_QUESTION + _TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}<|start|>assistant:"
        "{% set text = m.content.split('</think>')[-1].lstrip() %}"
        "{% set thought = m.reasoning_content or m.content.rpartition('</think>')[0].replace('<think>', '') %}"
        "{% if loop.index0 > s.last and (loop.last or thought) %}<think>{{ thought | trim }}</think>{% endif %}"
        "{{ text }}"
        "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}<|end|> "
        "{% elif m.role == 'tool' %}{% if loop.previtem.role != 'tool' %}<|start|>user:{% endif %}"
        "<result>{{ m.content }}</result>{% if loop.last or loop.nextitem.role != 'tool' %}<|end|> {% endif %}"
        "{% elif m.role in ('user', 'system') %}<|start|>{{ m.role }}:{{ m.content }}<|end|> {% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant:{% endif %}",
        ("<|end|>",),
        "<think>",
    ),
    # No reasoning, no text beside a call, another stop after a call, and results as JSON.
    "llama": Family(
        _TOOLS + "{% for m in messages %}<|start|>{{ 'ipython' if m.role == 'tool' else m.role }}<|message|>"
        "{% if m.tool_calls %}{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }})"
        "{% endfor %}<|call|>{% else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<|end|>"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant<|message|>{% endif %}",
        ("<|end|>", "<|call|>"),
        "",
    ),
    # Channels, a stop of its own for the last answer, reasoning until an answer follows, and the call's name repeated.
    "gpt-oss": Family(
        _TOOLS + "{% set s = namespace(name='') %}{% for m in messages %}{% if m.role == 'tool' %}"
        "<|start|>{{ s.name }}<|message|>{{ m.content }}<|end|>{% elif m.role != 'assistant' %}"
        "<|start|>{{ 'user' if m.role == 'user' else 'developer' }}<|message|>{{ m.content }}<|end|>{% else %}"
        "{% set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') "
        "| rejectattr('tool_calls') | list %}"
        "{% if m.thinking and not later %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|pause|>"
        "{% endif %}{% if m.tool_calls %}{% set s.name = m.tool_calls[0].function.name %}<|start|>assistant"
        "{% for c in m.tool_calls %} to={{ c.function.name }}<|message|>{{ c.function.arguments | tojson }}{% endfor %}"
        "<|call|>{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
        "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endif %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        ("<|end|>", "<|call|>", "<|return|>"),
        "<|channel|>final",
    ),
    # Nothing closes a turn, and arguments must be an object.
    "glm": Family(
        _LAST_QUESTION + _TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}<|assistant|>"
        "<think>{{ m.reasoning_content if loop.index0 > s.last }}</think>{{ m.content | trim }}"
        "{% for c in m.tool_calls %}<call>{{ c.function.name }}"
        "{% for k, v in c.function.arguments | items %} {{ k }}={{ v }}{% endfor %}</call>{% endfor %}"
        "{% else %}<|{{ 'observation' if m.role == 'tool' else 'user' if m.role == 'user' else 'system' }}|>"
        "{{ m.content }}{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}",
        ("<|user|>", "<|observation|>"),
        "<think>",
    ),
    # Arguments must be text, tools are not shown, and a question ends in the prompt.
    "deepseek": Family(
        "{% for m in messages %}{% if m.role == 'user' %}<|user|>{{ m.content }}<|assistant|>"
        "{% elif m.role == 'tool' %}<|observation|>{{ m.content }}<|pause|>{% elif m.role == 'system' %}{{ m.content }}"
        "{% elif m.role == 'assistant' %}{{ m.content.split('</think>')[-1] if m.content is not none }}"
        "{% for c in m.tool_calls %}{{ '<call>' + c.function.name + ' ' + c.function.arguments }}{% endfor %}<|end|>"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<think>{% endif %}",
        ("<|end|>",),
        "",
    ),
    # No prompt, ids of nine characters, and the system message and the tools at the last question.
    "mistral": Family(
        _LAST_QUESTION
        + "{% for m in messages %}{% if m.role == 'user' %}{% if loop.index0 == s.last %}"
        + _TOOLS
        + "{% endif %}<|user|>{% if loop.index0 == s.last and messages[0].role == 'system' %}{{ messages[0].content }} "
        "{% endif %}{{ m.content }}<|pause|>{% elif m.role == 'tool' %}"
        "<|observation|>{{ m.content }} {{ m.tool_call_id }}<|pause|>{% elif m.tool_calls %}{% for c in m.tool_calls %}"
        "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
        "<|call|>{{ c.function | tojson }}{{ c.id }}{% endfor %}<|end|>"
        "{% elif m.role == 'assistant' %} {{ m.content | trim }}<|end|>{% endif %}{% endfor %}",
        ("<|end|>",),
        "",
    ),
}
_MARKERS = "start end call return channel message pause tools user system assistant observation"


def tokenizer_of(family):
    tokenizer = byte_tokenizer()
    if family != "bytes":
        tokenizer.add_tokens([f"<|{name}|>" for name in _MARKERS.split()], special_tokens=True)
        tokenizer.chat_template = FAMILIES[family].template
    return tokenizer
