"""What a user wrote by following a release's manual. Today's code must run it unchanged."""

import copy

import torch
import torch.distributed as dist
import transformers

import moe_layer
from moe_layer import Adapter, MoELayer, Routing
from moe_layer.dispatcher import Dispatcher
from moe_layer.parallel.wire import Wire

CONFIG = moe_layer.MoEConfig(8, 8, 4, 2, init_std=0.3)
TRAINER_RUNS = {"sharded": (2, False), "adapted": (1, True)}  # the ranks, and whether only adapters train


class Doubling(Dispatcher):
    """Hands the experts the tokens in reverse, and doubles their results, so that it shows whether it ran."""

    def dispatch(self, x, routing):
        return _Reversed(x, routing)


class _Reversed:
    dropped = None

    def __init__(self, x, routing):
        self.x, self.routing = x, routing

    def receive(self):
        return self.x.flip(0), Routing(self.routing.expert_ids.flip(0), self.routing.weights.flip(0))

    def combine(self, rows):
        return 2 * rows.flip(0)


class GatheringWire(Wire):
    """Has the two methods that the release asked for, and no process group to show."""

    def __init__(self):
        self.rank, self.size, self.calls = dist.get_rank(), dist.get_world_size(), 0

    def share(self, values):
        return lambda table=torch.stack(self._of_all_ranks(values)): table  # noqa: B008

    def exchange(self, rows, send, receive):
        sent = self._of_all_ranks([part.clone() for part in rows.split(send)])
        return lambda: torch.cat([parts[self.rank] for parts in sent])

    def _of_all_ranks(self, value):
        self.calls += 1
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values


def train_step(model, inputs):
    """The output, every gradient, and the loads."""
    model.train().zero_grad()
    if isinstance(inputs, dict):
        result = model(**inputs)
        output, loss = result.logits, result.loss
    else:
        output = model(inputs)
        loss = moe_layer.with_aux_loss(output.square().mean(), model)
    loss.backward()
    moe_layer.update_balance(model)
    gradients = {f"grad {name}": p.grad for name, p in model.named_parameters() if p.grad is not None}
    loads = {f"load {name}": stats.load.double() for name, stats in moe_layer.routing_stats(model).items()}
    return {"output": output.detach(), **gradients, **loads}


def adapted_experts(x, gate_up_proj, down_proj, expert_ids, weights, *factors):
    return moe_layer.fused_experts(x, gate_up_proj, down_proj, expert_ids, weights, adapter=Adapter(*factors))


def over_own_wire():
    """On each rank: the output and the input's gradient, without and with expert parallelism, and the wire's calls."""
    whole = MoELayer(CONFIG)
    split, wire = moe_layer.parallelize(copy.deepcopy(whole), ep_size=dist.get_world_size()), GatheringWire()
    split.dispatcher.wire = wire
    torch.manual_seed(dist.get_rank())
    x, results = torch.randn(9, CONFIG.hidden_size), []
    for layer in (whole, split):
        y = layer(tokens := x.clone().requires_grad_())
        y.square().sum().backward()
        results.append((y.detach(), tokens.grad))
    return *results, wire.calls


def under_trainer(folder, adapted, resume=None):
    """The weights that this rank holds after four steps."""
    options = {"lora": {"rank": 2, "modules": ["self_attn"]}} if adapted else {"ep_size": dist.get_world_size()}
    model = moe_layer.hf.from_pretrained("exported/fsdp", dtype=torch.float32, **options)
    rows = torch.randint(256, (16, 8), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        max_steps=4,
        save_steps=2,
        learning_rate=0.02,
        optim="adamw_torch",
        use_cpu=True,
        report_to="none",
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    transformers.Trainer(model, arguments, train_dataset=data).train(resume)
    state = moe_layer.parallel.global_state_dict(model)
    return {key: moe_layer.parallel.local_part(tensor)[0].clone() for key, tensor in state.items()}
