"""Sorts a model's parameters into an optimizer's groups."""

from torch import Tensor, nn

from moe_layer.nn.layer import moe_layers


def parameter_groups(model: nn.Module, weight_decay: float) -> list[dict]:
    """Matrices decay. Norms, biases (the experts' are 2-D), embeddings and routers do not."""
    exempt = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    exempt |= {layer.router.weight for _, layer in moe_layers(model)}
    groups: dict[bool, list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decays = parameter.ndim > 1 and parameter not in exempt and not name.endswith("bias")
            groups.setdefault(decays, []).append(parameter)
    return [
        {"name": f"group_{number}", "params": parameters, "weight_decay": weight_decay if decays else 0.0}
        for number, (decays, parameters) in enumerate(groups.items())
    ]
