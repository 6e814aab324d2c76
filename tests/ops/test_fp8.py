"""The emulation and the kernels against the stated arithmetic, and what FP8 refuses."""

import pytest
import torch

from moe_layer import MoEConfig, MoELayer, add_lora, fused_experts
from moe_layer.core import backends
from moe_layer.core.types import Fp8
from moe_layer.ops import fp8 as fp8_format
from tests import oracle
from tests.cases import (
    INTERPRETED,
    ON_GPU,
    TORCH,
    assert_close,
    ids_with_group_sizes,
    in_float64,
    large,
    make_inputs,
    output_and_gradients,
    poisoned_memory,
)
from tests.ops import fp8_oracle

both_backends = pytest.mark.parametrize("target", [*TORCH, ON_GPU[1]])
GPT_OSS = {"activation": "clamped_swiglu", "transposed": True, "interleaved": True, "bias": True}
VARIANTS = {
    "plain": {"H": 256, "I": 384},
    "llama4": {"H": 384, "I": 128, "K": 1, "pre_mul": True, "transposed": True},
    "relu2": {"H": 128, "I": 384, "activation": "relu2"},
    "gpt-oss": {"H": 192, "I": 192, **GPT_OSS},
    "gemma4": {"H": 128, "I": 192, "activation": "geglu_tanh"},
    "nemotron": {"H": 320, "I": 320, "activation": "relu2"},
    "narrow": {"H": 64, "I": 64, "K": 1, "pre_mul": True, "bias": True},
}
REAL_SIZES = {
    "qwen3": {"H": 2048, "I": 768, "E": 16, "K": 8},
    "deep": {"H": 4096, "I": 4096, "E": 2, "K": 1},
    "gpt-oss": {"H": 2880, "I": 2880, "E": 4, "K": 2, **GPT_OSS},
    "gemma4": {"H": 2816, "I": 704, "E": 8, "K": 4, "activation": "geglu_tanh"},
    "nemotron": {"H": 2688, "I": 1856, "E": 4, "K": 2, "activation": "relu2"},
}


def with_uneven_scales(inputs):
    """Neighbouring blocks get different scales, so that a wrong one shows."""
    for name in ("x", "gate_up_proj", "down_proj"):
        values = inputs[name].data
        exponents = torch.randint(-2, 2, (len(values), *((size + 127) // 128 for size in values.shape[1:])))
        for axis in range(1, values.ndim):
            exponents = exponents.repeat_interleave(128, axis).narrow(axis, 0, values.shape[axis])
        values *= (2.0**exponents).to(values)
    return inputs


def assert_follows_the_arithmetic(target, inputs, dy=None):
    """Rounding to 16 bits on the way moves a few values to the next FP8 number, which is a long way off."""
    dy = torch.randn_like(inputs["x"]) if dy is None else dy
    with poisoned_memory():
        got = output_and_gradients(fused_experts, inputs | {"backend": target.backend, "fp8": True}, dy)
    want = fp8_oracle.results(dy, **inputs)
    assert_close(got, {name: want[name] for name in got}, 1e-12 if target.dtype == torch.float64 else 0.015)
    return got


@both_backends
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(target, variant):
    assert_follows_the_arithmetic(target, with_uneven_scales(make_inputs(target, 300, **VARIANTS[variant])))


@both_backends
def test_zero_rows_outliers_empty_experts_and_unrouted_pairs(target):
    ids = torch.cat([ids_with_group_sizes([0, 1, 64, 0, 200, 65]), torch.full((6, 1), -1)]).view(-1, 2)
    inputs = make_inputs(target, E=6, ids=ids, **VARIANTS["plain"])
    dy = torch.randn_like(inputs["x"]) * 1e-12
    with torch.no_grad():
        inputs["x"][::7], dy[::5], inputs["down_proj"][2] = 0, 0, 0
        inputs["x"][1::7, 3] = 1e3
        inputs["weights"][ids < 0] = torch.nan
    got = assert_follows_the_arithmetic(target, inputs, dy)
    assert not got["y"][::7].any()


@both_backends
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_non_finite_value_shows_in_its_own_token_alone(target, value):
    inputs = make_inputs(target, 300, **VARIANTS["plain"])
    inputs["x"].data[5, 7] = value
    y = fused_experts(**inputs, backend=target.backend, fp8=True)
    assert (~y.isfinite().all(1)).nonzero().flatten().tolist() == [5]


@both_backends
@pytest.mark.parametrize("trained", ["x", "weights", "gate_up_proj"])
def test_frozen_inputs(target, trained):
    inputs = make_inputs(target, 300, **VARIANTS["plain"])
    assert_follows_the_arithmetic(target, {name: t if name == trained else t.detach() for name, t in inputs.items()})


@large
@pytest.mark.parametrize("target", [ON_GPU[1]])
@pytest.mark.parametrize("model", REAL_SIZES)
def test_real_sizes(target, model):
    assert_follows_the_arithmetic(target, make_inputs(target, 1024, **REAL_SIZES[model]))


@both_backends
@pytest.mark.parametrize("variant", ["plain", "gpt-oss"])
def test_the_distance_from_exact_arithmetic(target, variant):
    inputs = make_inputs(target, 300, **VARIANTS[variant])
    dy = torch.randn_like(inputs["x"])
    got = output_and_gradients(fused_experts, inputs | {"backend": target.backend, "fp8": True}, dy)
    want = output_and_gradients(oracle.experts, in_float64(inputs), dy)
    assert_close(got, want, 0.08)
    assert all(oracle.relative_error(got[name], want[name]) > 0.03 for name in want if name != "down_bias")


@pytest.mark.parametrize("target", [*INTERPRETED, ON_GPU[1]])
@pytest.mark.parametrize(("M", "N"), [(256, 256), (384, 192)])
def test_the_kernels_quantise_as_the_twin_does(target, M, N, monkeypatch):
    from moe_layer.kernels import quantise

    monkeypatch.setattr(quantise, "_MOST_PROGRAMS", 2)

    def assert_same(got, want):
        assert torch.equal(got.values.float(), want.values.float())
        assert torch.equal(got.scales, want.scales)

    x = (torch.randn(37, N) * 10 ** torch.linspace(-30, 30, 37)[:, None]).to(target.device, target.dtype)
    x[3], x[4, :128] = 0, 448
    assert_same(quantise.quantise_rows(x), fp8_format.quantise_rows(x))
    assert torch.equal(quantise.round_rows(x).double(), fp8_oracle.rounded(x.double()))
    assert torch.equal(quantise.dequantise_rows(quantise.quantise_rows(x), x.dtype), quantise.round_rows(x))
    first_rows = quantise.quantise_rows(x, torch.tensor([20], device=target.device))
    assert_same(Fp8(*(part[:20] for part in first_rows)), fp8_format.quantise_rows(x[:20]))

    weights = torch.randn(2, M, N, device=target.device)
    dtype = torch.float16 if target.device == "cpu" else target.dtype  # the interpreter cannot round to bf16
    weights[1, 200, 5] = 100
    for stored in (weights, weights.mT, weights.to(dtype), weights.to(dtype).mT):
        interleaved = stored.shape[1] == 384
        want = fp8_format.quantise_matrices(stored.to(dtype), dtype, interleaved)
        for pair in zip(quantise.quantise_matrices(stored, dtype, interleaved), want, strict=True):
            assert_same(*pair)


def test_quantising_twice_changes_nothing():
    once = fp8_format.round_rows(torch.randn(4000, 128, dtype=torch.bfloat16))
    assert torch.equal(fp8_format.round_rows(once), once)


@both_backends
def test_it_compiles_whole(target):
    inputs = make_inputs(target, 300, **VARIANTS["gpt-oss"]) | {"backend": target.backend, "fp8": True}
    dy, compiled = torch.randn_like(inputs["x"]), torch.compile(fused_experts, fullgraph=True, backend="aot_eager")
    assert_close(output_and_gradients(compiled, inputs, dy), output_and_gradients(fused_experts, inputs, dy), 1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"H": 160}, "hidden size must be a multiple of 64 for fp8, got 160"),
        ({"I": 32}, "intermediate size must be a multiple of 64"),
        ({"backend": "triton"}, "fp8 cannot run on the portable kernels"),
    ],
)
def test_what_does_not_fit_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fused_experts(**make_inputs(TORCH[0].values[0], **options), fp8=True)


