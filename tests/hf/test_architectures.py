"""Every architecture with experts in the installed transformers, against itself. A new one fails here if it must."""

import copy

import pytest
import torch
import torch.distributed as dist

from moe_layer import add_lora, hf, routing_stats
from moe_layer.hf.modeling.experts import is_fused
from moe_layer.nn.experts import routed_experts
from tests.hf.architectures import installed, tiny
from tests.hf.tiny import batch, gradients, whole
from tests.lora.adapted import as_if_trained
from tests.oracle import relative_error
from tests.ranks import run_ranks

OWN_LOOPS = "not on transformers' experts interface"
UNSUPPORTED = dict.fromkeys(("dbrx", "jetmoe", "nllb_moe", "switch_transformers", "vitpose_backbone"), OWN_LOOPS)
UNSUPPORTED["muse_spark"] = "one norm that all experts share cannot be split between ranks"
QUICK = ("deepseek_v4", "gemma4", "nemotron_h", "qwen3_vl_moe")  # clamped, a router of its own, ungated, a tower
SUPPORTED = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name in installed()
    if name not in UNSUPPORTED
]


def logits(model):
    inputs = batch()
    torch.manual_seed(2)
    return model(inputs["input_ids"], attention_mask=inputs["attention_mask"], use_cache=False)[0]


def step(model):
    model.train().zero_grad()
    output = logits(model)
    (output * torch.randn(output.shape, generator=torch.Generator().manual_seed(3))).mean().backward()
    return {"logits": output.detach(), **whole(gradients(model))}


def assert_match(got, want):
    """A gradient that is zero in exact arithmetic, such as that of the keys' bias, is noise on both sides."""
    floor = 1e-6 * max(value.norm() for key, value in want.items() if key != "logits")
    for key in got.keys() | want.keys():
        ours, theirs = (each.get(key, torch.zeros(())) for each in (got, want))
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm() + floor, key


def on_two_ranks(folder):
    model = hf.from_pretrained(folder / "stock", ep_size=2, attn_implementation="eager")
    results = step(model)
    hf.save_pretrained(model, folder / "saved")
    return results if dist.get_rank() == 0 else None


@pytest.mark.parametrize("architecture", SUPPORTED)
def test_it_matches_stock_whole_and_sharded_takes_adapters_and_reloads(architecture, tmp_path):
    def reloaded(name):
        options = {"attn_implementation": "eager", "experts_implementation": "eager"}
        return type(stock).from_pretrained(tmp_path / name, **options)

    stock = tiny(architecture)
    stock.save_pretrained(tmp_path / "stock")
    before, model = logits(stock.eval()), hf.swap(copy.deepcopy(stock))
    want = step(copy.deepcopy(stock))
    assert_match(step(model), want)
    assert any(stats.load.sum() > 0 for stats in routing_stats(model).values())

    assert_match(run_ranks(on_two_ranks, 2, tmp_path)[0], want)
    assert relative_error(logits(reloaded("saved")), before) < 1e-5

    model = as_if_trained(add_lora(hf.from_pretrained(tmp_path / "stock", attn_implementation="eager"), 2), std=1)
    hf.save_pretrained(model, tmp_path / "merged")
    after = logits(model)
    assert relative_error(logits(reloaded("merged")), after) < 1e-4 < relative_error(before, after)
    trained = step(model).keys() - {"logits"}
    assert trained
    assert all(".lora." in key for key in trained)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "changes"), [("deepseek_v4", {"swiglu_limit": 0.5}), ("hunyuan_v1_moe", {"hidden_act": "relu"})]
)
def test_adopted_experts_in_bf16_on_the_gpu(architecture, changes):
    """A fused clamp, and an activation that is not fused. Each layer gets what it got in the whole model's pass."""
    stock = tiny(architecture, **changes).cuda().bfloat16()
    model, calls = hf.swap(copy.deepcopy(stock)), {}
    for name, experts in routed_experts(model):
        assert is_fused(experts) == (architecture == "deepseek_v4")
        experts.register_forward_hook(lambda _, args, y, name=name: calls.update({name: args}))
    model(**batch(length=64, device="cuda"), use_cache=False).loss.backward()
    for name, (x, ids, weights) in calls.items():
        grad, theirs = torch.randn_like(x), stock.get_submodule(name)

        def run(experts, x=x, ids=ids, weights=weights, grad=grad):
            dtype = experts.down_proj.dtype
            leaves = [x.detach().to(dtype).requires_grad_(), weights.detach().to(dtype).requires_grad_()]
            y = experts(leaves[0], ids, leaves[1])
            return [y, *torch.autograd.grad(y, [*leaves, *experts.parameters()], grad.to(dtype))]

        # Rounding moves values across a clamp or a kink, whatever computes them, so stock in bf16 sets the bound.
        for ours, rounded, exact in zip(run(model.get_submodule(name)), run(theirs), run(theirs.double()), strict=True):
            assert relative_error(ours, exact) < max(2e-2, 1.5 * relative_error(rounded, exact)), name
