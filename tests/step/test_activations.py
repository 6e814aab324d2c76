"""The planner's count of what a layer keeps for backward, against the graph that the compiler really makes."""

import functools

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch.multiprocessing.reductions import StorageWeakRef

from moe_layer import hf
from moe_layer.core import backends
from moe_layer.nn.blocks import find_blocks
from moe_layer.ops.attention import softmax
from moe_layer.ops.recurrent import convolution
from moe_layer.step import compiling
from moe_layer.step.activations import Activations, LayerSizes
from moe_layer.step.recompute import LEVELS, Recompute
from tests.hf.architectures import tiny
from tests.tiers import slow_but

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it traces the GPU's ops on the CPU")

TOKENS, HIDDEN = 256, 512
# The published proportions at a quarter or so of the width. Every GEMM stays deeper than an adapter's.
COMMON = {"hidden_size": HIDDEN, "num_hidden_layers": 1, "num_attention_heads": 8, "num_experts_per_tok": 4}
FAMILIES = {
    "qwen3_moe": {"head_dim": 128, "num_key_value_heads": 1, "moe_intermediate_size": 192},
    "gpt_oss": {"head_dim": 96, "num_key_value_heads": 1, "intermediate_size": 512, "layer_types": ["full_attention"]},
    "deepseek_v3": {"q_lora_rank": 192, "kv_lora_rank": 144, "qk_rope_head_dim": 32, "qk_nope_head_dim": 96}
    | {"v_head_dim": 128, "head_dim": 32, "qk_head_dim": 128, "num_key_value_heads": 8}
    | {"moe_intermediate_size": 384, "first_k_dense_replace": 0},
    "qwen3_5_moe": {"head_dim": 128, "num_key_value_heads": 1, "layer_types": ["full_attention"]}
    | {"moe_intermediate_size": 144, "shared_expert_intermediate_size": 144},
    "qwen3_next": {"layer_types": ["linear_attention"], "linear_num_key_heads": 4, "linear_num_value_heads": 8}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"moe_intermediate_size": 144, "shared_expert_intermediate_size": 144},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe"], "num_hidden_layers": 2, "n_groups": 2}
    | {"mamba_num_heads": 12, "mamba_head_dim": 64, "ssm_state_size": 96},
    "kimi_linear": {"layer_types": ["linear_attention"], "mlp_layer_types": ["sparse"], "moe_intermediate_size": 224}
    | {"linear_num_heads": 8, "linear_head_dim": 128, "num_experts_per_token": 4},
    "gemma4": {"head_dim": 96, "num_key_value_heads": 4, "intermediate_size": 384, "moe_intermediate_size": 144}
    | {
        "top_k_experts": 4,
        "hidden_size_per_layer_input": 0,
        "layer_types": ["sliding_attention"] * 2 + ["full_attention"],
    }
    | {"num_hidden_layers": 3},
}


class Traced(BaseException):
    """Carries the bytes of a forward graph's results, of which the layer's output stands for its input."""


def count_results(graph, _):
    def size_of(value):
        size = value.untyped_storage().nbytes()
        return size if isinstance(size, int) else size.node.hint  # the number of tokens is a symbol

    def storages(nodes):
        values = [node.meta["val"] for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)]
        return {StorageWeakRef(value.untyped_storage()): size_of(value) for value in values}

    (output,) = graph.graph.find_nodes(op="output")
    given, results = storages(graph.graph.find_nodes(op="placeholder")), storages(output.all_input_nodes)

    def stop(*_):
        raise Traced(sum(size for storage, size in results.items() if storage not in given))

    return stop


def traced_and_counted(family, level, monkeypatch, **options):
    """The bytes that a layer's forward graph returns, and the planner's model of that layer."""
    backend = aot_autograd(
        fw_compiler=count_results,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=select_decomp_table(),
    )
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    monkeypatch.setattr(softmax, "_has_hopper_kernels", lambda *_: True)
    monkeypatch.setattr(convolution, "resolve_backend", lambda *_: "triton")
    compiling.compiled.cache_clear()
    model = hf.swap(tiny(family, **COMMON | FAMILIES[family]).half(), **options).train()
    try:
        with pytest.raises(Traced) as traced:
            hf.optimize(model, recompute=level, compile=True)(torch.randint(2, 90, (1, TOKENS)), use_cache=False)
    finally:
        compiling.compiled.cache_clear()
        torch.compiler.reset()
    return traced.value.args[0], Activations([LayerSizes.of(find_blocks(model)[0])], HIDDEN, itemsize=2, compiled=True)


@pytest.mark.parametrize(
    ("family", "level"), slow_but([(family, level) for family in FAMILIES for level in LEVELS], ("qwen3_moe", "most"))
)
def test_each_level_keeps_about_what_the_planner_counts(family, level, monkeypatch):
    traced, activations = traced_and_counted(family, level, monkeypatch, backend="triton")
    # At "none" the compiler chooses, and keeps more where the queries have a norm.
    assert activations.kept(Recompute(level), TOKENS) == pytest.approx(traced, rel=0.2 if level == "none" else 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["none", "experts"])
def test_fp8_weights_are_kept_only_where_nothing_is_recomputed(level, monkeypatch):
    monkeypatch.setattr(backends, "_hopper_obstacle", lambda *_: None)
    monkeypatch.setattr(backends, "_resolve", backends._resolve.__wrapped__)
    monkeypatch.setattr(backends, "_resolve_fp8", backends._resolve_fp8.__wrapped__)
    plain, _ = traced_and_counted("gpt_oss", level, monkeypatch, backend="hopper")
    traced, activations = traced_and_counted("gpt_oss", level, monkeypatch, backend="hopper", fp8=True)
    running = 2 * activations.layers[0].experts
    assert activations.fp8_weights(Recompute(level)) - running == pytest.approx(traced - plain, rel=0.01)
