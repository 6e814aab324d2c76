"""A small model, either engine behind one interface, and the same training in one process in float64."""

import dataclasses
import importlib.util
import math
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist
from torch import nn

import moe_layer
from moe_layer import MoEConfig, MoELayer
from moe_layer.parallel import global_state_dict, local_part, rebalance
from moe_layer.parallel.rebalancing.migration import table_of
from moe_layer.parallel.rebalancing.rebalance import split_layers
from tests import oracle

HAS_DEEPSPEED = importlib.util.find_spec("deepspeed") is not None
if HAS_DEEPSPEED and not torch.cuda.is_available():
    # Seconds of work, done here once and not by every forked rank.
    import deepspeed.runtime.zero.muon.muon_optimizer

    import moe_layer.deepspeed

    deepspeed.ops.__compatible_ops__  # noqa: B018

needs_deepspeed = pytest.mark.skipif(not HAS_DEEPSPEED, reason="needs DeepSpeed")
ZERO = [pytest.param(engine, marks=needs_deepspeed) for engine in ("zero0", "zero1", "zero2")]
ENGINES = ["fsdp", *ZERO]
MODES = ("counted", "fixed", "counted, rebalanced", "fixed, rebalanced")

H = 16
CONFIG = MoEConfig(H, 24, 8, 3, shared_intermediate_size=8, expert_bias=True, router_bias=True, init_std=0.2)


class Stack(nn.Module):
    """A dense layer, then residual MoE layers."""

    def __init__(self, config, depth=2):
        super().__init__()
        self.stem = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.layers = nn.ModuleList(MoELayer(config) for _ in range(depth))

    def forward(self, x, mask=None):
        x = self.stem(x)
        for layer in self.layers:
            x = x + layer(x, mask)
        return x


@dataclass(frozen=True)
class Case:
    tokens: tuple = (7, 7, 7, 7)  # on each rank, per micro-batch
    config: MoEConfig = CONFIG
    frozen: tuple = ()  # parts of parameter names
    crowd: bool = False  # every token chooses rank 0's experts
    micro_batches: int = 1
    steps: int = 1
    max_norm: float = math.inf
    options: dict = field(default_factory=dict)  # for parallelize or initialize
    deepspeed: dict = field(default_factory=dict)
    rebalanced: bool = False  # experts move before every step

    def in_mode(self, mode):
        options = self.options | {"dispatch": mode.split(",")[0]}
        return dataclasses.replace(self, options=options, rebalanced=mode.endswith("rebalanced"))

    def but(self, **fields):
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **fields))

    def learning_rate(self, step):
        """The last step is huge, so that rounding the weights hides nothing of the update."""
        return 1e4 if step == self.steps - 1 else 0.5

    def model(self):
        torch.manual_seed(0)
        model = Stack(self.config)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not any(part in name for part in self.frozen))
            if self.crowd and name.endswith("router.bias"):
                parameter.data[: self.config.top_k] = 8
        return model

    def batch(self, step, micro_batch, rank):
        generator = torch.Generator().manual_seed(100 * step + 10 * micro_batch + rank)
        return torch.randn(2, self.tokens[rank], self.config.hidden_size, generator=generator).unbind()


class FsdpEngine:
    def __init__(self, model, ep_size, case, device):
        self.model, self.case = moe_layer.parallelize(model, ep_size=ep_size, device=device, **case.options), case
        self.optimizer = torch.optim.SGD(model.parameters())

    def __call__(self, *inputs):
        return self.model(*inputs)

    def accumulate(self, loss):
        (loss / self.case.micro_batches).backward()

    def step(self):
        norm = moe_layer.clip_grad_norm_(self.model.parameters(), self.case.max_norm)
        if norm.isfinite():
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()


class DeepSpeedEngine:
    def __init__(self, model, ep_size, case, stage):
        self.model = model
        self.engine, self.optimizer, *_ = moe_layer.deepspeed.initialize(
            model,
            ep_size=ep_size,
            config=deepspeed_config(stage, case),
            optimizer=lambda groups: torch.optim.SGD(groups),
            **case.options,
        )

    def __call__(self, x, *inputs):
        return self.engine(x.to(next(self.model.parameters()).dtype), *inputs)

    def accumulate(self, loss):
        self.engine.backward(loss)
        self.engine.step()

    def step(self):
        return float(self.engine.get_global_grad_norm())


def deepspeed_config(stage, case=Case()):
    zero = {"stage": stage, "reduce_bucket_size": 2000, **case.deepspeed.get("zero_optimization", {})}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": case.micro_batches,
        "gradient_clipping": 0 if case.max_norm == math.inf else case.max_norm,
        "zero_allow_untested_optimizer": True,
        **case.deepspeed,
        "zero_optimization": zero,
    }


