"""What a script has yet to allocate, which decides how much is recomputed and whether layers get graphs."""

import torch

import moe_layer
from moe_layer.parallel.placement import local_tensor
from moe_layer.step.budget import _yet_to_allocate
from tests.hf.architectures import tiny
from tests.ranks import run_ranks


def counted_within_a_pass_and_allocated():
    model = moe_layer.parallelize(moe_layer.hf.swap(tiny("qwen3_moe")), ep_size=4, compute_dtype=torch.bfloat16)
    optimizer, counted = torch.optim.AdamW(model.parameters()), []
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda *_: counted.append(_yet_to_allocate(model, optimizer, torch.device("cpu")))
    )
    tokens = torch.randint(2, 90, (1, 8))
    model(tokens, labels=tokens).loss.backward()
    return counted[0], sum(3 * local_tensor(each.grad).nbytes for each in model.parameters())


def test_weights_that_are_gathered_count_as_their_shards():
    counted, allocated = zip(*run_ranks(counted_within_a_pass_and_allocated, 4), strict=True)
    assert 0.99 < sum(counted) / sum(allocated) < 1.01
