import contextlib
import dataclasses
import functools
import importlib
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.activations import ACT2FN
from transformers.distributed import DistributedConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation

from moe_layer.hf.modeling import backend
from moe_layer.ops import unfused
from tests.hf.tiny import FAMILIES, E, H, I, K, assert_match, batch, build, gradients, greedy, step
from tests.ranks import run_ranks


@pytest.fixture
def calls(monkeypatch):
    """The names of our ops, in the order that the backend calls them."""
    made = []

    def counted(op, *args, **kwargs):
        made.append(op.__name__)
        return op(*args, **kwargs)

    for module, name in ((backend, "fused_experts"), (unfused, "grouped_gemm")):
        monkeypatch.setattr(module, name, functools.partial(counted, getattr(module, name)))
    return made


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "llama4_text"])
def test_the_backend_matches_eager(family, calls):
    stock, model = build(family), build(family, experts_implementation="moe_layer")
    assert_match(step(model, batch()), step(stock, batch()))
    assert calls == ["fused_experts"] * 2
    assert torch.equal(greedy(model), greedy(stock))


def experts_module(*, act="silu", gate=None, norm=False, **flags):
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = E, ACT2FN[act]
            up = ("gate_up_proj", 2 * I, H) if flags.get("has_gate", True) else ("up_proj", I, H)
            for name, *shape in (up, ("down_proj", H, I)):
                stored = shape[::-1] if flags.get("is_transposed") else shape
                setattr(self, name, nn.Parameter(torch.randn(E, *stored) / 8))
                if flags.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(E, shape[0])))
            self.gain = nn.Parameter(torch.rand(E, H)) if norm else None

        def _apply_post_expert_norm(self, rows, expert_ids):
            return nn.functional.rms_norm(rows, (H,), eps=1e-6) * self.gain[expert_ids]

        def forward(self, x, ids, weights):
            """One pair at a time."""
            name = "gate_up_proj" if self.has_gate else "up_proj"

            def project(name, e, row):
                row = row @ (getattr(self, name)[e] if self.is_transposed else getattr(self, name)[e].T)
                return row + getattr(self, f"{name}_bias")[e] if self.has_bias else row

            y = torch.zeros_like(x)
            for token, slot in (ids < E).nonzero():
                e = ids[token, slot]
                h = project(name, e, x[token])
                out = project("down_proj", e, self._apply_gate(h) if self.has_gate else self.act_fn(h))
                y[token] += weights[token, slot] * (self._apply_post_expert_norm(out, e) if norm else out)
            return y

    if gate:
        Experts._apply_gate = gate
    config = PreTrainedConfig()
    config._experts_implementation = "eager"
    module = use_experts_implementation(Experts, **flags)(config)
    module.has_post_expert_norm = norm
    return module


FUSED, UNFUSED = ["fused_experts"], ["grouped_gemm"] * 2


@pytest.mark.parametrize(
    ("options", "ops"),
    [
        ({"act": "gelu_new", "has_bias": True, "is_transposed": True}, FUSED),
        ({"act": "swish"}, FUSED),
        ({"act": "relu2", "has_gate": False, "has_bias": True}, FUSED),
        ({"act": "relu2"}, UNFUSED),
        ({"act": "quick_gelu", "has_bias": True, "is_transposed": True}, UNFUSED),
        ({"act": "silu", "has_gate": False}, UNFUSED),
        ({"gate": lambda self, h: h[..., ::2].tanh() * h[..., 1::2], "is_concatenated": False}, UNFUSED),
        ({"norm": True}, UNFUSED),
    ],
)
def test_every_layout_activation_and_norm_is_honoured(options, ops, calls):
    module = experts_module(**options)
    x, weights = torch.randn(9, H, requires_grad=True), torch.rand(9, K, requires_grad=True)
    ids = torch.rand(9, E + 1).topk(K).indices
    ids[0] = E  # on another rank

    def run(forward):
        y = forward(x, ids, weights)
        return dict(enumerate([y, *torch.autograd.grad(y.square().sum(), [x, weights, *module.parameters()])]))

    assert_match(run(lambda *args: ALL_EXPERTS_FUNCTIONS["moe_layer"](module, *args)), run(module))
    assert calls == ops


