"""The experts' parameters: the routed ones, stacked, and the shared one."""

import torch
from torch import Tensor, nn

from moe_layer.config import MoEConfig
from moe_layer.kernels.spec import Activation
from moe_layer.ops import fused_experts
from moe_layer.reference import activate
from moe_layer.routing import Routing


class Experts(nn.Module):
    """The routed experts, named and laid out as transformers stores them."""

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
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws one seed, and gives each expert a stream of its own, so that any rank can draw any expert."""
        seed = int(torch.randint(2**62, (), device="cpu"))
        if self.gate_up_proj.is_meta:
            return
        generator = torch.Generator(self.gate_up_proj.device)
        for expert in range(self.config.num_experts):
            generator.manual_seed(seed + expert)
            for matrix in (self.gate_up_proj, self.down_proj):
                matrix[expert].normal_(std=self.config.init_std, generator=generator)
        for bias in (self.gate_up_proj_bias, self.down_proj_bias):
            if bias is not None:
                bias.zero_()

    def forward(self, rows: Tensor, routing: Routing) -> Tensor:
        config = self.config
        return fused_experts(
            rows,
            self.gate_up_proj,
            self.down_proj,
            routing.expert_ids,
            routing.weights,
            pre_mul=config.pre_mul,
            backend=config.backend,
            activation=config.activation,
            activation_limit=config.activation_limit,
            gate_up_bias=self.gate_up_proj_bias,
            down_bias=self.down_proj_bias,
            transposed=config.transposed,
            interleaved=config.interleaved,
            max_pairs=routing.max_pairs,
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

    def forward(self, x: Tensor) -> Tensor:
        y = self.down_proj(activate(self.gate_up_proj(x), self.activation))
        return y if self.output_gate is None else y * self.output_gate(x).sigmoid()
