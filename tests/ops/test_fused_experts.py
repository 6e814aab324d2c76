"""`fused_experts` against the float64 oracle, on every backend."""

import itertools
import random
import warnings

import pytest
import torch

from moe_layer import fused_experts
from tests import oracle
from tests.cases import (
    INTERPRETED,
    ON_GPU,
    OTHER_DTYPES,
    TORCH,
    Target,
    assert_adapter_matches_merged_weights,
    assert_close,
    assert_matches_oracle,
    every_backend,
    every_kernel,
    ids_with_group_sizes,
    in_float64,
    make_inputs,
    output_and_gradients,
    poisoned_memory,
)
from tests.tiers import slow_in_the_interpreter

VARIANTS = {
    "plain": {},
    "llama4": {"K": 1, "pre_mul": True, "transposed": True},
    "gpt-oss": {"activation": "clamped_swiglu", "bias": True, "transposed": True, "interleaved": True},
    "pre_mul-bias": {"pre_mul": True, "bias": True, "activation": "geglu"},
    "top1-bias": {"K": 1, "bias": True, "interleaved": True, "activation": "geglu_tanh"},
    "relu2": {"activation": "relu2", "bias": True},
    "gelu": {"activation": "gelu", "bias": True},
    "gelu_tanh": {"activation": "gelu_tanh", "pre_mul": True},
}


def run(target, inputs, dy, **extra):
    return output_and_gradients(fused_experts, inputs | extra | {"backend": target.backend}, dy)


@every_backend
@pytest.mark.parametrize("width", [32, 128, pytest.param(512, marks=slow_in_the_interpreter)])
@pytest.mark.parametrize(("K", "E"), list(itertools.product((1, 4), (4, 16))))
def test_sizes(target, K, E, width):
    T = 300 if target.device == "cuda" else 24
    if target.backend == "triton" and target.device == "cpu" and width == 512:
        inputs = make_inputs(target, T, width, 32, E, K) if K == 1 else make_inputs(target, T, 32, width, E, K)
    else:
        inputs = make_inputs(target, T, width, width, E, K)
    assert_matches_oracle(target, inputs)


@every_backend
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_on_widths_that_no_tile_divides(target, variant):
    T, H, I = (700, 328, 200) if target.device == "cuda" else (70, 40, 72)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "moe_layer uses its slower")
        assert_matches_oracle(target, make_inputs(target, T, H, I, **VARIANTS[variant]))


@every_backend
@pytest.mark.parametrize(("variant", "rank"), [("plain", 16), ("llama4", 72), ("gpt-oss", 3), ("pre_mul-bias", 1)])
def test_an_adapter_acts_as_if_merged(target, variant, rank):
    T, H, I = (700, 328, 200) if target.device == "cuda" else (20, 40, 24)
    inputs = make_inputs(target, T, H, I, 2, **VARIANTS[variant])
    assert_adapter_matches_merged_weights(target, inputs, rank, train_all=variant == "gpt-oss")


@pytest.mark.parametrize("target", OTHER_DTYPES)
@pytest.mark.parametrize("variant", ["plain", "gpt-oss"])
def test_dtypes(target, variant):
    assert_matches_oracle(target, make_inputs(target, **VARIANTS[variant]))


@pytest.mark.parametrize("target", [*TORCH, *INTERPRETED, OTHER_DTYPES[4]])
def test_clamps_stop_gradients(target):
    inputs = make_inputs(target, H=32, I=32, activation="clamped_swiglu", activation_limit=0.5)
    assert_matches_oracle(target, inputs)


