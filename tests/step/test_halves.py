"""A step on experts that are held as bf16 and a remainder gives the bits of one that casts them in every pass."""

import pytest
import torch
from torch import nn

import moe_layer
from moe_layer import MoEConfig, MoELayer, Step
from moe_layer.core import backends
from moe_layer.core.remainders import join_remainder, split_remainder_
from moe_layer.optim import AdamW
from moe_layer.parallel import local_part
from moe_layer.step import halves
from tests.interpreter import multiply_bfloat16
from tests.oracle import relative_error
from tests.ranks import run_ranks
from tests.tiers import slow_in_the_interpreter

GPU = torch.cuda.is_available()
DEVICE, WIDTH, TOKENS = ("cuda", 128, 256) if GPU else ("cpu", 16, 6)
pytestmark = [pytest.mark.gpu] if GPU else []


def test_every_kind_of_number_comes_back_from_its_halves():
    from moe_layer.kernels import remainders

    high = torch.tensor([0, 1, 0x3F80, 0x3F81, 0x7F7F, 0x7F80, 0x7FFF])
    low = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = ((torch.cat([high, high + 0x8000]) << 16)[:, None] | low).int().view(torch.float32).to(DEVICE)
    (rounded, rest), twins = ([torch.empty_like(values, dtype=t) for t in (torch.bfloat16, torch.int16)] for _ in "ab")
    remainders.split_(values, rounded, rest)
    split_remainder_(values, *twins)
    remainders.join_(again := torch.empty_like(values), rounded, rest)
    numbers, no_tie = ~values.isnan(), low.to(DEVICE) != 0x8000
    for joined in (again, join_remainder(*twins)):
        assert torch.equal(joined.isnan(), ~numbers)
        assert torch.equal(joined.view(torch.int32)[numbers], values.view(torch.int32)[numbers])
    torch.testing.assert_close(rounded[:, no_tie], values.bfloat16()[:, no_tie], rtol=0, atol=0, equal_nan=True)


def sharded_model(ep, transposed):
    if not GPU:
        multiply_bfloat16()
        backends._triton_obstacle = lambda *_: None
    torch.manual_seed(0)
    config = MoEConfig(WIDTH, WIDTH, 4, 2, transposed=transposed, init_std=0.2, backend="auto" if GPU else "triton")
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), MoELayer(config), MoELayer(config))
    model[2].experts.down_proj = model[1].experts.down_proj
    return moe_layer.parallelize(model, ep_size=ep, compute_dtype=torch.bfloat16, dispatch="fixed", device=DEVICE)


def without_ties(model):
    """Only a weight that lies midway between two bf16 numbers may be rounded the other way."""
    for parameter in model.parameters():
        local_part(parameter)[0].view(torch.int32).bitwise_or_(1)


def batches(count, seed):
    generator = torch.Generator().manual_seed(seed + 100 * torch.distributed.get_rank())
    return [{"x": torch.randn(TOKENS, WIDTH, generator=generator)} for _ in range(count)]


def squared(model, batch):
    return model(batch["x"]).float().square().mean()


def locals_of(tensors):
    return [local_part(tensor)[0].cpu().clone() for tensor in tensors]


def train_both_ways(ep, transposed, counts):
    results = []
    for least in (3, 1000):
        halves.LEAST_MICRO_BATCHES, model, dtypes, seen = least, sharded_model(ep, transposed), set(), []

        def loss_fn(model, batch, dtypes=dtypes):
            dtypes.add(model[1].experts.masters["down_proj"][0].dtype)
            return squared(model, batch)

        step, optimizer = Step(model, loss_fn, recompute="none"), AdamW(model, lr=0.01)
        for number, count in enumerate(counts):
            without_ties(model)
            before = locals_of(model.parameters())
            seen.append(step(batches(count, number)).cpu())
            torch.testing.assert_close(locals_of(model.parameters()), before, rtol=0, atol=0)
            seen += locals_of(parameter.grad for parameter in model.parameters())
            optimizer.step()
            optimizer.zero_grad()
        step.release()
        assert (torch.bfloat16 in dtypes) == (least == 3)
        assert all(each.isfinite().all() and each.any() for each in seen)
        results.append(seen)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ep", "transposed"), [pytest.param(*each, marks=slow_in_the_interpreter) for each in ((1, False), (2, True))]
)
def test_losses_gradients_and_weights_keep_their_bits(ep, transposed):
    """On a GPU the layers are compiled and the later steps are replayed, also after the count has changed."""
    run_ranks(train_both_ways, ep, ep, transposed, (3, 3, 4, 1, 1, 1, 3, 3, 3) if GPU else (3,), device=DEVICE)


def read_the_weights_in_the_loss():
    model = sharded_model(1, False)
    kept, before = model[1].experts.gate_up_proj, locals_of(model.parameters())

    def penalty(model, batch):
        assert kept.to_local().isnan().all()
        if batch["fails"]:
            raise KeyError
        return model[1].experts.gate_up_proj.to_local().float().square().sum()

    step = Step(model, penalty, compile=False, cuda_graphs=False)
    step([{"fails": False}] * 3)
    assert relative_error(kept.grad.to_local(), 6 * kept.to_local().detach()) < 0.004
    with pytest.raises(KeyError):
        step([{"fails": True}] * 3)
    assert model[1].experts.gate_up_proj is kept
    torch.testing.assert_close(locals_of(model.parameters()), before, rtol=0, atol=0)


def test_a_penalty_on_the_weights_trains_them_and_an_error_leaves_them_whole():
    run_ranks(read_the_weights_in_the_loss, 1, device=DEVICE)
