"""Whole decoder layers under torch.compile, as the trainer runs them."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from moe_layer import hf, routing_stats, update_balance
from moe_layer.nn.balance import router_states
from tests.hf.tiny import assert_match, batch, build, step

BALANCING = {"aux_loss_weight": 1.0, "z_loss_weight": 0.1, "bias_update_rate": 0.01, "skip_padding": True}


def compile_layers(model, recompute, backend):
    torch._dynamo.reset()
    if recompute == "by transformers":
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def run(layer, *args, **kwargs):
        forward = functools.partial(type(layer).forward, layer, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False) if recompute == "by hand" else forward(*args)

    compiled = torch.compile(run, backend=backend, fullgraph=True, dynamic=False)
    for layer in model.model.layers:
        layer.forward = functools.partial(compiled, layer)
    return model


def statistics(model):
    return {(name, key): value for name, stats in routing_stats(model).items() for key, value in vars(stats).items()}


@pytest.mark.parametrize(
    ("family", "recompute"),
    [
        ("qwen3_moe", "by hand"),
        pytest.param("qwen3_moe", None, marks=pytest.mark.slow),
        pytest.param("gpt_oss", "by transformers", marks=pytest.mark.slow),
    ],
)
def test_all_layers_share_one_graph_that_trains_and_counts_as_eager_code_does(family, recompute):
    counter = CompileCounterWithBackend("aot_eager")
    eager, model = (hf.swap(build(family), **BALANCING) for _ in range(2))
    compile_layers(model, recompute, counter)
    addresses = set()
    for seed in (1, 2):
        for inputs in (batch(seed=seed), {key: value.flip(0) for key, value in batch(seed=seed + 2).items()}):
            assert_match(step(model, inputs), step(eager, inputs))
        update_balance(model), update_balance(eager)
        assert_match(statistics(model), statistics(eager))
        addresses.add(tuple(total.data_ptr() for state in router_states(model).values() for total in state.current))
    assert counter.frame_count == 1
    assert len(addresses) == 1  # a CUDA graph goes on adding to the tensors that it captured
