"""What the block suite times: the floor, our backends, and what torch and transformers offer."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_layer import MoEConfig, MoELayer, fused_experts, with_aux_loss
from moe_layer.bench import peers
from moe_layer.bench.cases import FLOOR, Case, Contender, Search, Trial, gradients_of
from moe_layer.bench.inputs import AUX_LOSS_WEIGHT, Inputs, expected, make_inputs
from moe_layer.core.backends import resolve_backend
from moe_layer.core.types import Activation
from moe_layer.ops.reference import activate

Block = Callable[[Tensor, dict[str, Tensor], Tensor, Tensor], Tensor]  # x, experts, expert ids, weights


def _inputs(case: Case) -> Inputs:
    return make_inputs(case.workload, case.routing, case.device)


def _expected(case: Case) -> Callable[[], dict[str, Tensor]]:
    balanced = case.scope == "layer" and case.contender.ours
    return functools.partial(expected, case.workload, case.scope, case.routing, case.device, balanced)


def _block_trial(
    case: Case, block: Block, ids_dtype: torch.dtype, weights_dtype: torch.dtype, notes: tuple[str, ...] = ()
) -> Trial:
    """Each contender gets the routing in the dtypes that its own router would give."""
    x, grad_output, _, experts, ids, weights = _inputs(case)
    ids, weights = ids.to(ids_dtype), weights.detach().to(weights_dtype).requires_grad_()
    backward = gradients_of([x, *experts.values(), weights], grad_output)
    return Trial(lambda: block(x, experts, ids, weights), backward, _expected(case), notes)


def _layer_leaves(inputs: Inputs) -> list[Tensor]:
    return [inputs.x, *inputs.experts.values(), *inputs.router.values()]


def _adopt(module: nn.Module, parameters: dict[str, Tensor]) -> None:
    for name, parameter in parameters.items():
        setattr(module, name, parameter)


def _floor(case: Case, search: Search) -> Trial:
    """The same FLOPs as six batched GEMMs on perfectly even groups, and no other work."""
    T, H, I, E, K = case.workload.sizes
    rows = max(round(T * K / E), 1)

    def draw(*shape: int, std: float = 1.0) -> Tensor:
        return torch.empty(E, *shape, device=case.device, dtype=case.workload.dtype).normal_(std=std)

    x, h, a, up, down = draw(rows, H), draw(rows, 2 * I), draw(rows, I), draw(2 * I, H, std=0.02), draw(H, I, std=0.02)
    return Trial(lambda: (x @ up.mT, a @ down.mT)[1], lambda _: (x @ down, h @ up, h.mT @ x, x.mT @ a), None)


def _ours(case: Case, search: Search) -> Trial:
    config = case.workload.config(backend=case.contender.name, aux_loss_weight=AUX_LOSS_WEIGHT)
    if case.scope == "layer":
        return _our_layer(case, config)
    names = ("backend", "pre_mul", "activation", "transposed", "interleaved")
    options = {name: getattr(config, name) for name in names}

    def block(x: Tensor, experts: dict[str, Tensor], ids: Tensor, weights: Tensor) -> Tensor:
        up, down = experts["gate_up_proj"], experts["down_proj"]
        up_bias, down_bias = experts.get("gate_up_proj_bias"), experts.get("down_proj_bias")
        return fused_experts(x, up, down, ids, weights, gate_up_bias=up_bias, down_bias=down_bias, **options)

    return _block_trial(case, block, torch.int64, torch.float32)


def _our_layer(case: Case, config: MoEConfig) -> Trial:
    inputs, layer = _inputs(case), MoELayer(config, device="meta")
    _adopt(layer.router, inputs.router)
    _adopt(layer.experts, inputs.experts)
    leaves = _layer_leaves(inputs)

    def backward(output: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(with_aux_loss(_RestOfModel.apply(output, inputs.grad_output), layer), leaves)

    return Trial(lambda: layer(inputs.x), backward, _expected(case))


class _RestOfModel(torch.autograd.Function):
    """A loss that costs nothing, and whose gradient is `grad_output`."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, grad_output: Tensor) -> Tensor:
        ctx.grad_output = grad_output
        return output.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.grad_output, None


def backend_obstacle(case: Case) -> str | None:
    try:
        resolve_backend(case.contender.name, case.device, case.workload.dtype)
    except ValueError as error:
        return str(error)
    return None


