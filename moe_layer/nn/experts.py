"""The experts' parameters: the routed ones, stacked, and the shared one."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from moe_layer.core.types import PLAIN, Activation, Adapter, ExpertWeights, GradDestination, Projection, Routing, Weight
from moe_layer.dispatcher import Dispatcher, DrivingDispatcher, LocalDispatcher, LocalExperts, run_experts
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.lora import ExpertLora
from moe_layer.nn.placement import Placement
from moe_layer.nn.router_state import RouterState
from moe_layer.ops.fp8_cache import WeightCache
from moe_layer.ops.reference import activate
from moe_layer.ops.stored_experts import StoredExperts
from moe_layer.ops.unfused import UnfusedExperts


class Experts(nn.Module):
    """The routed experts, named and laid out as transformers stores them. They take any router's `Routing`."""

    matrix_names = ("gate_up_proj", "down_proj")  # in the state dict; transformers calls an ungated one up_proj
    dispatcher: Dispatcher | DrivingDispatcher = LocalDispatcher()
    placement: Placement = Placement()
    slot_of_expert: Tensor | None = None  # [E]: where each expert lies in the stacked parameters, if not in order
    weight_format = PLAIN  # otherwise each matrix holds packed codes, and has NAME_scales and perhaps NAME_outer_scales
    recomputes = False  # backward runs the up GEMM again, instead of keeping its result
    fp8_cache: WeightCache | None = None  # within `reuse_fp8_weights`
    masters: dict[str, tuple[Tensor, GradDestination]] | None = None  # within `accumulating_in_place`

    def __init__(
        self, config: MoEConfig, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.config = config
        E, H, I = config.num_experts, config.hidden_size, config.intermediate_size

        def parameter(*shape: int) -> nn.Parameter:
            shape = shape[::-1] if config.transposed else shape
            return nn.Parameter(torch.empty(E, *shape, device=device, dtype=dtype))

        self.gate_up_proj = parameter(config.up_width, H)
        self.down_proj = parameter(H, I)
        self.gate_up_proj_bias = parameter(config.up_width) if config.expert_bias else None
        self.down_proj_bias = parameter(H) if config.expert_bias else None
        self.lora: ExpertLora | None = None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws one seed, and gives each expert a stream of its own, so that any rank can draw any expert."""
        if self.gate_up_proj.is_meta:
            return
        seed = int(torch.randint(2**62, (), device="cpu"))
        matrices = (self.gate_up_proj, self.down_proj) if self.weight_format == PLAIN else ()  # packed ones are loaded
        for number, matrix in enumerate(matrices):
            stored, (experts, *within) = self.placement.local_part(matrix)
            generator = torch.Generator(stored.device)
            drawn = stored.new_empty(matrix.shape[1:])
            for expert, target in enumerate(stored, experts.start):
                generator.manual_seed(seed + 2 * expert + number)
                target.copy_(drawn.normal_(std=self.config.init_std, generator=generator)[tuple(within)])
        for bias in (self.gate_up_proj_bias, self.down_proj_bias):
            if bias is not None:
                bias.zero_()

    def forward(
        self,
        x: Tensor,
        routing: Routing,
        shared: Callable[[], Tensor | None] | None = None,
        state: RouterState | None = None,
    ) -> Tensor:
        """Sends tokens [T, H] to their experts, wherever those are, and returns the weighted sums.

        Args:
            shared: computes what is added to the result. It runs while the tokens travel.
            state: counts the pairs that dispatch drops.
        """
        if self.slot_of_expert is not None:
            routing = _to_slots(routing, self.slot_of_expert)

        def run(x: Tensor, adapter: Adapter | None) -> Tensor:
            y, dropped = run_experts(self.dispatcher, x, routing, self.local_experts(x, adapter), shared)
            if dropped is not None and state is not None and self.training:
                state.count_drops(dropped)
            return y

        return run(x, None) if self.lora is None else self.lora(x, self.placement, run)

    @property
    def is_fused(self) -> bool:
        """Whether one op computes these experts in training."""
        return self.lora is None or self.lora.dropout == 0

    def local_experts(self, x: Tensor, adapter: Adapter | None) -> LocalExperts:
        """This rank's experts, for one call on the tokens `x`."""
        config = self.config
        activation = Activation(config.activation, float(config.activation_limit), config.interleaved)
        layout = config.pre_mul, config.transposed, config.backend
        if self.training and self.lora is not None and self.lora.dropout > 0:
            # Each row has a mask of its own, so the rows must exist, which they never do in the fused op.
            function = functools.partial(activate, activation=activation)
            return UnfusedExperts(self.local_weights(adapter), function, *layout, self.lora.dropout)
        # Backward must run for the gradients to be added, and autograd only runs it for the sake of x.
        weights = self.local_weights(adapter, in_place=x.requires_grad and torch.is_grad_enabled())
        return StoredExperts(weights, activation, *layout, self.fp8_cache or config.fp8, self.recomputes)

    def local_weights(self, adapter: Adapter | None, *, in_place: bool = False) -> ExpertWeights:
        H, I = self.config.hidden_size, self.config.intermediate_size
        up_a, up_b, down_a, down_b = adapter or (None, None, None, None)
        return ExpertWeights(
            self._projection(self.matrix_names[0], (self.config.up_width, H), up_a, up_b, in_place),
            self._projection("down_proj", (H, I), down_a, down_b, in_place),
        )

    def forget_fp8_copies(self) -> None:
        """For whoever writes to the weights in a way that torch does not count."""
        if self.fp8_cache is not None:
            self.fp8_cache.clear()

    def _projection(
        self, name: str, shape: tuple[int, int], a: Tensor | None, b: Tensor | None, in_place: bool
    ) -> Projection:
        def local(suffix: str, view: Callable[[Tensor], Tensor]) -> Tensor | None:
            tensor = getattr(self, name + suffix, None)
            return None if tensor is None else view(tensor)

        placement = self.placement
        bias = local("_bias", placement.operand)
        if self.weight_format != PLAIN:
            codes = placement.stored(getattr(self, name))
            scales = local("_scales", placement.stored), local("_outer_scales", placement.stored)
            return Projection(Weight(codes, *scales, self.weight_format, (codes.shape[0], *shape)), bias, a, b)
        if in_place and self.masters is not None and name in self.masters:
            master, destination = self.masters[name]
            return Projection(Weight(master), bias, a, b, None, None, destination)
        return Projection(Weight(placement.operand(getattr(self, name))), bias, a, b)


def _to_slots(routing: Routing, slot_of_expert: Tensor) -> Routing:
    ids, E = routing.expert_ids, slot_of_expert.shape[0]
    slots = torch.where((ids >= 0) & (ids < E), slot_of_expert[ids.clamp(0, E - 1)], -1)
    return Routing(slots, routing.weights, max_pairs=routing.max_pairs)


def routed_experts(model: nn.Module) -> Iterator[tuple[str, Experts]]:
    """Every `Experts` in `model` with its name, whichever router feeds it."""
    return ((name, module) for name, module in model.named_modules() if isinstance(module, Experts))


class SharedExpert(nn.Module):
    """A dense expert that every token visits."""

    def __init__(
        self, config: MoEConfig, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.activation = Activation(config.activation, config.activation_limit)
        H, I = config.hidden_size, config.shared_intermediate_size

        def linear(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=False, device=device, dtype=dtype)

        self.gate_up_proj = linear(H, self.activation.up_width(I))
        self.down_proj = linear(I, H)
        self.output_gate = linear(H, 1) if config.shared_expert_gate else None
        self.init_std = config.init_std
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=self.init_std)

    def forward(self, x: Tensor) -> Tensor:
        y = self.down_proj(activate(self.gate_up_proj(x), self.activation))
        return y if self.output_gate is None else y * self.output_gate(x).sigmoid()