@pytest.mark.parametrize("act", ["silu", "mish"])
@pytest.mark.parametrize("autocast", [False, True])
def test_fp32_weights_take_bf16_activations(act, autocast):
    module = experts_module(act=act, has_bias=True)
    x, ids, weights = torch.randn(9, H).bfloat16(), torch.rand(9, E).topk(K).indices, torch.rand(9, K)
    with torch.autocast("cpu", enabled=autocast):
        y = backend.experts_forward(module, x, ids, weights)
    assert y.dtype == torch.bfloat16
    assert_match({"y": y}, {"y": module(x.float(), ids, weights)}, 0.01)


def every_experts_class():
    for path in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        for name in re.findall(r"\n@use_experts_implementation[^@]*?\nclass (\w+)", path.read_text(encoding="utf-8")):
            yield getattr(importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}"), name)


def shrunk(experts_class):
    """Built at the sizes of whichever default config of its model suits it, on the meta device, and then made small."""
    configs = importlib.import_module(experts_class.__module__.replace(".modeling_", ".configuration_"))
    for config_name in configs.__all__:
        with contextlib.suppress(Exception), torch.device("meta"):
            module = experts_class(getattr(configs, config_name)().get_text_config())
            break
    else:
        return None
    up = module.gate_up_proj if module.has_gate else module.up_proj
    if getattr(module, "has_post_expert_norm", False) or up.ndim != 3:
        return None
    shapes = {"gate_up_proj": (2 * I, H), "up_proj": (I, H), "down_proj": (H, I)}
    for name, _ in list(module.named_parameters(recurse=False)):
        shape = shapes[name.removesuffix("_bias")]
        shape = shape[:1] if name.endswith("_bias") else shape[:: -1 if module.is_transposed else 1]
        setattr(module, name, nn.Parameter(torch.randn(E, *shape)))  # large, so that any clamp bites
    module.num_experts = E
    return module


@pytest.mark.slow
def test_the_backend_agrees_with_batched_mm_on_every_experts_class_that_builds_from_its_defaults(calls):
    x, ids, weights = torch.randn(9, H), torch.rand(9, E).topk(K).indices, torch.rand(9, K)
    classes = list(every_experts_class())
    modules = {type(module).__name__: module for module in map(shrunk, classes) if module is not None}
    ours, theirs = (
        {name: ALL_EXPERTS_FUNCTIONS[implementation](module, x, ids, weights) for name, module in modules.items()}
        for implementation in ("moe_layer", "batched_mm")
    )
    print(f"{len(modules)} of {len(classes)} classes, {calls.count('fused_experts')} of them fused")
    assert len(modules) > 0.7 * len(classes) > 20
    assert_match(ours, theirs)


def _under_transformers_expert_parallelism(folder, settings):
    results = []
    for implementation in ("grouped_mm", "moe_layer"):
        model = AutoModelForCausalLM.from_pretrained(
            folder, experts_implementation=implementation, distributed_config=DistributedConfig(**settings)
        )
        logits = step(model.train(), batch())["logits"]
        local = {name: getattr(grad, "to_local", grad.clone)() for name, grad in gradients(model).items()}
        results.append({"logits": logits, **local})
    assert len(results[1]["model.layers.0.mlp.experts.down_proj"]) == E // dist.get_world_size()
    return results


def test_the_backend_works_under_transformers_own_expert_parallelism(tmp_path):
    stock = build("qwen3_moe")
    stock.save_pretrained(tmp_path)
    if "ep_size" in {field.name for field in dataclasses.fields(DistributedConfig)}:
        settings = {"ep_size": 2, "fsdp_size": 2}
    else:
        settings = {"tp_size": 2, "enable_expert_parallel": True}
    for theirs, ours in run_ranks(_under_transformers_expert_parallelism, 2, tmp_path, settings):
        assert_match(ours, theirs)
        assert_match({0: ours["logits"]}, {0: stock(**batch()).logits})
