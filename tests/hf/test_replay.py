"""Recording a routing, replaying it, and handing the weights to an inference engine."""

import pytest
import torch
from safetensors.torch import load_file

from moe_layer import MoEConfig, MoELayer, add_lora, hf, parallelize, record_routing, replay_routing
from tests.hf.architectures import tiny
from tests.hf.tiny import E, K, assert_match, batch, build, gradients, step, whole
from tests.lora.adapted import as_if_trained
from tests.ranks import run_ranks


def another_routing(layers):
    """Tokens by row, as an engine gives them. It has not routed the last one."""
    ids = torch.rand(2, 12, layers, E, generator=torch.Generator().manual_seed(4)).topk(K).indices
    ids[:, -1] = -1
    return ids.short()


def stock_step_with(ids):
    """Qwen3's router, written out, on the given experts."""
    model = build("qwen3_moe")
    for layer, given in zip(model.model.layers, ids.flatten(0, 1).long().unbind(1), strict=True):

        def choose(router, args, output, given=given):
            chosen = torch.where(given < 0, output[2], given)
            return output[0], (args[0] @ router.weight.T).softmax(-1).gather(1, chosen), chosen

        layer.mlp.gate.register_forward_hook(choose)
    return step(model, batch())


def replayed_step(ep_size, reentrant):
    model = hf.swap(build("qwen3_moe"))
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = parallelize(model, ep_size=ep_size)
    with record_routing(model) as passes:
        with replay_routing(model, another_routing(2)):
            output = model(**batch(), use_cache=False)
        output.loss.backward()  # where a trainer calls it: after the block
    return passes, {"logits": output.logits.detach(), "loss": output.loss.detach(), **whole(gradients(model))}


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_replay_holds_under_expert_parallelism_and_recomputation(reentrant):
    ids = another_routing(2)
    for (recorded,), got in run_ranks(replayed_step, 2, 2, reentrant):
        assert_match(got, stock_step_with(ids))
        assert torch.equal(recorded.view(ids.shape)[:, :-1], ids[:, :-1].long())


def test_an_engines_record_may_have_rows_for_dense_layers():
    model, ids = hf.swap(build("deepseek_v3")), another_routing(3)
    with record_routing(model) as passes, replay_routing(model, ids):
        model(**batch())
    assert torch.equal(passes[0].view(2, 12, 2, K)[:, :-1], ids[:, :-1, 1:].long())


def test_what_cannot_be_replayed_is_named():
    model, ids = hf.swap(build("qwen3_moe")), another_routing(2)
    for given, cause in ((ids[:, :5], "tokens"), (ids[..., :1], "top_k"), (ids + E, "from -1"), (ids[:, :, :1], "lay")):
        with pytest.raises(ValueError, match=cause), replay_routing(model, given):
            model(**batch())
    with pytest.raises(ValueError, match="replay_routing"):
        model(**batch(), routing=ids)
    with pytest.raises(ValueError, match="keeps its own"), replay_routing(hf.swap(tiny("phimoe")), ids):
        pass


def test_a_layer_of_ones_own_is_not_recomputed_with_another_routing():
    layer = MoELayer(MoEConfig(hidden_size=8, intermediate_size=8, num_experts=E, top_k=K))
    with replay_routing(layer, another_routing(1)):
        y = torch.utils.checkpoint.checkpoint(layer, torch.randn(24, 8), use_reentrant=False)
    with pytest.raises(RuntimeError, match="call backward within it"):
        y.sum().backward()


def iterated(folder, device):
    model = parallelize(add_lora(hf.swap(build("mixtral")), 2, modules=["self_attn"]), ep_size=2, device=device)
    hf.save_pretrained(as_if_trained(model), folder, dtype=torch.bfloat16)
    return {key: value.cpu() for key, value in hf.iter_weights(model, dtype=torch.bfloat16)}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_rank_iterates_over_what_would_be_saved(tmp_path, device):
    for weights in run_ranks(iterated, 2, tmp_path, device, device=device):
        assert "model.layers.1.block_sparse_moe.experts.7.w3.weight" in weights
        assert_match(weights, load_file(tmp_path / "model.safetensors"), 0 if device == "cpu" else 1e-3)
