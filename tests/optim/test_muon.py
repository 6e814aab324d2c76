"""Muon against a plain implementation in float64, alone and on every layout of four ranks."""

import copy
import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import moe_layer
from moe_layer import MoEConfig, MoELayer
from moe_layer.core.remainders import join_remainder
from moe_layer.ops.muon import descend_, nesterov_, orthogonalize
from moe_layer.optim import AdamW, Muon, members
from moe_layer.parallel import local_part
from moe_layer.parallel.rebalancing.migration import move_experts, restore_order
from tests.oracle import relative_error
from tests.ranks import run_ranks

H, I, HEAD, VOCAB = 12, 5, 3, 10
LR, DECAY = 0.01, 0.3
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Attention(nn.Module):
    """On four ranks each holds a whole head of the queries, and parts of the keys' heads."""

    head_dim = HEAD

    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = nn.Linear(H, 4 * HEAD), nn.Linear(H, 2 * HEAD), nn.Linear(H, 2 * HEAD)
        self.o_proj = nn.Linear(4 * HEAD, H, bias=False)


def toy(experts=4, **layout):
    torch.manual_seed(0)
    config = MoEConfig(H, I, experts, 2, shared_intermediate_size=7, shared_expert_gate=True, **layout)
    model = nn.Module()
    model.embed, model.norm = nn.Embedding(VOCAB, H), nn.RMSNorm(H)
    model.layers = nn.ModuleList(nn.Sequential(Attention(), MoELayer(config)) for _ in range(3))
    model.out = nn.Linear(H, VOCAB, bias=False)
    return model


def gradient(name, shape, step):
    generator = torch.Generator().manual_seed(sum(name.encode()) + 1000 * step)
    return torch.randn(shape, generator=generator) * (math.nan if step == 1 else 1)


def matrices_in(name, tensor, transposed=False, interleaved=False):
    """Views of the matrices that the recipe orthogonalises one by one. None for AdamW's parameters."""
    if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
        return tensor.split(HEAD)
    if name.endswith("experts.gate_up_proj"):
        experts = [each.T if transposed else each for each in tensor]
        return [half for each in experts for half in ((each[::2], each[1::2]) if interleaved else (each[:I], each[I:]))]
    if name.endswith("experts.down_proj"):
        return list(tensor)
    if name.endswith("gate_up_proj.weight"):
        return tensor.chunk(2)
    return [tensor] if name.endswith(("o_proj.weight", "down_proj.weight")) else None


def oracle_updates(model, **layout):
    """Of steps 0, 2 and 3, since step 1 is not finite. The SVD stands in for the iteration."""
    start = {name: each.detach().double() for name, each in model.named_parameters()}
    weights = {name: each.clone() for name, each in start.items()}
    momenta = {name: torch.zeros_like(each) for name, each in weights.items() if matrices_in(name, each, **layout)}
    decaying = ("out.weight", "output_gate.weight")
    rest = [name for name in weights if name not in momenta]
    adamw = torch.optim.AdamW(
        [{"params": [weights[name]], "weight_decay": DECAY * name.endswith(decaying)} for name in rest], LR, (0.9, 0.95)
    )
    for step in (0, 2, 3):
        for name, weight in weights.items():
            weight.grad = gradient(name, weight.shape, step).double()
        nn.utils.clip_grad_norm_(weights.values(), 1.0)
        adamw.step()
        for name, momentum in momenta.items():
            grad = weights[name].grad
            nesterov = grad + 0.95 * momentum.mul_(0.95).add_(grad)
            for matrix, direction in zip(
                *(matrices_in(name, t, **layout) for t in (weights[name], nesterov)), strict=True
            ):
                u, _, vh = torch.linalg.svd(direction, full_matrices=False)
                matrix.mul_(1 - LR * DECAY).sub_(LR * 0.2 * math.sqrt(max(matrix.shape)) * u @ vh)
    return {name: weights[name] - start[name] for name in weights}


def train(model, optimizer, between_steps=lambda step: None):
    """Four steps on the gradients that the oracle has. Each rank takes its part of them, wherever the experts are."""
    for step in range(4):
        for name, parameter in model.named_parameters():
            whole = gradient(name, parameter.shape, step).to(parameter.device)
            table = getattr(model.get_submodule(name.rpartition(".")[0]), "slot_of_expert", None)
            parameter.grad = torch.empty_like(parameter)
            part, region = local_part(parameter.grad)
            part.copy_((whole if table is None else whole[table.argsort()])[region])
        optimizer.step()
        between_steps(step)
    restore_order(model)


def assert_matches_oracle(weights, model, tolerance, **layout):
    start = dict(model.named_parameters())
    for name, want in oracle_updates(model, **layout).items():
        assert relative_error(weights[name].cpu().double() - start[name].double(), want) < tolerance, name


@pytest.mark.parametrize("layout", [{}, {"transposed": True}, {"interleaved": True, "transposed": True}])
@pytest.mark.parametrize(
    ("device", "dtype", "orthogonalize_in", "tolerance"),
    [
        ("cpu", torch.float64, None, 2e-5),
        pytest.param("cuda", torch.float32, "fp32", 1e-4, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float32, None, 0.15, marks=pytest.mark.gpu),
    ],
)
def test_the_update_is_the_recipes(layout, device, dtype, orthogonalize_in, tolerance):
    model = toy(**layout)
    trained = copy.deepcopy(model).to(device, dtype)
    train(trained, Muon(trained, LR, weight_decay=DECAY, orthogonalize_in=orthogonalize_in))
    assert_matches_oracle(dict(trained.named_parameters()), model, tolerance, **layout)