@every_backend
@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_and_routings(target, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    unit, most = (8, 600) if target.device == "cuda" else (1, 90)
    E, K, T = draw.randint(1, 9), draw.randint(1, 4), draw.randint(1, most)
    # Skewed, with dead slots and repeated experts.
    ids = torch.multinomial(torch.rand(E + 2) ** 3 + 1e-3, T * K, replacement=True).view(T, K) - 1
    options = {name: draw.random() < 0.5 for name in ("pre_mul", "bias", "transposed", "interleaved")}
    options["activation"] = draw.choice(["swiglu", "geglu", "geglu_tanh", "clamped_swiglu"])
    inputs = make_inputs(target, T, unit * draw.randint(8, 70), unit * draw.randint(8, 70), E, ids=ids, **options)
    assert_matches_oracle(target, inputs)


@every_backend
def test_empty_experts_get_exact_zeros(target):
    sizes = [0, 5, 0, 0, 17, 1, 0, 0]
    got = assert_matches_oracle(target, make_inputs(target, E=8, ids=ids_with_group_sizes(sizes), bias=True))
    for name in ("gate_up_proj", "down_proj", "gate_up_bias", "down_bias"):
        assert not got[name][torch.tensor(sizes) == 0].any()


@every_backend
@pytest.mark.parametrize("ids", [torch.empty(0, 2, dtype=torch.int64), torch.full((9, 2), -1)], ids=["T=0", "all-dead"])
def test_no_work_gives_zeros(target, ids):
    got = assert_matches_oracle(target, make_inputs(target, ids=ids))
    assert not any(value.any() for value in got.values())


@every_backend
@pytest.mark.parametrize("variant", ["plain", "llama4", "gpt-oss"])
def test_dead_slots_are_never_read_and_backward_repeats(target, variant):
    H, I = (328, 200) if target.device == "cuda" else (40, 72)
    inputs = make_inputs(target, 700 if target.device == "cuda" else 30, H, I, **VARIANTS[variant])
    ids = inputs["expert_ids"]
    dead = torch.rand(ids.shape, device=ids.device) < 0.4
    ids[dead] = torch.tensor([-1, 4, -(2**40), 2**32 + 1], device=ids.device)[torch.arange(int(dead.sum())) % 4]
    with torch.no_grad():
        inputs["weights"][dead] = torch.nan
        inputs["x"][dead.all(1)] = torch.nan
    want = assert_matches_oracle(target, inputs)
    assert not want["weights"][dead].any()

    trained = [inputs[name] for name in want if name != "y"]
    with poisoned_memory():
        y = fused_experts(**inputs, backend=target.backend)
        first, *others = (torch.autograd.grad(y, trained, y.detach(), retain_graph=True) for _ in range(3))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@every_backend
def test_pre_mul_with_zero_weights_still_trains_the_router(target):
    inputs = make_inputs(target, 700, 328, 200, **VARIANTS["pre_mul-bias"]) if target.device == "cuda" else None
    inputs = inputs or make_inputs(target, 9, 32, 32, **VARIANTS["pre_mul-bias"])
    inputs["weights"].detach()[::2] = 0
    assert assert_matches_oracle(target, inputs)["weights"][::2].all()


@every_backend
def test_groups_around_the_tile_size(target):
    sizes = [63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257] if target.device == "cuda" else [63, 64, 65]
    width = 128 if target.device == "cuda" else 32
    assert_matches_oracle(target, make_inputs(target, H=width, I=width, E=len(sizes), ids=ids_with_group_sizes(sizes)))


@every_backend
@pytest.mark.filterwarnings("ignore:moe_layer uses its slower")
@pytest.mark.parametrize(("H", "I"), [(33, 50), (128, 128)])
def test_weights_at_an_odd_offset_in_a_flat_buffer(target, H, I):
    inputs = make_inputs(target, H=H, I=I, E=3)
    for name in ("gate_up_proj", "down_proj"):
        weight = inputs[name].detach()
        flat = torch.cat([weight.new_full((1,), torch.nan), weight.flatten(), weight.new_full((99,), torch.nan)])
        inputs[name] = flat[1:-99].view_as(weight).requires_grad_()
    assert_matches_oracle(target, inputs)


@every_backend
def test_strided_inputs_and_gradients_act_as_their_copies(target):
    inputs = make_inputs(target, T=20)
    want = run(target, inputs, torch.ones_like(inputs["x"]))
    for name in ("x", "weights", "expert_ids"):
        inputs[name] = inputs[name].detach().T.contiguous().T.requires_grad_(name != "expert_ids")
    y = fused_experts(**inputs, backend=target.backend)
    y.sum().backward()
    assert_close({name: y if name == "y" else inputs[name].grad for name in want}, want, 0)


@every_backend
def test_max_pairs_sizes_the_buffers(target):
    ids = torch.where(torch.rand(40, 2) < 0.3, torch.randint(4, (40, 2)), -1)
    assert_matches_oracle(target, make_inputs(target, ids=ids), max_pairs=int((ids >= 0).sum()))


@every_backend
@pytest.mark.parametrize("K", [1, 2])
def test_too_low_max_pairs_is_never_silent(target, K):
    inputs = make_inputs(target, ids=torch.zeros(8, K, dtype=torch.int64)) | {"max_pairs": 5 * K}
    if target.backend == "torch":
        with pytest.raises(ValueError, match=f"max_pairs must be at least the {8 * K} live pairs"):
            fused_experts(**inputs, backend="torch")
    else:
        y = fused_experts(**inputs, backend=target.backend)
        assert y[:5].isfinite().all()
        assert y[5:].isnan().all()


@every_backend
@pytest.mark.parametrize("weight_dtype", ["wide", "narrow"])
@pytest.mark.parametrize("input_dtype", ["wide", "narrow"])
def test_autocast(target, weight_dtype, input_dtype):
    narrow = torch.float16 if (target.backend, target.device) == ("triton", "cpu") else torch.bfloat16
    dtypes = {"wide": torch.float32, "narrow": narrow}
    inputs = make_inputs(target._replace(dtype=narrow), T=20)
    dy = torch.randn_like(inputs["x"])
    want = run(target, inputs, dy)
    for name, dtype in (("x", input_dtype), ("gate_up_proj", weight_dtype), ("down_proj", weight_dtype)):
        inputs[name] = inputs[name].detach().to(dtypes[dtype]).requires_grad_()
    got = output_and_gradients(
        torch.autocast(target.device, narrow)(fused_experts), inputs | {"backend": target.backend}, dy
    )
    assert_close(got, want, 0)
    assert {name: value.dtype for name, value in got.items()} == {"y": narrow} | {
        name: inputs[name].dtype for name in got if name != "y"
    }


@every_kernel
@pytest.mark.parametrize(
    ("trained", "products"),
    [
        ((), {}),
        (("weights",), {"dh": ()}),
        (("x",), {"dh": ("hidden",), "dx": ("out",)}),
        (("down_proj",), {"dh": ("out",), "dw_down": ("out",)}),
        (("gate_up_proj",), {"dh": ("hidden",), "dw_up": ("out",)}),
    ],
)
def test_frozen_inputs_skip_their_products_and_stores(target, trained, products, monkeypatch):
    from moe_layer.kernels.gemm import runner as module

    def spy(gemm, backend, real=module.run):
        seen[gemm.name] = tuple(name for name in ("out", "hidden") if getattr(gemm, name) is not None)
        real(gemm, backend)

    seen = {}
    monkeypatch.setattr(module, "run", spy)
    inputs = make_inputs(target, T=20)
    if trained:
        assert_matches_oracle(target, {name: t if name in trained else t.detach() for name, t in inputs.items()})
    else:
        with torch.no_grad():
            y = fused_experts(**inputs, backend=target.backend)
        assert oracle.relative_error(y, oracle.experts(**inputs)) <= target.tolerance
    assert seen == {"up": ("out", "hidden") if trained else ("out",), "down": ("out",)} | products


@every_backend
def test_compiles_whole_with_changing_token_counts(target):
    torch.compiler.reset()
    compiler = "inductor" if target.device == "cuda" else "aot_eager"
    compiled = torch.compile(fused_experts, fullgraph=True, backend=compiler)
    for number, T in enumerate((17, 24, 9, 30)):
        inputs = make_inputs(target, T, transposed=True, bias=True)
        dy = torch.randn_like(inputs["x"])
        with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
            got = output_and_gradients(compiled, inputs | {"backend": target.backend}, dy)
        assert_close(got, output_and_gradients(oracle.experts, in_float64(inputs), dy), target.tolerance)


@pytest.mark.parametrize("target", TORCH + ON_GPU)
def test_repeats_bit_for_bit(target):
    inputs = make_inputs(target, 4096 if target.device == "cuda" else 64, 512, 512, 16, 4)
    dy = torch.randn_like(inputs["x"])
    first = run(target, inputs, dy)
    for _ in range(39 if target.device == "cuda" else 2):
        assert_close(run(target, inputs, dy), first, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(2, 3, 8)}, r"x must have shape \[T, H\], got \[2, 3, 8\]"),
        ({"x": torch.zeros(5, 8, dtype=torch.int64)}, "x must have dtype .* got torch.int64"),
        ({"x": [1.0]}, "x must be a tensor, got list"),
        ({"gate_up_proj": torch.zeros(4, 6, 8)}, r"gate_up_proj must have shape \[4, 12, 8\], got \[4, 6, 8\]"),
        ({"down_proj": torch.zeros(4, 6, 8)}, r"down_proj must have shape \[E, 8, I\]"),
        ({"down_proj": torch.zeros(4, 8, 6).half()}, "down_proj must have dtype torch.float32, got torch.float16"),
        ({"down_proj": torch.zeros(4, 8, 6, device="meta")}, "down_proj must be on cpu, like the input, got meta"),
        ({"down_bias": torch.zeros(8)}, r"down_bias must have shape \[4, 8\]"),
        ({"expert_ids": torch.zeros(5, 2)}, "expert_ids must have dtype torch.int32 or torch.int64"),
        ({"expert_ids": torch.zeros(5, 0).long()}, "expert_ids must be at least one slot wide"),
        ({"weights": torch.zeros(5, 3)}, r"weights must have shape \[5, 2\], got \[5, 3\]"),
        ({"activation": "tanh"}, "activation must be one of 'swiglu'.* got 'tanh'"),
        ({"activation": "relu2", "interleaved": True}, "interleaved must be False for relu2"),
        ({"max_pairs": -1}, "max_pairs must be an integer of at least 0, got -1"),
        ({"backend": "cuda"}, "backend must be one of"),
        ({"backend": "hopper"}, "backend='hopper' cannot run"),
    ],
)
def test_bad_input_is_named(change, message):
    inputs = make_inputs(Target("torch", "cpu", torch.float32), 5, 8, 6)
    with pytest.raises(ValueError, match=message):
        fused_experts(**inputs | change)
