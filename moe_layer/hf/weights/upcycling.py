"""`upcycle`: a dense model's MLPs become experts, and the model still computes what it did."""

import copy
import dataclasses
import math
import re
import zlib
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from moe_layer.core.checks import FLOATS, require, require_int, require_one_of
from moe_layer.hf.internals import attention_implementation
from moe_layer.hf.modeling.swapping import swap
from moe_layer.hf.weights.skeleton import allocate, shares, skeleton, split_options
from moe_layer.hf.weights.stored.pieces import distinct_keys

_DENSE_FAMILIES = ("llama", "qwen2", "qwen3")
_SHARED_WIDTH = 64  # Qwen2-MoE cannot go without a shared expert, so it gets a cheap one
_BLOCK_KEY = re.compile(r"(?P<layer>.*\.layers\.\d+)\.(?:mlp|block_sparse_moe)\.(?P<name>.*)")


def upcycle(
    model: PreTrainedModel,
    *,
    num_experts: int,
    top_k: int,
    slices: int = 1,
    noise: float = 0.0,
    seed: int = 0,
    ep_size: int | None = None,
    **options: Any,
) -> PreTrainedModel:
    """Returns a new, swapped MoE with the logits of `model`, a dense Llama, Qwen2 or Qwen3, which is left as it was.

    Llama becomes Mixtral, or GraniteMoE if it has attention biases; Qwen2 and Qwen3 become their own MoEs.

    Args:
        slices: cuts each MLP into this many narrower experts; it must divide `num_experts` and `top_k`. The slices
            of one copy start with the same router row, so a token visits all of them or none.
        noise: adds Gaussian noise to each expert's matrices, this many times their standard deviation. Identical
            experts give the router no gradient until they have drifted apart.
        seed: of the routers and the noise. The result is the same at every `ep_size`.
        ep_size: shards the result with `parallelize` before it is filled, so no rank ever holds all experts.
        options: `MoEConfig` fields, as for `swap`, and keywords of `parallelize`.
    """
    _check(model, num_experts, top_k, slices, noise, seed)
    for option, exact in (("renormalize", True), ("score", "softmax"), ("routing_scale", 1), ("pre_mul", False)):
        require(
            options.get(option, exact) == exact, option, f"{exact!r} for the dense model's logits", options.get(option)
        )
    config = _moe_config(model.config, num_experts, top_k, slices)
    moe = skeleton(
        AutoModelForCausalLM, config, dtype=model.dtype, attn_implementation=attention_implementation(model.config)
    )
    moe.name_or_path = moe.config.name_or_path = model.config.name_or_path
    moe.generation_config = copy.deepcopy(model.generation_config)
    dense = model.state_dict()
    _check_weights(dense, moe)
    overrides, sharding = split_options(options, ep_size)
    swap(moe, **overrides).train(model.training)
    if model.device.type == "meta":
        require(ep_size is None, "ep_size", "None for a model on the meta device, which has no weights", ep_size)
        return moe

    allocate(moe, ep_size, sharding, model.device)
    blocks = _NewBlocks(dense, num_experts, slices, noise, seed, config.initializer_range)
    for key, share in shares(moe).items():
        match = _BLOCK_KEY.fullmatch(key)
        if match is None:
            share.local.copy_(dense[key][share.box.slices])
        elif match["name"].startswith("experts."):
            rest = share.box.slices[1:]
            for local, expert in zip(share.local, share.box.ranges[0], strict=True):
                local.copy_(blocks.expert(match["layer"], match["name"], expert)[rest])
        else:
            values = blocks.fresh(match["layer"], match["name"], share.shape)
            share.local.copy_(values[share.box.slices])
    return moe


