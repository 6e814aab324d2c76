"""What the results should be: naive float64 loops that share no code with the package."""

import math

import torch


def relative_error(got, want):
    """‖got − want‖ / ‖want‖; infinite for NaN, and for anything but zeros where zeros are wanted."""
    assert got.shape == want.shape, f"{got.shape} != {want.shape}"
    got, want = got.detach().double(), want.detach().double().to(got.device)
    difference = (got - want).norm().item()
    if difference == 0:
        return 0.0
    return difference / want.norm().item() if math.isfinite(difference) and want.any() else math.inf


def activation_of(h, name, limit, interleaved):
    if name == "relu2":
        return torch.where(h > 0, h * h, 0)
    if name == "gelu":
        return h * (1 + torch.erf(h / math.sqrt(2))) / 2
    if name == "gelu_tanh":
        return h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3))) / 2
    half = h.shape[-1] // 2
    gate, up = (h[..., ::2], h[..., 1::2]) if interleaved else (h[..., :half], h[..., half:])
    if name == "swiglu":
        return gate / (1 + torch.exp(-gate)) * up
    if name == "geglu":
        return gate * (1 + torch.erf(gate / math.sqrt(2))) / 2 * up
    if name == "geglu_tanh":
        return gate * (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2 * up
    if name == "postclamped_swiglu":
        return (gate / (1 + torch.exp(-gate))).clamp(max=limit) * up.clamp(-limit, limit)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if name == "preclamped_swiglu":
        return gate / (1 + torch.exp(-gate)) * up
    assert name == "clamped_swiglu"
    return gate / (1 + torch.exp(-1.702 * gate)) * (up + 1)


def experts(
    x,
    gate_up_proj,
    down_proj,
    expert_ids,
    weights,
    *,
    pre_mul=False,
    activation="swiglu",
    activation_limit=7.0,
    gate_up_bias=None,
    down_bias=None,
    transposed=False,
    interleaved=False,
):
    """`fused_experts`, one expert at a time."""
    x, weights = x.double(), weights.double()
    y = torch.zeros_like(x)
    for e, (w1, w2) in enumerate(zip(gate_up_proj.unbind(), down_proj.unbind(), strict=True)):
        w1, w2 = (w1.double(), w2.double()) if transposed else (w1.double().T, w2.double().T)
        token, slot = torch.where(expert_ids == e)
        scale = weights[token, slot, None]
        h = (x[token] * scale if pre_mul else x[token]) @ w1
        if gate_up_bias is not None:
            h = h + gate_up_bias[e].double()
        out = activation_of(h, activation, activation_limit, interleaved) @ w2
        if down_bias is not None:
            out = out + down_bias[e].double()
        y = y.index_add(0, token, out if pre_mul else out * scale)
    return y


def route(logits, config, selection_bias=None):
    """Expert ids and weights for logits [T, E], one token at a time."""
    E, K = config.num_experts, config.top_k
    all_ids, all_weights = [], []
    for row in logits.double():
        scores = row.softmax(0) if config.score == "softmax" else row.sigmoid()
        keys = scores if config.score_before_topk else row
        keys = (keys if selection_bias is None else keys + selection_bias.double()).tolist()
        size = E // config.num_groups
        groups = [range(start, start + size) for start in range(0, E, size)]
        groups.sort(key=lambda group: -sum(sorted(keys[e] for e in group)[-2:]))
        allowed = [e for group in groups[: config.top_groups] for e in group]
        ids = sorted(allowed, key=lambda e: (-keys[e], e))[:K]
        weights = row[ids].softmax(0) if config.score == "softmax" and not config.score_before_topk else scores[ids]
        all_ids.append(ids)
        all_weights.append((weights / weights.sum() if config.renormalize else weights) * config.routing_scale)
    ids = torch.tensor(all_ids, dtype=torch.int64, device=logits.device).view(-1, K)
    return ids, torch.stack(all_weights) if all_weights else logits.double()[:, :K]


def layer(parameters, config, x):
    """A dropless `MoELayer` on x [T, H], from its parameters and buffers by name."""
    p = {name: tensor.double() for name, tensor in parameters.items()}
    x = x.double()
    ids, weights = route(x @ p["router.weight"].T + p.get("router.bias", 0), config, p.get("router.selection_bias"))
    y = experts(
        x,
        p["experts.gate_up_proj"],
        p["experts.down_proj"],
        ids,
        weights,
        pre_mul=config.pre_mul,
        activation=config.activation,
        activation_limit=config.activation_limit,
        gate_up_bias=p.get("experts.gate_up_proj_bias"),
        down_bias=p.get("experts.down_proj_bias"),
        transposed=config.transposed,
        interleaved=config.interleaved,
    )
    if config.shared_intermediate_size:
        h = x @ p["shared_expert.gate_up_proj.weight"].T
        shared = activation_of(h, config.activation, config.activation_limit, False)
        shared = shared @ p["shared_expert.down_proj.weight"].T
        if config.shared_expert_gate:
            shared = shared * (x @ p["shared_expert.output_gate.weight"].T).sigmoid()
        y = y + shared
    return y
