import contextlib
import io
import re
import runpy
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moe_layer.hf  # noqa: F401  (paid once, by the server that forks the ranks)
from tests.hf.tiny import build, tokenizer
from tests.parallel.harness import needs_deepspeed
from tests.ranks import run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, *arguments):
    """As a script. Returns the losses that it printed."""
    sys.argv = [name, *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return [float(loss) for loss in re.findall(r"\bloss'?:? '?([\d.]+)", output.getvalue())]


def held_out_loss(folder):
    ids = AutoTokenizer.from_pretrained(folder)(topics["with"][:128], return_tensors="pt").input_ids
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss.item()


@pytest.mark.parametrize(
    ("name", "family", "ranks"),
    [
        ("own_loop.py", "granitemoe", 2),
        ("with_trainer.py", "granitemoe", 1),
        ("with_trl.py", "qwen3_moe", 2),
        pytest.param("with_deepspeed.py", "granitemoe", 2, marks=needs_deepspeed),
        ("upcycle.py", "llama", 2),
    ],
)
def test_an_example_leaves_a_better_model_that_plain_transformers_loads(name, family, ranks, tmp_path):
    source, output = tmp_path / "source", tmp_path / "output"
    build(family).save_pretrained(source)
    tokenizer().save_pretrained(source)
    losses, *_ = run_ranks(run_example, ranks, name, source, output, "--steps=4", "--lr=0.01", init_group=False)
    assert len(losses) >= 4
    assert held_out_loss(output) < held_out_loss(source) - 0.5