@dataclasses.dataclass(frozen=True)
class _NewBlocks:
    """The values of the new blocks. Each tensor has a random stream of its own, so any rank can draw any."""

    dense: dict[str, Tensor]
    num_experts: int
    slices: int
    noise: float
    seed: int
    init_std: float

    def expert(self, layer: str, name: str, expert: int) -> Tensor:
        def cut(projection: str, axis: int) -> Tensor:
            return self.dense[f"{layer}.mlp.{projection}.weight"].chunk(self.slices, axis)[expert % self.slices]

        if name == "experts.down_proj":
            matrix = cut("down_proj", 1) * self.slices  # the slices of a copy share its routing weight
        else:
            matrix = torch.cat([cut("gate_proj", 0), cut("up_proj", 0)])
        if self.noise == 0:
            return matrix
        noise = self._normal(f"{layer}.{name}.{expert}", matrix.shape).to(matrix.device)
        return matrix + self.noise * matrix.float().std() * noise

    def fresh(self, layer: str, name: str, shape: torch.Size) -> Tensor:
        if name in ("gate.weight", "router.weight"):
            rows = self._normal(f"{layer}.router", (self.num_experts // self.slices, shape[1]))
            return self.init_std * rows.repeat_interleave(self.slices, 0)
        if name.startswith("shared_expert") and "down_proj" not in name:
            return self.init_std * self._normal(f"{layer}.{name}", shape)
        return torch.zeros(shape)  # the shared expert's output, the selection bias and the last step's loads

    def _normal(self, stream: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed} {stream}".encode()))
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)


def _moe_config(dense: PreTrainedConfig, num_experts: int, top_k: int, slices: int) -> PreTrainedConfig:
    width = dense.intermediate_size // slices
    family = dense.model_type
    if family == "llama":
        family = "granitemoe" if dense.attention_bias else "mixtral"
        settings = {"num_local_experts": num_experts, "intermediate_size": width}
        if dense.attention_bias:
            settings["attention_multiplier"] = dense.head_dim**-0.5
    else:
        settings = {"num_experts": num_experts, "moe_intermediate_size": width, "norm_topk_prob": True}
        if family == "qwen2":
            settings["shared_expert_intermediate_size"] = min(width, _SHARED_WIDTH)
        elif len(set(dense.layer_types)) > 1:
            raise ValueError("cannot upcycle: Qwen3-MoE cannot hold layer_types that mix sliding and full attention")
        else:
            settings["use_sliding_window"] = dense.layer_types[0] == "sliding_attention"
        family += "_moe"

    # Every setting that both architectures have is carried over, defaults included: theirs differ.
    known = {field.name for field in dataclasses.fields(AutoConfig.for_model(family))} | {"head_dim"}
    common = {key: value for key, value in dense.to_dict().items() if key in known and key != "architectures"}
    return AutoConfig.for_model(family, **{**common, **settings, "num_experts_per_tok": top_k})


def _check(model: PreTrainedModel, num_experts: int, top_k: int, slices: int, noise: float, seed: int) -> None:
    is_causal = isinstance(model, PreTrainedModel) and type(model).__name__.endswith("ForCausalLM")
    require(is_causal, "model", "a transformers causal language model", type(model).__name__)
    require_one_of("the model_type to upcycle", model.config.model_type, _DENSE_FAMILIES)
    for name, value, least in (
        ("num_experts", num_experts, 1),
        ("top_k", top_k, 1),
        ("slices", slices, 1),
        ("seed", seed, 0),
    ):
        require_int(name, value, least)
    require(top_k <= num_experts, "top_k", f"at most num_experts ({num_experts})", top_k)
    sizes = {"num_experts": num_experts, "top_k": top_k, "intermediate_size": model.config.intermediate_size}
    for name, size in sizes.items():
        require(size % slices == 0, "slices", f"a divisor of {name} ({size})", slices)
    require(isinstance(noise, int | float) and 0 <= noise < math.inf, "noise", "finite, not negative", noise)
    if getattr(model.config, "mlp_bias", False):
        raise ValueError("cannot upcycle: no stock MoE of the Llama kind can hold mlp_bias=True")


def _check_weights(dense: dict[str, Tensor], moe: PreTrainedModel) -> None:
    wanted = moe.state_dict()
    for key, tensor in dense.items():
        if hasattr(tensor, "device_mesh") or tensor.dtype not in FLOATS:
            raise ValueError(
                f"cannot upcycle: {key} is sharded or quantised, and must be a plain floating-point tensor"
            )
        is_mlp = re.search(r"\.mlp\.(gate|up|down)_proj\.weight$", key) is not None
        if not is_mlp and (key not in wanted or wanted[key].shape != tensor.shape):
            raise ValueError(f"cannot upcycle: {type(moe).__name__} cannot hold {key} of shape {list(tensor.shape)}")
    for first, *others in distinct_keys(moe):
        if any(dense[key].data_ptr() != dense[first].data_ptr() for key in others):
            raise ValueError(f"cannot upcycle: the config ties {others[0]} to {first}, and the model does not")
