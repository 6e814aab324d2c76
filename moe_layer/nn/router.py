"""The router: tokens in, a `Routing` out, with the balancing losses attached."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_layer.core.autograd_state import in_backward
from moe_layer.core.checks import require
from moe_layer.core.types import ChoiceRule, Routing
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.counting import LoadCounter, balances_global_batch, state_for
from moe_layer.ops.logits import router_logits
from moe_layer.ops.routing import choose


class Router(LoadCounter):
    """Scores tokens against experts. Knows nothing of ranks."""

    selection_bias_key = "selection_bias"  # its name in the state dict; some of transformers' routers have another
    was_replayed = False  # its latest forward

    def __init__(
        self, config: MoEConfig, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        E = config.num_experts
        self.weight = nn.Parameter(torch.empty(E, config.hidden_size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(E, device=device, dtype=dtype)) if config.router_bias else None
        self.configure(config)
        self.reset_parameters()

    def configure(self, config: MoEConfig) -> None:
        """Sets up everything but the parameters. A selection bias that is already there keeps its values."""
        self.config = config
        biased = config.selection_bias or config.bias_update_rate > 0
        zeros = torch.zeros(config.num_experts, dtype=torch.float32, device=self.weight.device)
        existing = self._buffers.get(self.selection_bias_key)
        bias = zeros if existing is None else existing.float()
        self.register_buffer(self.selection_bias_key, bias if biased else None)
        self.register_buffer("global_load", zeros.long() if balances_global_batch(config) else None)
        self.state = state_for(config)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.config.init_std)
        for tensor in (self.bias, self.selection_bias, self.global_load):
            if tensor is not None:
                nn.init.zeros_(tensor)

    def forward(self, x: Tensor, mask: Tensor | None = None, expert_ids: Tensor | None = None) -> Routing:
        """x is [..., H] and mask [...]; the routing is over the flattened tokens."""
        return self.route(self.logits(x), mask, expert_ids)

    def logits(self, x: Tensor) -> Tensor:
        if self.training and self.config.jitter > 0:
            x = x * torch.empty_like(x).uniform_(1 - self.config.jitter, 1 + self.config.jitter)
        tokens = x.reshape(-1, x.shape[-1])
        logits = router_logits(tokens, self.weight, self.bias)
        if (lora := getattr(self, "lora", None)) is not None:  # a child module that `add_lora` may attach
            logits = logits + lora(tokens)
        return logits.view(*x.shape[:-1], len(self.weight))

    def route(self, logits: Tensor, mask: Tensor | None = None, expert_ids: Tensor | None = None) -> Routing:
        """logits are [..., E], the last but one axis being the sequence. Given `expert_ids`, it only weights them."""
        config = self.config
        per_sequence = config.aux_loss_weight > 0 and config.aux_loss_scope == "sequence"
        segments = max(logits.shape[:-2].numel(), 1) if per_sequence else 1
        logits = logits.reshape(-1, config.num_experts)
        mask = None if mask is None else mask.flatten()
        expert_ids = self._replayed_ids(logits) if expert_ids is None else expert_ids
        choice = choose(logits, self._rule(), self.selection_bias, mask, segments, expert_ids, config.backend)
        return self._scored_and_counted(Routing(choice.expert_ids, choice.weights), choice, mask)

    @property
    def counting_device(self) -> torch.device:
        return self.weight.device

    def _replayed_ids(self, logits: Tensor) -> Tensor | None:
        given = self.replayed
        if not torch.compiler.is_compiling():
            if not in_backward():
                self.was_replayed = given is not None
            elif self.was_replayed and given is None:
                raise RuntimeError("a layer is recomputed after replay_routing has ended: call backward within it")
        if given is None:
            return None
        require(len(given) == len(logits), "the tokens of replay_routing", f"the model's {len(logits)}", len(given))
        own = choose(logits.detach(), self._rule(), self.selection_bias, None, 1, None, self.config.backend).expert_ids
        return torch.where((given >= 0).all(1, keepdim=True), given, own)

    def _rule(self) -> ChoiceRule:
        config = self.config
        top_groups = config.top_groups or config.num_groups
        # Scores rank as logits do, until they are added to something; and logits never saturate.
        scores_matter = self.selection_bias is not None or top_groups < config.num_groups
        return ChoiceRule(
            top_k=config.top_k,
            sigmoid=config.score == "sigmoid",
            choose_on_scores=config.score_before_topk and scores_matter,
            normalize=config.weights_sum_to_one,
            scale=float(config.routing_scale),
            num_groups=config.num_groups,
            top_groups=top_groups,
            skip_padding=config.skip_padding,
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keeps the selection bias in fp32: in bf16, 1.0 + 0.001 is 1.0."""
        exact = self.selection_bias
        super()._apply(fn, recurse)
        self._restore_fp32_bias(exact)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """With `assign=True` the bias would take the checkpoint's dtype."""
        super()._load_from_state_dict(*args, **kwargs)
        self._restore_fp32_bias(self.selection_bias)

    def _restore_fp32_bias(self, values: Tensor | None) -> None:
        if values is not None and self.selection_bias is not None and self.selection_bias.dtype != torch.float32:
            setattr(self, self.selection_bias_key, values.to(self.selection_bias.device, torch.float32))