def trained_on_ranks(layouts, device, build):
    """The whole weights of each layout, on rank 0. The first layer's experts move after steps 0 and 2."""
    results = []
    for experts, ep, layout, options in layouts:
        members.PIECE_BYTES = 200 if options.get("offload") else 2**28
        model = moe_layer.parallelize(toy(experts, **layout), ep_size=ep, device=device)
        optimizer = build(model, **options)

        def move(step, model=model, optimizer=optimizer, experts=experts, ep=ep):
            if ep > 1:
                slots = [(expert + step // 2 + 1) % experts for expert in range(experts)]
                move_experts(model.layers[0][1].experts, slots, [optimizer])

        train(model, optimizer, move)
        weights = {name: each.full_tensor().detach().cpu() for name, each in model.named_parameters()}
        results.append(weights if dist.get_rank() == 0 else None)
    return results


@pytest.mark.parametrize("device", DEVICES)
def test_every_layout_gives_that_update_while_experts_move(device):
    gpt_oss = {"interleaved": True, "transposed": True}
    layouts = [(4, ep, {}, {}) for ep in (1, 2, 4)] + [(4, 2, {}, {"offload": True})]
    # With two experts, the ranks that hold copies of one split its matrices, by rows or by columns.
    layouts += [(2, 2, {}, {}), (2, 1, gpt_oss, {}), (2, 2, gpt_oss, {"offload": True})]
    muon = functools.partial(Muon, lr=LR, weight_decay=DECAY, orthogonalize_in="fp32")
    results, *_ = run_ranks(trained_on_ranks, 4, layouts, device, muon, device=device)
    for weights, (experts, _, layout, _) in zip(results, layouts, strict=True):
        assert_matches_oracle(weights, toy(experts, **layout), 1e-4, **layout)
    for weights in results[1:4]:
        torch.testing.assert_close(weights, results[0], rtol=0, atol=1e-4 * LR * 0.2)  # of one step's size


@pytest.mark.parametrize("device", DEVICES)
def test_lean_moments_are_rounded_alike_wherever_an_element_lies(device):
    """One element that was rounded otherwise would move its weight by about 1% of the rate."""
    lean = functools.partial(AdamW, lr=LR, max_grad_norm=None, precision="lean")
    layouts = [(2, 1, {}, {}), (2, 2, {}, {}), (2, 2, {}, {"offload": True})]
    results, *_ = run_ranks(trained_on_ranks, 4, layouts, device, lean, device=device)
    train(alone := toy(2).to(device), lean(alone))
    for weights in results:
        torch.testing.assert_close(weights, alone.state_dict(), rtol=0, atol=1e-6, check_device=False)


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "lean"])
def test_a_step_never_waits_for_the_gpu(precision, offload):
    model = toy().cuda()
    optimizer = Muon(model, precision=precision, offload=offload)
    train(model, optimizer)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("precision", ["fp32", "lean"])
@pytest.mark.parametrize("kind", [AdamW, Muon])
def test_state_on_the_host_gives_the_same_bits(kind, precision, dtype, device, monkeypatch):
    """On a GPU the pieces are large enough for a missing wait between the streams to show."""
    width = 2048 if device == "cuda" else 32
    monkeypatch.setattr(members, "PIECE_BYTES", 10 * width * width)
    start = nn.Sequential(nn.Embedding(5 * width, width), MoELayer(MoEConfig(width, width, 4, 2)), nn.Linear(width, 32))
    models = [copy.deepcopy(start).to(device, dtype) for _ in range(2)]
    optimizers = [kind(model, LR, precision=precision, offload=bool(offload)) for offload, model in enumerate(models)]
    for step in range(4):
        for pair in zip(*(model.parameters() for model in models), strict=True):
            pair[0].grad = pair[1].grad = torch.randn_like(pair[0]) * (math.nan if step == 1 else 1)
        for optimizer in optimizers:
            optimizer.step()
    plain, offloaded = (o.named_state() | m.state_dict() for o, m in zip(optimizers, models, strict=True))
    torch.testing.assert_close(offloaded, plain, rtol=0, atol=0, check_device=False)
    held = [tensor for tensor in optimizers[1].named_state().values() if tensor.ndim]
    assert all(tensor.is_cpu and (device == "cpu" or tensor.is_pinned()) for tensor in held)
    assert sum(tensor.nbytes for tensor in held) == optimizers[1].state_bytes()


def test_a_matrix_of_any_size_is_orthogonalised_and_none_is_made_of_nothing():
    matrix = torch.randn(40, 9)
    got = orthogonalize(torch.stack([1e-5 * matrix, 1e5 * matrix, 0 * matrix]), eps=1e-8)
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    torch.testing.assert_close(got, torch.stack([u @ vh, u @ vh, 0 * matrix]), rtol=0, atol=1e-5)
    assert relative_error(orthogonalize(matrix[None].bfloat16(), eps=1e-8)[0], u @ vh) < 0.1


@pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernels_follow_their_twins(dtype, device):
    start, *grads = torch.randn(4, 3, 700, device=device).to(dtype)
    results = []
    for backend in ("triton", "torch"):
        weight, momentum = start.clone(), torch.zeros_like(start, dtype=torch.float32)
        remainder = torch.zeros_like(start, dtype=torch.int16) if dtype == torch.bfloat16 else None
        for grad, scale in zip(grads, torch.tensor([0.5, math.nan, 1], device=device), strict=True):
            direction = nesterov_(momentum, grad, scale, 0.9, torch.float32, backend)
            descend_(weight, remainder, direction, scale, kept=0.99, rate=0.01, backend=backend)
        results.append((weight if remainder is None else join_remainder(weight, remainder), momentum))
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)