def test_a_config_and_an_adapter_are_refused_early():
    with pytest.raises(ValueError, match="multiple of 64"):
        MoEConfig(2880, 1440, 4, 2, fp8=True)
    with pytest.raises(ValueError, match="fp8 must be False for experts that get an adapter"):
        add_lora(MoELayer(MoEConfig(128, 128, 4, 2, fp8=True)))


def test_a_card_without_fp8_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=r"fp8 cannot run on the Hopper kernels: (it needs an H100|Triton is not)"):
        backends.resolve_fp8_backend("auto", torch.device("cuda", 0), torch.bfloat16)


def test_only_a_bool_turns_it_on():
    with pytest.raises(ValueError, match="fp8 must be True or False"):
        fused_experts(**make_inputs(TORCH[0].values[0]), fp8="false")


def test_an_fp8_product_never_falls_back_to_kernels_that_ignore_its_scales():
    pytest.importorskip("triton")
    from moe_layer.kernels.gemm import runner
    from moe_layer.kernels.gemm.plan import Extras, Gemm

    x, scales = torch.empty(4, 130), torch.empty(4, 1)
    with pytest.raises(ValueError, match="FP8"):
        runner.family_for(Gemm("up", "linear", None, x, x[None], None, Extras(a_scales=scales)), "hopper")


@pytest.mark.parametrize("tail", [0, 2], ids=["normal", "heavy-tailed"])
def test_the_errors_that_the_format_was_chosen_by(tail):
    def rounded(values, height, width, dtype):
        blocks = values.view(len(values) // height, height, -1, width)
        scale = 2 ** (blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(dtype).max).log2().ceil()
        return ((blocks / scale).to(dtype).float() * scale).view(values.shape)

    def error(height, width, dtype):
        got = rounded(x, 1, width, dtype) @ rounded(weight, height, width, torch.float8_e4m3fn).T
        return oracle.relative_error(got, x @ weight.T)

    x, weight = torch.randn(512, 2048) * (tail * torch.randn(512, 2048)).exp(), torch.randn(1536, 2048)
    by_block = error(128, 128, torch.float8_e4m3fn)
    assert by_block == pytest.approx(0.037, rel=0.1)  # heavy tails make it the error of a few values
    assert error(1, 2048, torch.float8_e4m3fn) == pytest.approx(by_block, rel=0.01)
    assert error(128, 128, torch.float8_e5m2) == pytest.approx(0.059, rel=0.1)
