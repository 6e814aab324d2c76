"""What people do with a sharded model because they do it with any other."""

import pytest
import torch
import torch.distributed as dist

from moe_layer import clip_grad_norm_, hf, parallelize
from moe_layer.parallel import global_state_dict, groups
from moe_layer.parallel.startup.devices import RankDevice
from tests.hf.tiny import assert_match, batch, build, whole
from tests.parallel.harness import needs_deepspeed
from tests.ranks import run_ranks

RATE = 0.5


def tie_a_matrix(layers):
    layers[1].mlp.experts.down_proj = layers[0].mlp.experts.down_proj


def share_a_layer(layers):
    layers[1].mlp = layers[0].mlp


def share_a_router(layers):
    layers[1].mlp.gate = layers[0].mlp.gate


def built(sharing):
    model = build("qwen3_moe")
    if sharing is not None:
        sharing(model.model.layers)
    return model


def evaluate(model):
    with torch.no_grad():
        model(**batch(seed=9), use_cache=False)


def one_step(model, seeds, clip):
    evaluate(model)
    optimizer = torch.optim.SGD(model.parameters(), RATE, foreach=False)
    (sum(model(**batch(seed=seed), use_cache=False).loss for seed in seeds) / len(seeds)).backward()
    evaluate(model)
    norm = clip(model.parameters(), 0.5)
    optimizer.step()
    return {"norm": norm, **whole(global_state_dict(model))}


def on_fsdp(sharing, ep_size):
    return one_step(parallelize(hf.swap(built(sharing)), ep_size=ep_size), [dist.get_rank()], clip_grad_norm_)


def on_deepspeed(sharing, ep_size):
    from moe_layer import deepspeed

    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.5, "zero_allow_untested_optimizer": True}
    model = hf.swap(built(sharing))
    engine, *_ = deepspeed.initialize(
        model=model, ep_size=ep_size, config=config, optimizer=lambda groups: torch.optim.SGD(groups, RATE)
    )
    engine.backward(engine(**batch(seed=dist.get_rank()), use_cache=False).loss)
    engine.step()
    return whole(global_state_dict(model))


@pytest.mark.parametrize(
    ("engine", "ep_size"), [(on_fsdp, 1), (on_fsdp, 2), pytest.param(on_deepspeed, 2, marks=needs_deepspeed)]
)
@pytest.mark.parametrize("sharing", [None, tie_a_matrix, share_a_layer, share_a_router])
def test_evaluations_and_shared_weights_leave_the_step_as_in_one_process(sharing, engine, ep_size):
    want = one_step(built(sharing), [0, 1], torch.nn.utils.clip_grad_norm_)
    for got in run_ranks(engine, 2, sharing, ep_size):
        assert_match({"norm": want["norm"]} | got, want)


def adapt_after_sharding():
    import peft

    model = parallelize(hf.swap(build("qwen3_moe")), ep_size=2)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).train()(**batch())


def test_peft_after_sharding_is_refused():
    pytest.importorskip("peft")
    for failure in run_ranks(adapt_after_sharding, 2, check=False):
        assert "each rank would train a copy of its own" in failure.message


def own_gpu(current):
    torch.cuda.current_device, torch.cuda.device_count = lambda: current[dist.get_rank()], lambda: 2
    torch.cuda.set_device, groups.describe_device = lambda _: None, lambda _: RankDevice("host")
    return groups.join_ranks(torch.nn.Module(), "cuda").index


@pytest.mark.parametrize(("current", "chosen"), [([0, 0], [0, 1]), ([1, 0], [1, 0])])
def test_ranks_of_a_scripts_own_group_get_a_gpu_each(current, chosen):
    assert run_ranks(own_gpu, 2, current) == chosen
