"""Adapters that do something, and the weights that they stand for."""

import torch

from moe_layer.parallel import global_state_dict, local_part

FACTORS = ("up_a", "up_b", "down_a", "down_b")


def as_if_trained(model, std=0.1):
    """Gives values to the factors that start at zero, the same in any layout."""
    generator = torch.Generator().manual_seed(1)
    for key, tensor in sorted(global_state_dict(model).items()):
        if key.endswith(("up_b", "down_b", ".lora.b")) or ".lora_B." in key or ".lora_embedding_A." in key:
            local, region = local_part(tensor)
            local.copy_(std * torch.randn(tensor.shape, generator=generator)[region])
    return model


def merge(state, scale, transposed=False, prefix=""):
    """One layer's entries of `state`, in float64, with W + scale · B · A for each W."""
    own = {key.removeprefix(prefix): value.double() for key, value in state.items() if key.startswith(prefix)}
    for weight, stem in (("gate_up_proj", "up"), ("down_proj", "down")):
        a, b = own.pop(f"experts.lora.{stem}_a"), own.pop(f"experts.lora.{stem}_b")
        update = torch.einsum("eor,eri->eio" if transposed else "eor,eri->eoi", b, a)
        own[f"experts.{weight}"] = own[f"experts.{weight}"] + scale * update
    return own
