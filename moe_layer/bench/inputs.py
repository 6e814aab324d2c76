"""The block suite's seeded inputs, which all contenders share, and the results that they should give."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer.bench.workloads import BlockWorkload
from moe_layer.core.types import Activation
from moe_layer.nn.config import MoEConfig
from moe_layer.ops.reference import activate

AUX_LOSS_WEIGHT = 0.01
SKEW = 3.0  # the busiest expert's load over the mean
_MARGIN = 0.25  # between a token's chosen logits and its others, so that routers that round still choose alike


class Inputs(NamedTuple):
    x: Tensor
    grad_output: Tensor
    router: dict[str, Tensor]  # by the names of MoELayer's parameters
    experts: dict[str, Tensor]
    expert_ids: Tensor  # what the router chooses for x
    weights: Tensor  # fp32, and exact in the workload's dtype


@functools.cache
def make_inputs(workload: BlockWorkload, routing: str, device: torch.device) -> Inputs:
    x, grad_output, router, experts = _random_tensors(workload, device)
    with torch.no_grad():
        x = _steered(x, router, workload.top_k, routing == "skewed")
        expert_ids, weights = _route(x.float(), _widened(router), workload.config())
    weights = weights.to(workload.dtype).float()
    return Inputs(x.requires_grad_(), grad_output, router, experts, expert_ids, weights.requires_grad_())


@functools.cache
def _random_tensors(
    workload: BlockWorkload, device: torch.device
) -> tuple[Tensor, Tensor, dict[str, Tensor], dict[str, Tensor]]:
    (T, H, I, E, _), config = workload.sizes, workload.config()
    generator = torch.Generator(device).manual_seed(0)

    def draw(*shape: int, std: float = 1.0) -> Tensor:
        return torch.empty(shape, device=device, dtype=workload.dtype).normal_(std=std, generator=generator)

    def parameter(*shape: int, std: float = config.init_std) -> Tensor:
        return torch.nn.Parameter(draw(*shape, std=std))

    order = -1 if config.transposed else 1
    experts = {"gate_up_proj": parameter(E, *(2 * I, H)[::order]), "down_proj": parameter(E, *(H, I)[::order])}
    if config.expert_bias:
        experts |= {"gate_up_proj_bias": parameter(E, 2 * I), "down_proj_bias": parameter(E, H)}
    router = {"weight": parameter(E, H, std=H**-0.5)} | ({"bias": parameter(E)} if config.router_bias else {})
    return draw(T, H), draw(T, H), router, experts


def _steered(x: Tensor, router: dict[str, Tensor], top_k: int, skewed: bool) -> Tensor:
    """x, moved so that the router itself makes the wanted choice: the block and the layer then do the same work."""
    router = _widened(router)
    logits = F.linear(x.float(), **router)
    shift = torch.zeros_like(logits) + (_popularity(logits, top_k) if skewed else 0)
    chosen = (logits + shift).topk(top_k).indices
    shift += _MARGIN * torch.zeros_like(shift).scatter_(1, chosen, 1.0)
    inverse = torch.linalg.pinv(router["weight"].cpu()).to(x.device)
    return (x.float() + shift @ inverse.T).to(x.dtype)


def _popularity(logits: Tensor, top_k: int) -> Tensor:
    """A normally distributed bonus per expert, as wide as it takes to reach SKEW or nearly the most that K allows."""
    T, E = logits.shape
    quantiles = torch.special.ndtri((torch.arange(E) + 0.5) / E)
    bonus = quantiles[torch.randperm(E, generator=torch.Generator().manual_seed(0))].to(logits.device)
    wanted, low, high = min(SKEW * T * top_k / E, 0.95 * T), 0.0, 4.0
    for _ in range(14):
        width = (low + high) / 2
        busiest = (logits + width * bonus).topk(top_k).indices.flatten().bincount().max()
        low, high = (width, high) if busiest < wanted else (low, width)
    return high * bonus


def _route(x: Tensor, router: dict[str, Tensor], config: MoEConfig) -> tuple[Tensor, Tensor]:
    logits = F.linear(x, **router)
    chosen, expert_ids = logits.topk(config.top_k)
    if config.score == "sigmoid":
        return expert_ids, chosen.sigmoid()
    return expert_ids, chosen.softmax(-1) if config.weights_sum_to_one else logits.softmax(-1).gather(1, expert_ids)


def _widened(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().float().requires_grad_() for name, tensor in tensors.items()}


@functools.lru_cache(maxsize=1)  # several GB each
def expected(
    workload: BlockWorkload, scope: str, routing: str, device: torch.device, balanced: bool
) -> dict[str, Tensor]:
    """The output and the gradients of x, the experts, and the routing weights or the router, from a loop in fp32."""
    inputs, config = make_inputs(workload, routing, device), workload.config()
    x, experts = inputs.x.detach().float().requires_grad_(), _widened(inputs.experts)
    if scope == "layer":
        router = _widened(inputs.router)
        expert_ids, weights = _route(x, router, config)
        leaves = {"x": x, **experts, **{f"router.{name}": tensor for name, tensor in router.items()}}
    else:
        expert_ids, weights = inputs.expert_ids, inputs.weights.detach().requires_grad_()
        leaves = {"x": x, **experts, "weights": weights}
    output = _expert_loop(x, experts, expert_ids, weights, config)
    loss = (output * inputs.grad_output).sum()
    if balanced:
        loss = loss + AUX_LOSS_WEIGHT * _load_loss(F.linear(x, **router), expert_ids, config)
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    return {"output": output.detach(), **{f"d {name}": grad for name, grad in zip(leaves, gradients, strict=True)}}


def _load_loss(logits: Tensor, expert_ids: Tensor, config: MoEConfig) -> Tensor:
    scores = logits.sigmoid() if config.score == "sigmoid" else logits.softmax(-1)
    share = expert_ids.flatten().bincount(minlength=config.num_experts) / expert_ids.numel()
    return config.num_experts * (share * scores / scores.sum(-1, keepdim=True)).sum(-1).mean()


def _expert_loop(x: Tensor, experts: dict[str, Tensor], ids: Tensor, weights: Tensor, config: MoEConfig) -> Tensor:
    activation = Activation(config.activation, config.activation_limit, config.interleaved)
    slices = {name: tensor.unbind() for name, tensor in experts.items()}

    def project(rows: Tensor, name: str, expert: int) -> Tensor:
        matrix = slices[name][expert]
        bias = slices[f"{name}_bias"][expert] if config.expert_bias else None
        return F.linear(rows, matrix.T if config.transposed else matrix, bias)

    output = torch.zeros_like(x)
    for expert in range(config.num_experts):
        token, slot = torch.where(ids == expert)
        scale = weights[token, slot, None]
        h = project(x[token] * scale if config.pre_mul else x[token], "gate_up_proj", expert)
        y = project(activate(h, activation), "down_proj", expert)
        output.index_add_(0, token, y if config.pre_mul else y * scale)
    return output
