"""One seed gives one model, in every layout and from the meta device."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import moe_layer
from moe_layer import MoEConfig, MoELayer
from moe_layer.parallel import local_part, materialize
from tests.parallel.harness import CONFIG, ZERO, Case, H, Stack, assemble, force_moves, local_parts, start
from tests.ranks import run_ranks


def build(device, model=lambda: Stack(CONFIG)):
    torch.manual_seed(7)
    with torch.device(device):
        return model()


def weights_in_every_layout(engine):
    runners = [start(engine, build(device), ep) for ep in (1, 2, 4) for device in ("cpu", "meta")]
    for ep in (2, 4):
        runners.append(start(engine, build("meta"), ep, Case().in_mode("fixed")))
        force_moves(runners[-1].model, runners[-1].optimizer)
    return [local_parts(runner.model) for runner in runners]


@pytest.mark.parametrize("engine", ["fsdp", ZERO[1]])
def test_one_seed_gives_the_unsharded_model_at_every_ep(engine):
    want = {name: tensor.double() for name, tensor in build("cpu").state_dict().items()}
    for parts in zip(*run_ranks(weights_in_every_layout, 4, engine), strict=True):
        torch.testing.assert_close(assemble(parts), want, rtol=0, atol=0)
    first_rows = torch.cat([tensor[:, 0, :H] for name, tensor in want.items() if name.endswith("_proj")])
    assert len(first_rows.unique(dim=0)) == 4 * CONFIG.num_experts


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.size = max(self.size, getattr(result, "_local_tensor", result).numel())
        return result


def largest_tensor_while_sharding():
    sizes = []
    for ep in (1, 2, 4):
        with LargestTensor() as largest:
            model = moe_layer.parallelize(build("meta"), ep_size=ep)
        sizes.append(largest.size / model.layers[0].experts.gate_up_proj.numel())
    return sizes


def test_no_rank_ever_holds_more_than_its_share_of_the_experts():
    assert run_ranks(largest_tensor_while_sharding, 4) == [[1 / 4] * 3] * 4


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.arange(4.0), persistent=False)


class Tied(nn.Module):
    """Initialised the way transformers' models are."""

    def __init__(self):
        super().__init__()
        self.embedding, self.positions, self.body = nn.Embedding(7, H), Positions(), Stack(CONFIG)
        self.head = nn.Linear(H, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.body.stem.weight = nn.Parameter(torch.eye(H, device="cpu"))

    def _init_weights(self, module):
        if isinstance(module, Positions):
            module.frequencies.copy_(torch.arange(4.0))
        elif isinstance(module, nn.Embedding):
            module.weight.data.uniform_(1, 2)
        elif isinstance(module, MoELayer):
            module.experts.down_proj.data.normal_()  # would make rank 1's experts copies of rank 0's

    def forward(self, ids):
        return self.head(self.body(self.embedding(ids)))


def tied_model(engine, ep, init_weights):
    model = build("meta", Tied)
    runner = start(engine, model, ep, Case(options={"init_weights": init_weights}))
    assert model.head.weight is model.embedding.weight
    assert model.positions.frequencies.tolist() == [0, 1, 2, 3]
    if not init_weights:
        state = moe_layer.parallel.global_state_dict(model)
        assert all(local_part(tensor)[0].isnan().all() for name, tensor in state.items() if "stem" not in name)
        for name, whole in materialize(build("meta", Tied), "cpu").state_dict().items():
            local, region = local_part(state[name])
            local.copy_(whole[region])
    return local_parts(model), runner.model(torch.arange(7)).detach()


@pytest.mark.parametrize("init_weights", [True, False])
@pytest.mark.parametrize("engine", ["fsdp", ZERO[0]])
def test_own_initialisers_ties_and_real_tensors_survive_the_meta_device(engine, init_weights):
    want = materialize(build("meta", Tied), "cpu")
    assert torch.equal(want.body.stem.weight, torch.eye(H))
    assert want.head.weight.min() >= 1
    parts, outputs = zip(*run_ranks(tied_model, 4, engine, 2, init_weights), strict=True)
    torch.testing.assert_close(assemble(parts), want.state_dict(), rtol=0, atol=0, check_dtype=False)
    torch.testing.assert_close(outputs[0], want(torch.arange(7)))


@pytest.mark.parametrize("init_weights", [True, False])
def test_a_buffer_that_nothing_initialises_is_named(init_weights):
    model = build("meta", lambda: nn.Sequential(MoELayer(CONFIG), Positions()))
    with pytest.raises(ValueError, match=r"1\.frequencies .* Positions\.reset_parameters"):
        materialize(model, "cpu", init_weights=init_weights)


def test_a_parameter_that_nothing_initialises_is_named():
    model = build("meta")
    model.gain = nn.Parameter(torch.ones(3, device="meta"))
    with pytest.raises(ValueError, match=r"gain .* Stack\.reset_parameters"):
        materialize(model, "cpu")


def test_balancing_buffers_start_at_zero():
    config = MoEConfig(H, 8, 4, 2, bias_update_rate=0.1, aux_loss_weight=0.1, aux_loss_scope="global_batch")
    router = materialize(MoELayer(config, device="meta", dtype=torch.bfloat16), "cpu").router
    torch.testing.assert_close([router.selection_bias, router.global_load], [torch.zeros(4), torch.zeros(4).long()])


def saved_and_loaded(folder, engine, ep, save):
    runner = start(engine, build("cpu" if save else "meta"), ep, Case(options={"init_weights": False}))
    model = runner.model
    force_moves(model, runner.optimizer)
    (dcp.save if save else dcp.load)(moe_layer.parallel.global_state_dict(model), checkpoint_id=folder)
    dist.barrier()
    return local_parts(model)


@pytest.mark.parametrize("engine", ["fsdp", ZERO[0]])
def test_a_checkpoint_knows_experts_by_their_global_numbers(engine, tmp_path):
    run_ranks(saved_and_loaded, 4, tmp_path, engine, 2, True)
    for ep in (1, 2):
        loaded = assemble(run_ranks(saved_and_loaded, 2, tmp_path, "fsdp", ep, False))
        torch.testing.assert_close(loaded, build("cpu").state_dict(), rtol=0, atol=0, check_dtype=False)
