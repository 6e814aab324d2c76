"""Our layer in transformers' models. Importing this registers `experts_implementation="moe_layer"`."""

from transformers.integrations.moe import ExpertsInterface

from moe_layer.hf.fast.optimizing import optimize
from moe_layer.hf.modeling.backend import experts_forward
from moe_layer.hf.modeling.families import register_family
from moe_layer.hf.modeling.swapping import swap
from moe_layer.hf.weights.loading import from_pretrained
from moe_layer.hf.weights.saving import iter_weights, save_pretrained
from moe_layer.hf.weights.upcycling import upcycle

__all__ = ["from_pretrained", "iter_weights", "optimize", "register_family", "save_pretrained", "swap", "upcycle"]

ExpertsInterface.register("moe_layer", experts_forward)