def _compiled(case: Case, search: Search) -> Trial:
    config = case.workload.config()
    activation = Activation(config.activation, config.activation_limit, config.interleaved)

    def block(x: Tensor, experts: dict[str, Tensor], ids: Tensor, weights: Tensor) -> Tensor:
        sorted_ids, order = ids.flatten().sort(stable=True)
        ends = torch.searchsorted(sorted_ids, torch.arange(config.num_experts, device=x.device), right=True).int()
        place = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=x.device))
        rows, scale = x[order // config.top_k], weights.flatten()[order, None]

        def project(rows: Tensor, name: str) -> Tensor:
            return F.grouped_mm(rows, experts[name] if config.transposed else experts[name].mT, offs=ends)

        h = project(rows * scale if config.pre_mul else rows, "gate_up_proj")
        a = activate(h + experts["gate_up_proj_bias"][sorted_ids] if config.expert_bias else h, activation)
        y = project(a if config.pre_mul else a * scale, "down_proj")  # a is narrower than y, and kept anyway
        if config.expert_bias:
            y = y + experts["down_proj_bias"][sorted_ids] * scale
        return y[place].unflatten(0, ids.shape).sum(1)

    return _block_trial(case, peers.compile_alone(block), torch.int64, case.workload.dtype)


def _compiled_obstacle(case: Case) -> str | None:
    return None if case.workload.dtype == torch.bfloat16 else "compiled, it takes bf16 alone"


def _transformers(case: Case, search: Search) -> Trial:
    inputs, (stock, router) = _inputs(case), peers.transformers_layer(case.workload.style, case.workload.config())
    _adopt(router, inputs.router)
    _adopt(stock.get_submodule("experts"), inputs.experts)
    if case.scope == "block":
        experts = stock.get_submodule("experts")
        return _block_trial(case, lambda x, _, *routing: experts(x, *routing), torch.int64, case.workload.dtype)

    def forward() -> Tensor:
        output = stock(inputs.x[None])
        return (output[0] if isinstance(output, tuple) else output).view_as(inputs.x)

    notes = ["it computes no balance loss"]
    if case.workload.style == "llama4":
        notes.append("its Llama 4 layer has no grouped_mm path, and sends every token through every expert")
    return Trial(forward, gradients_of(_layer_leaves(inputs), inputs.grad_output), _expected(case), tuple(notes))


def _transformers_obstacle(case: Case) -> str | None:
    if case.workload.style == "llama4" and case.scope == "block":
        return "its Llama 4 experts take no routing; try --scope layer"
    return None


def _liger(case: Case, search: Search) -> Trial:
    block, notes = peers.liger_block(search)
    return _block_trial(case, block, torch.int32, case.workload.dtype, notes)


def _sonic(case: Case, search: Search) -> Trial:
    block, notes = peers.sonic_block(search)
    return _block_trial(case, block, torch.int32, torch.float32, notes)


def _liger_obstacle(case: Case) -> str | None:
    if case.device.type != "cuda":
        return "it needs a GPU"
    return None if case.workload.style == "plain" else f"it lacks the layout or the maths of {case.workload.style}"


def _sonic_obstacle(case: Case) -> str | None:
    if obstacle := _liger_obstacle(case):
        return obstacle
    if torch.cuda.get_device_capability(case.device) < (9, 0):
        return "it needs a Hopper or later GPU"
    return "it takes bf16 or fp16" if case.workload.dtype == torch.float32 else None


CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender(FLOOR, "floor", _floor, parts=0),
        Contender("hopper", "moe_layer hopper", _ours, backend_obstacle, ("triton",), ours=True),
        Contender("triton", "moe_layer triton", _ours, backend_obstacle, ("triton",), ours=True),
        Contender("torch", "moe_layer torch", _ours, parts=0, ours=True),
        Contender("sonic", "SonicMoE", _sonic, _sonic_obstacle, ("sonicmoe",), parts=len(peers.SONIC_TILES)),
        Contender("liger", "Liger", _liger, _liger_obstacle, ("liger_kernel.ops.fused_moe",)),
        Contender("compiled", "compiled grouped_mm", _compiled, _compiled_obstacle, ("torch._inductor.compile_fx",)),
        Contender(
            "transformers",
            "transformers",
            _transformers,
            _transformers_obstacle,
            ("transformers.models.qwen3_moe.modeling_qwen3_moe",),
            parts=0,
        ),
    )
}
WHOLE_LAYERS = ("hopper", "triton", "torch", "transformers")