def start(engine, model, ep_size, case=Case(), device="cpu"):
    if engine == "fsdp":
        return FsdpEngine(model, ep_size, case, device)
    return DeepSpeedEngine(model, ep_size, case, stage=int(engine[-1]))


def force_moves(model, optimizer):
    """Rebalances as if the experts in the later slots had been far busier, which a tiny batch could never show."""
    layers = split_layers(model)
    for layer in layers.values():
        layer.state.load_seen = 1000 * (1 + table_of(layer.experts)) ** 2
    moves = rebalance(model, optimizer)
    assert list(moves) == [name for name, layer in layers.items() if layer.experts.config.num_experts > layer.ep_size]
    return moves


def local_parts(model):
    """This rank's part of every tensor, and where it lies. `assemble` joins them with no collective."""
    parts = {name: (tensor.shape, *local_part(tensor)) for name, tensor in global_state_dict(model).items()}
    return {name: (shape, local.cpu().clone(), region) for name, (shape, local, region) in parts.items()}


def assemble(parts_by_rank):
    """Whole tensors. Ranks that hold the same part must agree, and no part may be missing."""
    state = {}
    for name, (shape, _, _) in parts_by_rank[0].items():
        whole = torch.full(shape, torch.nan, dtype=torch.float64)
        for _, local, region in (parts[name] for parts in parts_by_rank):
            known = ~whole[region].isnan()
            assert torch.equal(whole[region][known], local.double()[known]), f"ranks disagree on {name}"
            whole[region] = local.double()
        assert not whole.isnan().any(), f"{name} has a gap or a NaN"
        state[name] = whole
    return state


def train(engine, ep_size, case, device="cpu"):
    """One rank's share of the case. Returns its parts before and after, its first output, and the norms."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    runner = start(engine, case.model(), ep_size, case, device)
    before, outputs, norms = local_parts(runner.model), [], []
    for step in range(case.steps):
        for group in runner.optimizer.param_groups:
            group["lr"] = case.learning_rate(step)
        if case.rebalanced:
            force_moves(runner.model, runner.optimizer)
        for micro_batch in range(case.micro_batches):
            x, target = (tensor.to(device) for tensor in case.batch(step, micro_batch, rank))
            y = runner(x)
            outputs.append(y.detach().cpu())
            loss = (y - target).square().mean(1).sum() * ranks / sum(case.tokens[:ranks])
            runner.accumulate(moe_layer.with_aux_loss(loss, runner.model))
        norms.append(runner.step())
    return before, local_parts(runner.model), outputs[0], norms


def train_all(engine, runs, device="cpu"):
    return [train(engine, ep_size, case, device) for ep_size, case in runs]


def oracle_training(case, ranks):
    """The whole batch in one process. Returns the weights before and after, the first output, and the norms."""
    model = case.model()
    before = {name: tensor.double() for name, tensor in model.state_dict().items()}
    state = {name: tensor.clone() for name, tensor in before.items()}
    trainable = [state[name].requires_grad_() for name, p in model.named_parameters() if p.requires_grad]
    outputs, norms = [], []
    for step in range(case.steps):
        batches = [case.batch(step, micro, rank) for micro in range(case.micro_batches) for rank in range(ranks)]
        x, target = (torch.cat(tensors).double() for tensors in zip(*batches, strict=True))
        y = x @ state["stem.weight"].T
        for index in range(len(model.layers)):
            prefix = f"layers.{index}."
            own = {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
            y = y + oracle.layer(own, case.config, y)
        outputs.append(y.detach()[: sum(case.tokens[:ranks])])
        grads = torch.autograd.grad((y - target).square().mean(), trainable)
        norms.append(math.sqrt(sum(grad.square().sum() for grad in grads)))
        for tensor, grad in zip(trainable, grads, strict=True):
            tensor.data -= case.learning_rate(step) * min(1, case.max_norm / (norms[-1] + 1e-6)) * grad
    return before, state, outputs[0], norms


def assert_matches_oracle(results, case, *, tolerance=1e-5, label=""):
    """`results` are each rank's from `train`."""
    befores, afters, outputs, norms = zip(*results, strict=True)
    want_before, want_after, want_output, want_norms = oracle_training(case, len(results))
    before, after = assemble(befores), assemble(afters)
    assert after.keys() == want_after.keys()
    errors = {"output": oracle.relative_error(torch.cat(outputs), want_output)}
    for name in want_after:
        errors[name] = oracle.relative_error(after[name] - before[name], want_after[name] - want_before[name])
    wrong = {name: error for name, error in errors.items() if not error < tolerance}
    assert not wrong, f"{label}: {wrong}"
    assert len(set(map(tuple, norms))) == 1, f"{label}: ranks disagree on the norm"
    assert norms[0] == pytest.approx(want_norms, rel=tolerance), label
    return max(errors.values())
