"""Adapters on packed experts, against stock transformers in float64 on the same values."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from moe_layer import Routing, hf
from moe_layer.core.formats import FORMATS as OUR_FORMATS
from moe_layer.ops.packed import dequantise, quantise_nf4
from moe_layer.parallel import global_state_dict
from moe_layer.parallel.rebalancing.migration import move_experts
from tests import oracle
from tests.hf.tiny import assert_match, batch, whole
from tests.lora.adapted import as_if_trained
from tests.quantised.published import FORMATS, H, edit_config, publish
from tests.ranks import run_ranks
from tests.tiers import slow_in_the_interpreter

ALL_FORMATS = (*FORMATS, "nf4")
LORA = {"rank": 4, "alpha": 8}


def source(folder, format, **changes):
    """The keywords that load a model in `format`, and the stock model with its values."""
    if format != "nf4":
        return {"name_or_folder": folder / "quantised"}, publish(folder, format, **changes)
    stock, nf4 = publish(folder, "fp8", **changes).float(), OUR_FORMATS["nf4"]._replace(scale="float32")
    stock.save_pretrained(folder / "plain")
    for key, weight in stock.state_dict().items():
        if ".experts." in key:
            weight.copy_(dequantise(nf4, *quantise_nf4(nf4, weight)))
    return {"name_or_folder": folder / "plain", "quantize": "nf4"}, stock.double()


def adapted(options, **more):
    return as_if_trained(hf.from_pretrained(**options, lora=LORA, **{"dtype": torch.float32} | more)).train()


def step(model, device="cpu"):
    output = model(**batch(device=device), use_cache=False)
    output.loss.backward()
    grads = whole({key: p.grad for key, p in model.named_parameters() if p.requires_grad})
    return {key: value.detach().cpu() for key, value in ({"logits": output.logits} | grads).items()}


def with_updates(stock, factors):
    """The stock model's tensors, with W + 2 · B · A for the experts'."""
    state = dict(stock.state_dict())
    for key in [key for key in factors if key.endswith("_a")]:
        owner, _, stem = key.removesuffix("_a").partition(".lora.")
        update = 2 * factors[f"{owner}.lora.{stem}_b"] @ factors[key]
        name = f"{owner}.{'gate_up' if stem == 'up' else 'down'}_proj"
        state[name] = state[name] + (update.mT if stock.config.model_type == "gpt_oss" else update)
    return state


def factors_of(model):
    state = whole({key: value for key, value in global_state_dict(model).items() if ".lora." in key})
    return {key: value.detach().cpu().double().requires_grad_() for key, value in state.items()}


def stock_step(stock, factors):
    output = torch.func.functional_call(stock, with_updates(stock, factors), (), {**batch(), "use_cache": False})
    grads = torch.autograd.grad(output.loss, list(factors.values()))
    return {"logits": output.logits.detach(), **dict(zip(factors, grads, strict=True))}


@pytest.mark.parametrize(
    ("format", "backend"),
    [(name, "torch") for name in ALL_FORMATS]
    + [pytest.param(name, "triton", marks=() if name == "nf4" else slow_in_the_interpreter) for name in ALL_FORMATS],
)
def test_outputs_and_gradients(tmp_path, format, backend):
    options, stock = source(tmp_path, format)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = adapted(options, backend=backend, device=device)
    assert model.model.layers[0].mlp.experts.down_proj.dtype == torch.uint8
    assert_match(step(model, device), stock_step(stock, factors_of(model)), 2e-5)


def rebalanced(options):
    model = adapted(options, ep_size=2)
    before = step(model)["logits"]
    move_experts(model.model.layers[0].mlp.experts, [7, 1, 2, 4, 3, 5, 6, 0])
    return before, step(model)["logits"]


def test_packed_experts_move_between_ranks_that_have_replicas(tmp_path):
    options, _ = source(tmp_path, "nvfp4")
    for before, after in run_ranks(rebalanced, 4, options):
        assert oracle.relative_error(after, before) < 1e-6


def on_two_ranks(sources, device, folder):
    results = []
    for number, (options, sharding) in enumerate(sources):
        model = adapted(options, device=device, **sharding)
        hf.save_pretrained(model, folder / f"merged-{number}")
        results.append((factors_of(model), step(model, device)))
    return results if dist.get_rank() == 0 else None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_ranks_train_and_save_merged_weights(tmp_path, device):
    formats = ALL_FORMATS if device == "cpu" else ("mxfp4", "nf4")
    made = [source(tmp_path / format, format) for format in formats]
    layouts = [{"ep_size": 2}, {"ep_size": 2, "dispatch": "fixed"}, {"ep_size": 1}]
    cases = [(options, layout, stock) for options, stock in made for layout in layouts]
    results, _ = run_ranks(on_two_ranks, 2, [case[:2] for case in cases], device, tmp_path, device=device)
    for number, ((*_, stock), (factors, got)) in enumerate(zip(cases, results, strict=True)):
        assert_match(got, stock_step(stock, factors), 2e-5)
        merged = AutoModelForCausalLM.from_pretrained(tmp_path / f"merged-{number}")
        assert_match(merged.state_dict(), with_updates(stock, factors), 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ALL_FORMATS)
def test_bf16_on_the_gpu(tmp_path, format):
    """One layer on given routing, since bf16 would change the routing of a whole model."""
    options, stock = source(tmp_path, format)
    model = adapted(options, dtype=torch.bfloat16, device="cuda")
    experts, prefix = model.model.layers[0].mlp.experts, "model.layers.0.mlp.experts."
    x, weights, grad = torch.randn(300, H).bfloat16(), torch.rand(300, 2), torch.randn(300, H).bfloat16()
    ids, rows = torch.rand(300, 7).topk(2).indices, x.cuda().requires_grad_()  # the last expert stays idle
    y = experts(rows, Routing(ids.cuda(), weights.cuda()))
    y.backward(grad.cuda())
    got = {prefix + key: p.grad for key, p in experts.named_parameters() if p.requires_grad} | {"y": y, "x": rows.grad}

    factors, x = {key: value for key, value in factors_of(model).items() if prefix in key}, x.double().requires_grad_()
    state = {key.removeprefix(prefix): value for key, value in with_updates(stock, factors).items()}
    layout = {"activation": "clamped_swiglu", "transposed": True, "interleaved": True} if format == "mxfp4" else {}
    biases = {"gate_up_bias": state.get("gate_up_proj_bias"), "down_bias": state.get("down_proj_bias")}
    want = oracle.experts(x, state["gate_up_proj"], state["down_proj"], ids, weights, **layout, **biases)
    want.backward(grad.double())
    assert_match(got, {key: value.grad for key, value in factors.items()} | {"y": want, "x": x.grad}, 1.5e-2)


def test_backward_keeps_no_widened_weights(tmp_path):
    options, _ = source(tmp_path, "int4")
    experts, kept = adapted(options).model.layers[0].mlp.experts, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        experts(torch.randn(4, H, requires_grad=True), Routing(torch.tensor([[0, 1]] * 4), torch.rand(4, 2)))
    assert 0 < max(tensor.numel() for tensor in kept if tensor.is_floating_point()) < experts.down_proj.numel()


def test_training_the_packed_weights_is_refused(tmp_path):
    publish(tmp_path, "int4")
    model = hf.from_pretrained(tmp_path / "quantised")
    model(**batch())
    with pytest.raises(ValueError, match="cannot train themselves"):
        model.train()(**batch())


SCALES = "model.layers.1.mlp.experts.3.up_proj.weight_scale"


@pytest.mark.parametrize(
    ("format", "key", "damage", "message"),
    [
        ("fp8", f"{SCALES}_inv", None, r"experts\.3\.up_proj\.weight_scale_inv is missing"),
        ("fp8", f"{SCALES}_inv", lambda scales: scales.T.contiguous(), r"must have shape \[1, 2\]"),
        ("int4", SCALES, None, "weight_scale is missing"),
        ("int4", SCALES, lambda scales: scales.to(torch.int32), "must be BF16 or F16 or F32"),
        ("nvfp4", f"{SCALES}_2", None, "weight_scale_2 is missing"),
        ("mxfp4", "model.layers.1.mlp.experts.down_proj_scales", lambda scales: scales[:4], "must have shape"),
    ],
)
def test_bad_scales_are_named(tmp_path, format, key, damage, message):
    publish(tmp_path, format)
    tensors = load_file(path := tmp_path / "quantised" / "model.safetensors")
    scales = tensors.pop(key)
    save_file(tensors if damage is None else tensors | {key: damage(scales)}, path)
    with pytest.raises(ValueError, match=message):
        hf.from_pretrained(path.parent, lora=LORA)


def test_unknown_formats_are_named(tmp_path):
    publish(tmp_path, "int4")
    with pytest.raises(ValueError, match="quantize must be 'nf4' or None"):
        hf.from_pretrained(tmp_path / "plain", quantize="int4")
    edit_config(tmp_path / "quantised", quantization_config={"quant_method": "awq"})
    with pytest.raises(ValueError, match="quantised with quant_method='awq'"):
        hf.from_pretrained(tmp_path / "quantised")
