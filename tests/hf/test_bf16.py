"""Swapped models in bf16: through the kernels on a GPU, and on the torch backend on the CPU.

Stock routers round their logits and so choose differently now and then. These tests replay their choice.
"""

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from moe_layer import hf
from moe_layer.core.backends import resolve_backend
from moe_layer.hf.modeling.families import family_of
from moe_layer.nn.layer import moe_layers
from tests.hf.tiny import FAMILIES, K, assert_match, batch, build, step
from tests.oracle import relative_error
from tests.ranks import run_ranks

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def in_bf16(family, device, **options):
    """Buffers keep their precision, as they do in a loaded model."""
    model = build(family, **options).to(device)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def record(stock):
    """A list that gains each router call's expert ids."""
    choices = []

    def keep(router, args, output):
        ids = [tensor for tensor in output if not tensor.is_floating_point()]
        choices.append(ids[0] if ids else output[0].topk(K).indices)  # Llama 4 returns dense scores

    for block in stock.modules():
        if family := family_of(block):
            getattr(block, family.router).register_forward_hook(keep)
    return choices


def replaying(model, choices):
    pending = iter(choices)
    for _, layer in moe_layers(model):
        layer.register_forward_pre_hook(lambda layer, args: (args[0], None, next(pending)))
    return model


def grouped(result):
    """The logits, and gradients by kind. Linear attention's are left out: in bf16 even the stock ones are noise."""
    kinds = {"logits": "logits", "up": "experts.gate_up", "down": "experts.down", "attention": "self_attn"}
    groups = {kind: [t for name, t in result.items() if part in name] for kind, part in kinds.items()}
    groups["router"] = [t for name, t in result.items() if ".gate." in name or ".router." in name]
    return {kind: torch.cat([tensor.flatten().float() for tensor in group]) for kind, group in groups.items()}


def assert_as_accurate(ours, stock, exact):
    errors = {
        kind: (relative_error(grouped(ours)[kind], want), relative_error(grouped(stock)[kind], want))
        for kind, want in grouped(exact).items()
    }
    print({kind: f"{got:.4f} against {theirs:.4f}" for kind, (got, theirs) in errors.items()})
    assert all(got < 2 * theirs < 0.2 for got, theirs in errors.values()), errors


@devices
@pytest.mark.parametrize("family", FAMILIES)
def test_a_swapped_model_is_as_accurate_as_stock_and_reloads(family, device, tmp_path):
    assert (resolve_backend("auto", torch.device(device), torch.bfloat16) == "torch") == (device == "cpu")
    stock, inputs = in_bf16(family, device), batch(4, 32, device=device)
    choices = record(stock)
    theirs = step(stock, inputs)
    exact = replaying(hf.swap(in_bf16(family, device).float(), backend="torch"), choices)
    model = replaying(hf.swap(in_bf16(family, device)), choices)
    assert_as_accurate(step(model, inputs), theirs, step(exact, inputs))

    # A near tie may go either way, so decode along the stock model's text and compare each step's logits.
    settings = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    prompt = inputs["input_ids"][:, :16]
    want = stock.eval().generate(prompt, **settings)
    got = model.eval().generate(
        prompt, prefix_allowed_tokens_fn=lambda row, ids: [int(want.sequences[row, len(ids)])], **settings
    )
    assert relative_error(torch.stack(got.logits), torch.stack(want.logits)) < 0.05

    hf.save_pretrained(model, tmp_path)
    assert_match(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), stock.state_dict(), 0)


@devices
@pytest.mark.parametrize("activation", ["silu", "mish"])
def test_the_experts_backend_is_close_to_eager(activation, device):
    """With one layer, both routers see the same input."""
    options = {"num_hidden_layers": 1, "hidden_act": activation}
    ours, stock = (
        grouped(step(in_bf16("qwen3_moe", device, experts_implementation=name, **options), batch(4, 32, device=device)))
        for name in ("moe_layer", "eager")
    )
    assert_match(ours, stock, 0.04)


def _load_step_and_save(folder, device):
    inputs = batch(4, 32, seed=dist.get_rank(), device=device)
    unsharded = hf.from_pretrained(folder / "in", device=device).train()
    model = hf.from_pretrained(folder / "in", ep_size=2, device=device).train()
    error = relative_error(step(model, inputs)["logits"], step(unsharded, inputs)["logits"])
    hf.save_pretrained(model, folder / "out")
    return error


@devices
def test_two_ranks_load_run_and_save(device, tmp_path):
    stock = in_bf16("qwen3_moe", "cpu", num_hidden_layers=1)
    stock.save_pretrained(tmp_path / "in")
    assert max(run_ranks(_load_step_and_save, 2, tmp_path, device, device=device)) < 0.02
    assert_match(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), stock.state_dict(), 0)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the tests above run the kernels themselves")
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "llama4_text"])
def test_the_kernels_match_stock_in_the_interpreter(family):
    pytest.importorskip("triton")
    assert_match(step(hf.swap(build(family), backend="triton"), batch()), step(build(family), batch()))
