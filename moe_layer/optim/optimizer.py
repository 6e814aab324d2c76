"""What every optimizer here does, whatever the rules of its groups: the step, and the state."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_layer.core.checks import FLOATS, require
from moe_layer.optim.loans import Loan
from moe_layer.optim.members import Member, local, members_of
from moe_layer.optim.offload import staging_bytes, update_from_host
from moe_layer.optim.pinned import host_zeros_like
from moe_layer.optim.rules import RULES, Group, check_group, state_bytes, state_dtypes
from moe_layer.parallel.clip import clip_grad_norm_
from moe_layer.parallel.placement import local_part


def require_module(model: object) -> None:
    require(isinstance(model, nn.Module), "model", "a torch.nn.Module, and not its parameters", type(model))


class RuleOptimizer(torch.optim.Optimizer):
    """Each group names its `rule`. A parameter's state is made at its first step, on the device that it has then."""

    grad_norm: Tensor | None = None  # the latest step's, before clipping, on the device

    def __init__(
        self,
        model: nn.Module,
        groups: list[Group],
        defaults: dict[str, Any],
        *,
        offload: bool,
        stages: "dist.ProcessGroup | None",
    ) -> None:
        require(isinstance(offload, bool), "offload", "True or False", offload)
        require(bool(groups), "model", "a module with a parameter that requires a gradient", type(model).__name__)
        self._model, self._members, self._offload, self._stages = model, members_of(model), offload, stages
        super().__init__(groups, defaults)

    def __getstate__(self) -> dict[str, Any]:
        ours = {name: vars(self)[name] for name in ("_model", "_members", "_offload", "_stages")}
        return super().__getstate__() | ours

    def add_param_group(self, param_group: Group) -> None:
        check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        for parameter in self.param_groups[-1]["params"]:
            member = self._members.setdefault(parameter, Member(f"added_{len(self._members)}", parameter))
            require(parameter.dtype in FLOATS, member.name, "in bf16, fp16, fp32 or fp64 to train", parameter.dtype)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Clips and updates. Call it on every rank. If the gradients' norm is not finite, nothing changes."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            norm = self._measure()
            for group in self.param_groups:
                limit = group["max_grad_norm"]
                clipping = torch.ones_like(norm) if limit is None else (limit / (norm + 1e-6)).clamp(max=1)
                self._update(group, torch.where(norm.isfinite(), clipping, math.nan))
        return loss

    def read_grad_norm(self) -> float:
        """`grad_norm` as a number. The host waits for the backward pass, and not for the update that follows it."""
        if self.grad_norm is None:
            raise RuntimeError("there is no gradient norm before the first step()")
        if self._norm_copied is not None:
            self._norm_copied.synchronize()
        return float(self._norm_on_host)

    @torch.no_grad()
    def zero_grad(self, set_to_none: bool = False) -> None:
        """In place by default, since a CUDA graph adds to the gradients where they were when it was captured."""
        if set_to_none:
            super().zero_grad()
        elif grads := [local(parameter.grad) for parameter in self._parameters() if parameter.grad is not None]:
            torch._foreach_zero_(grads)

    def named_state(self) -> dict[str, Tensor]:
        """All the state, made if need be, as "PARAMETER.KEY". A checkpoint reads and fills these tensors in place."""
        self._wait_for_host_state()
        return {
            f"{self._members[parameter].name}.{key}": tensor
            for group in self.param_groups
            for parameter in group["params"]
            for key, tensor in self._state_of(parameter, group).items()
        }

    @torch.no_grad()
    def state_bytes(self) -> int:
        """The size of this rank's state, whether or not it has been made."""
        return sum(
            local(parameter).numel() * state_bytes(group["rule"], group["precision"], parameter.dtype)
            for group in self.param_groups
            for parameter in group["params"]
        )

    def host_bytes(self) -> int:
        """What this rank keeps in host memory, all of which comes and goes in each step."""
        lent = sum(member.loan.host_bytes for member in self._members.values() if member.loan is not None)
        return self.state_bytes() + lent if self._offload else 0

    def borrow(self, parameter: Tensor, *, is_halved: bool) -> Loan:
        """The caller begins this loan before each step's passes, and `step` ends it."""
        require(self._offload, "offload", "True for a parameter to lend its memory", False)
        loan = self._members[parameter].loan = Loan(parameter, is_halved=is_halved)
        return loan

    def bytes_to_allocate(self) -> int:
        """What the first step will still take of the GPU."""
        if self._offload:
            rules = (RULES[group["rule"]] for group in self.param_groups)
            return int(max(staging_bytes(self.state_bytes(), rule, restores_weights=False) for rule in rules))
        return 0 if self.state else self.state_bytes()

    def state_dict(self) -> dict[str, Any]:
        self._wait_for_host_state()
        return super().state_dict()

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies the state into place. torch's own would cast it to the parameters' dtype and move it to their GPU."""
        saved_groups = state_dict["param_groups"]
        sizes = [[len(group["params"]) for group in groups] for groups in (self.param_groups, saved_groups)]
        require(sizes[0] == sizes[1], "the state dict's groups", f"of {sizes[0]} parameters", sizes[1])
        saved = {}
        for group, saved_group in zip(self.param_groups, saved_groups, strict=True):
            for name in ("rule", "precision"):
                was = saved_group.get(name, group[name])
                require(was == group[name], f"the state dict's {name}", f"this optimizer's, {group[name]!r}", was)
            for parameter, number in zip(group["params"], saved_group["params"], strict=True):
                if entries := state_dict["state"].get(number):
                    self._check_saved(parameter, group, entries)
                    saved[parameter] = entries

        self._wait_for_host_state()
        kept, groups = self.state, [ours | theirs for ours, theirs in zip(self.param_groups, saved_groups, strict=True)]
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.state.update({parameter: kept[parameter] for parameter in saved if parameter in kept})
        for group in self.param_groups:
            for parameter in filter(saved.__contains__, group["params"]):
                for key, tensor in self._state_of(parameter, group).items():
                    _fill(tensor, saved[parameter].get(key, 0))

    def _check_saved(self, parameter: Tensor, group: Group, entries: dict[str, Any]) -> None:
        """A remainder may be missing, as it is from the state of torch's optimizers."""
        dtypes = state_dtypes(group["rule"], group["precision"], parameter.dtype)
        what = f"the saved state of {self._members[parameter].name}"
        keys = {"step", *dtypes}
        require(keys - {"remainder"} <= entries.keys() <= keys, what, f"made of {sorted(keys)}", sorted(entries))
        for key in dtypes.keys() & entries.keys():
            tensor, dtype = entries[key], dtypes[key]
            require(tensor.shape == parameter.shape, what, f"of shape {list(parameter.shape)}", list(tensor.shape))
            require(dtype.is_floating_point or tensor.dtype == dtype, f"{key} in {what}", str(dtype), tensor.dtype)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _measure(self) -> Tensor:
        parameters = self._parameters()
        if all(p.grad is None for p in parameters) and any(p.grad is not None for p in self._model.parameters()):
            raise RuntimeError(
                "the model has gradients, and none belongs to a parameter of this optimizer: build the optimizer "
                "after parallelize and add_lora"
            )
        self.grad_norm = norm = clip_grad_norm_(parameters, math.inf, stages=self._stages)
        self._norm_on_host = norm.to("cpu", non_blocking=norm.is_cuda)
        self._norm_copied = torch.cuda.current_stream(norm.device).record_event() if norm.is_cuda else None
        return norm

    def _update(self, group: Group, grad_scale: Tensor) -> None:
        rule, alike = RULES[group["rule"]], defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                part = self._members[parameter].part(self._state_of(parameter, group))
                alike[parameter.device, parameter.dtype].append(part)
        for (device, _), parts in alike.items():
            if self._offload:
                update_from_host(rule, parts, group, grad_scale.to(device))
            else:
                rule.update(parts, group, grad_scale.to(device))
            torch.autograd.graph.increment_version([part.member.parameter for part in parts])
            for loan in filter(None, (part.lent and part.member.loan for part in parts)):
                loan.end()

    def _state_of(self, parameter: Tensor, group: Group) -> dict[str, Tensor]:
        state = self.state[parameter]
        if not state:
            for name, dtype in state_dtypes(group["rule"], group["precision"], parameter.dtype).items():
                if self._offload:
                    state[name] = host_zeros_like(parameter, dtype)
                else:
                    state[name] = torch.zeros_like(parameter, dtype=dtype, memory_format=torch.contiguous_format)
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
        return state

    def _wait_for_host_state(self) -> None:
        """The latest step may still be writing it."""
        for device in {parameter.device for parameter in self._parameters() if self._offload and parameter.is_cuda}:
            torch.cuda.synchronize(device)


def _fill(tensor: Tensor, saved: Any) -> None:
    """`saved` is a number, a tensor that is sharded like `tensor`, or the whole of it."""
    part, region = local_part(tensor)
    if isinstance(saved, DTensor):
        saved, saved_region = local_part(saved)
        require(saved_region == region, "a sharded state dict", "sharded as the parameters are", saved_region)
        part.copy_(saved)
    elif isinstance(saved, Tensor):
        part.copy_(saved[region])
    else:
        part.fill_(saved)
