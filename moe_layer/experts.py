"""The experts' parameters: the routed ones, stacked, and the shared one."""

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from moe_layer.config import MoEConfig
from moe_layer.fp8.cache import WeightCache
from moe_layer.kernels.spec import Activation
from moe_layer.ops import fused_experts
from moe_layer.reference import activate
from moe_layer.routing import Routing

if TYPE_CHECKING:
    from moe_layer.lora.adapter import ExpertLora


class Placement:
    """Where the routed experts' parameters live: by default, whole and on this rank."""

    takes_additions = True

    def place(self, addition: nn.Module) -> None:
        """Shards a new module, whose parameters are stacked over all E experts, as the experts are."""

    def operand(self, parameter: Tensor) -> Tensor:
        """This rank's experts, as the kernels take them."""
        return parameter

    def local_part(self, parameter: Tensor) -> tuple[Tensor, tuple[slice, ...]]:
        """What this rank stores of a parameter, and where that lies in the tensor of all E experts."""
        return parameter, tuple(slice(0, size) for size in parameter.shape)


class Experts(nn.Module):
    """The routed experts, named and laid out as transformers stores them."""

    placement: Placement = Placement()
    fp8_cache: WeightCache | None = None  # within `reuse_fp8_weights`

    def __init__(
        self, config: MoEConfig, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.config = config
        E, H, I = config.num_experts, config.hidden_size, config.intermediate_size
        width = 2 * I if Activation(config.activation).gated else I

        def parameter(*shape: int) -> nn.Parameter:
            shape = shape[::-1] if config.transposed else shape
            return nn.Parameter(torch.empty(E, *shape, device=device, dtype=dtype))

        self.gate_up_proj = parameter(width, H)
        self.down_proj = parameter(H, I)
        self.gate_up_proj_bias = parameter(width) if config.expert_bias else None
        self.down_proj_bias = parameter(H) if config.expert_bias else None
        self.lora: ExpertLora | None = None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws one seed, and gives each expert a stream of its own, so that any rank can draw any expert."""
        if self.gate_up_proj.is_meta:
            return
        seed = int(torch.randint(2**62, (), device="cpu"))
        for number, matrix in enumerate((self.gate_up_proj, self.down_proj)):
            stored, (experts, *within) = self.placement.local_part(matrix)
            generator = torch.Generator(stored.device)
            drawn = stored.new_empty(matrix.shape[1:])
            for expert, target in enumerate(stored, experts.start):
                generator.manual_seed(seed + 2 * expert + number)
                target.copy_(drawn.normal_(std=self.config.init_std, generator=generator)[tuple(within)])
        for bias in (self.gate_up_proj_bias, self.down_proj_bias):
            if bias is not None:
                bias.zero_()

    def forward(self, rows: Tensor, routing: Routing) -> Tensor:
        config, operand = self.config, self.placement.operand
        compute = fused_experts if self.lora is None else functools.partial(self.lora, self.placement)
        return compute(
            rows,
            operand(self.gate_up_proj),
            operand(self.down_proj),
            routing.expert_ids,
            routing.weights,
            pre_mul=config.pre_mul,
            backend=config.backend,
            activation=config.activation,
            activation_limit=config.activation_limit,
            gate_up_bias=None if self.gate_up_proj_bias is None else operand(self.gate_up_proj_bias),
            down_bias=None if self.down_proj_bias is None else operand(self.down_proj_bias),
            transposed=config.transposed,
            interleaved=config.interleaved,
            max_pairs=routing.max_pairs,
            fp8=self.fp8_cache or config.fp8,
        )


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

        self.gate_up_proj = linear(H, 2 * I if self.activation.gated else I)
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
