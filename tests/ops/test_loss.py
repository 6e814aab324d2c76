import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from moe_layer import linear_cross_entropy
from moe_layer.ops import head as head_module
from tests.cases import TOLERANCE, needs_interpreter
from tests.oracle import relative_error
from tests.ranks import run_ranks

TARGETS = [
    pytest.param(("cpu", "torch"), id="torch"),
    pytest.param(("cpu", "triton"), id="interpreter", marks=needs_interpreter),
    pytest.param(("cuda", "auto"), id="gpu", marks=pytest.mark.gpu),
    pytest.param(("cuda", "torch"), id="gpu-torch", marks=pytest.mark.gpu),
]


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """A device and a backend, with chunks of 16 tokens."""
    monkeypatch.setattr(head_module, "_TILE", 16)
    monkeypatch.setattr(head_module, "CHUNK_BYTES", 0)
    monkeypatch.setattr(head_module, "_TORCH_CHUNK_BYTES", {"cpu": 0, "cuda": 0})
    return request.param


def skip_if_unsupported(target, dtype):
    if target == ("cpu", "triton") and dtype in (torch.bfloat16, torch.float64):
        pytest.skip("the interpreter runs fp32 and fp16")


def problem(T=20, H=24, V=131, device="cpu", dtype=torch.float32):
    hidden = torch.randn(T, H, device=device).to(dtype).requires_grad_()
    weight = (torch.randn(V, H, device=device) / H**0.5).to(dtype).requires_grad_()
    labels = torch.randint(V, (T,), device=device)
    labels[:1], labels[-1:], labels[1::5] = 0, V - 1, -100
    return hidden, weight, labels


def oracle_loss(hidden, weight, labels, ignore_index=-100, reduction="mean"):
    real = labels != ignore_index
    logits = hidden[real].double() @ weight.double().T
    losses = logits.logsumexp(1) - logits.gather(1, labels[real, None].long())[:, 0]
    return losses.sum() if reduction == "sum" else losses.mean()


def assert_matches(loss, hidden, weight, labels, *, scale=1.0, tolerance=None, **options):
    wide = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in (hidden, weight)]
    want = oracle_loss(*wide, labels, **options)
    leaves = [tensor for tensor in (hidden, weight) if tensor.requires_grad]
    gradients = torch.autograd.grad(loss * scale, leaves)
    wanted = torch.autograd.grad(want * scale, [tensor for tensor in wide if tensor.requires_grad])
    assert [gradient.dtype for gradient in gradients] == [leaf.dtype for leaf in leaves]
    for got, right in zip((loss, *gradients), (want, *wanted), strict=True):
        assert relative_error(got, right) < (tolerance or TOLERANCE[hidden.dtype])


class Recorder(TorchDispatchMode):
    """Sees the operators inside the custom op too."""

    def __init__(self):
        super().__init__()
        self.flops, self.largest = 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "moe_layer":
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {})
        result = op(*args, **kwargs or {})
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            self.flops += 2 * args[-2].numel() * args[-1].shape[1]
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_matches_the_oracle(target, dtype, reduction):
    skip_if_unsupported(target, dtype)
    inputs = problem(T=35, device=target[0], dtype=dtype)
    loss = linear_cross_entropy(*inputs, reduction=reduction, backend=target[1])
    assert loss.dtype == torch.promote_types(dtype, torch.float32)
    assert_matches(loss, *inputs, reduction=reduction, scale=-2.5)


@pytest.mark.parametrize(("T", "V"), [(1, 2), (16, 1024), (3, 16384), (3, 40001)])
def test_vocabularies_around_the_kernels_block(target, T, V):
    inputs = problem(T=T, V=V, device=target[0])
    assert_matches(linear_cross_entropy(*inputs, backend=target[1]), *inputs, tolerance=1e-5)


def test_logits_far_from_zero(target):
    hidden, weight, labels = problem(device=target[0])
    with torch.no_grad():
        hidden[:, 0], weight[:, 0] = torch.linspace(-300, 300, len(hidden)), 1
    loss = linear_cross_entropy(hidden, weight, labels, backend=target[1])
    assert_matches(loss, hidden, weight, labels, tolerance=2e-4)


def test_batched_and_strided_inputs_and_another_ignore_index(target):
    device, backend = target
    hidden = torch.randn(2, 8, 24, device=device, requires_grad=True)[:, :-1]
    weight = torch.randn(24, 131, device=device).mul(0.2).requires_grad_().T
    labels = torch.randint(4, (2, 16), device=device, dtype=torch.int32)[:, 2::2]
    loss = linear_cross_entropy(hidden, weight, labels, ignore_index=0, backend=backend)
    assert_matches(loss, hidden, weight, labels, ignore_index=0)


def test_ignored_tokens_may_hold_nan(target):
    hidden, weight, labels = problem(device=target[0])
    hidden.data[labels == -100] = torch.nan
    assert_matches(linear_cross_entropy(hidden, weight, labels, backend=target[1]), hidden, weight, labels)


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_nan_in_a_real_token_shows(target):
    hidden, weight, labels = problem(device=target[0])
    hidden.data[0, 0] = torch.nan
    loss = linear_cross_entropy(hidden, weight, labels, backend=target[1])
    loss.backward()
    assert loss.isnan()
    assert hidden.grad.isnan().any(1).tolist() == [True] + [False] * 19


@pytest.mark.parametrize("T", [0, 20])
def test_no_real_label_gives_zeros(target, T):
    hidden, weight, labels = problem(T=T, device=target[0])
    loss = linear_cross_entropy(hidden, weight, labels.fill_(-100), backend=target[1])
    loss.backward()
    assert loss == 0
    assert not hidden.grad.any()
    assert not weight.grad.any()


def test_tied_weight_gets_both_gradients(target):
    _, weight, labels = problem(device=target[0])
    tokens, wide = torch.randint(131, (20,), device=target[0]), weight.detach().double().requires_grad_()
    linear_cross_entropy(weight[tokens], weight, labels, backend=target[1]).backward()
    oracle_loss(wide[tokens], wide, labels).backward()
    assert relative_error(weight.grad, wide.grad) < 2e-6


@pytest.mark.parametrize("frozen", [0, 1], ids=["hidden", "weight"])
def test_frozen_input(target, frozen):
    inputs = problem(device=target[0])
    inputs[frozen].requires_grad_(False)
    assert_matches(linear_cross_entropy(*inputs, backend=target[1]), *inputs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(target, mode):
    inputs = problem(device=target[0])
    with mode():
        assert relative_error(linear_cross_entropy(*inputs, backend=target[1]), oracle_loss(*inputs)) < 2e-6


@pytest.mark.parametrize(
    ("trainable", "grad", "gemms"), [((0, 1), True, 3), ((0,), True, 2), ((1,), True, 2), ((0, 1), False, 1)]
)
def test_runs_only_the_gemms_it_needs_and_never_holds_all_logits(trainable, grad, gemms):
    T, H, V = 1024, 8, 16384
    inputs = problem(T, H, V)
    for position in (0, 1):
        inputs[position].requires_grad_(position in trainable)
    with Recorder() as recorder, torch.set_grad_enabled(grad):
        loss = linear_cross_entropy(*inputs)
        if grad:
            loss.backward()
    assert recorder.flops == gemms * 2 * T * H * V
    assert recorder.largest == T * V // 4


def test_fp16_keeps_small_gradients_under_a_loss_scale(target):
    """Nearly all probabilities are below fp16's least value, and their rows of the weight still get a gradient."""
    hidden, weight, _ = problem(device=target[0], dtype=torch.float16)
    hidden.data[:, 0], weight.data[:, 0], weight.data[:2, 0] = 1, -9, 9
    labels = torch.zeros(20, dtype=torch.int64, device=target[0])
    (linear_cross_entropy(hidden, weight, labels, backend=target[1]) * 2**15).backward()
    wide = weight.detach().double().requires_grad_()
    (oracle_loss(hidden.detach(), wide, labels) * 2**15).backward()
    assert relative_error(weight.grad[2:], wide.grad[2:]) < 5e-3
    assert relative_error(weight.grad, wide.grad) < 5e-3


def test_an_fp16_sum_may_overflow_before_it_is_scaled_down(target):
    hidden, weight, labels = problem(device=target[0], dtype=torch.float16)
    hidden.data[:, 0], weight.data[:, 0] = 30000, 0
    labels.zero_()
    loss = linear_cross_entropy(hidden, weight, labels, reduction="sum", backend=target[1])
    assert_matches(loss, hidden, weight, labels, reduction="sum", scale=1 / 64)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("narrow_hidden", [False, True])
def test_autocast_with_backward_outside_it(target, dtype, narrow_hidden):
    skip_if_unsupported(target, dtype)
    hidden, weight, labels = problem(device=target[0])
    hidden = hidden.detach().to(dtype).requires_grad_() if narrow_hidden else hidden
    with torch.autocast(target[0], dtype):
        loss = linear_cross_entropy(hidden, weight, labels, backend=target[1])
    assert torch.equal(loss, linear_cross_entropy(hidden.to(dtype), weight.to(dtype), labels, backend=target[1]))
    assert_matches(loss, hidden, weight, labels, scale=1024.0, tolerance=TOLERANCE[dtype])


def test_a_second_backward_gives_the_same_bits(target):
    hidden, weight, labels = problem(device=target[0])
    loss = linear_cross_entropy(hidden, weight, labels, backend=target[1])
    first = torch.autograd.grad(3 * loss, (hidden, weight), retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(3 * loss, (hidden, weight))))


def test_a_gradient_of_the_gradient_is_refused():
    hidden, weight, labels = problem()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(linear_cross_entropy(hidden, weight, labels), hidden, create_graph=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_activation_checkpointing(reentrant):
    hidden, weight, labels = problem()
    checkpoint(linear_cross_entropy, hidden, weight, labels, use_reentrant=reentrant).backward()
    wanted = torch.autograd.grad(linear_cross_entropy(hidden, weight, labels), (hidden, weight))
    assert all(map(torch.equal, (hidden.grad, weight.grad), wanted))


def test_compiles_whole_with_changing_tokens(target):
    torch._dynamo.reset()
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager")
    for T in (20, 35):
        inputs = problem(T=T, device=target[0])
        with torch.compiler.set_stance("default" if T == 20 else "fail_on_recompile"):
            assert_matches(compiled(*inputs, backend=target[1]), *inputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": [1.0]}, "hidden must be a plain tensor"),
        ({"hidden": torch.tensor(1.0)}, r"hidden must have shape \[H\]"),
        ({"hidden": torch.ones(20, 24, dtype=torch.int64)}, "hidden must have dtype"),
        ({"weight": torch.ones(24, 131)}, r"weight must have shape \[V, 24\], got \[24, 131\]"),
        ({"weight": torch.ones(0, 24)}, "weight must be non-empty"),
        ({"weight": torch.ones(131, 24).bfloat16()}, "weight must have dtype torch.float32"),
        ({"weight": torch.ones(131, 24, device="meta")}, "weight must be on cpu"),
        ({"labels": torch.zeros(19, dtype=torch.int64)}, r"labels must have shape \[20\], got \[19\]"),
        ({"labels": torch.zeros(20)}, "labels must have dtype"),
        ({"labels": torch.full((20,), 131)}, r"labels must be in \[0, 131\) or ignore_index \(-100\), got \[131"),
        ({"labels": torch.full((20,), -1)}, r"labels must be in \[0, 131\)"),
        ({"ignore_index": None}, "ignore_index must be an integer"),
        ({"reduction": "none"}, "reduction must be one of 'mean', 'sum'"),
        ({"backend": "hopper"}, "backend must be one of"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = dict(zip(("hidden", "weight", "labels"), problem(), strict=True))
    with pytest.raises(ValueError, match=message):
        linear_cross_entropy(**arguments | change)


@pytest.mark.parametrize("stray", [-1, 131, 2**32 + 1])
def test_a_stray_label_that_is_not_looked_for_gives_nan(target, stray, monkeypatch):
    monkeypatch.setattr(head_module, "_check_labels", lambda *_: None)  # as on a GPU
    hidden, weight, labels = problem(device=target[0])
    labels[0] = stray
    loss = linear_cross_entropy(hidden, weight, labels, backend=target[1])
    loss.backward()
    assert loss.isnan()
    assert weight.grad.isnan().all()
    assert hidden.grad.isnan().any(1).tolist() == [True] + [False] * 19


class TinyModel(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.embedding, self.body, self.head = nn.Embedding(37, 8), nn.Linear(8, 8), nn.Linear(8, 37, bias=False)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens, labels=None):
        hidden = self.body(self.embedding(tokens))
        return hidden if labels is None else linear_cross_entropy(hidden, self.head.weight, labels)


def sharded_gradient_errors():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    errors, mesh = {}, init_device_mesh("cpu", (2,))
    batches = torch.randint(37, (2, 2, 2, 10))  # micro-batch, rank, tokens or labels
    for tied in (False, True):
        for place in ("inside forward", "after forward", "after resharding"):
            model, whole = TinyModel(tied), TinyModel(tied)
            whole.load_state_dict(model.state_dict())
            fully_shard(model.body, mesh=mesh)
            fully_shard(model, mesh=mesh, reshard_after_forward=place == "after resharding")
            for batch in batches:
                tokens, labels = batch[dist.get_rank()]
                if place == "inside forward":
                    model(tokens, labels).backward()
                else:
                    linear_cross_entropy(model(tokens), model.head.weight, labels).backward()
                oracle_loss(whole(batch[:, 0]), whole.head.weight, batch[:, 1]).backward()
            for (name, got), want in zip(model.named_parameters(), whole.parameters(), strict=True):
                errors[tied, place, name] = relative_error(got.grad.full_tensor(), want.grad)
    return errors


def test_fsdp2_gives_the_mean_gradient_wherever_the_loss_is_called():
    for errors in run_ranks(sharded_gradient_errors, 2):
        assert len(errors) == 21
        assert {case: error for case, error in errors.items() if error > 1e-5} == {}


COMPILE = """
import torch
from moe_layer.kernels.runtime.launch import Gpu, dry_run
from moe_layer.kernels.loss import cross_entropy_
from moe_layer.kernels.runtime.offline import compile_for

for vendor, arch, V, scale in ("cuda", 90, 151936, 1.0), ("cuda", 80, 50257, None), ("hip", "gfx942", 151936, 1.0):
    gpu = Gpu("gpu", vendor, arch, 1, 2**16)
    logits = torch.empty(4, V + -V % 128, dtype=torch.bfloat16, device="meta")[:, :V]
    with dry_run(gpu) as launches:
        cross_entropy_(logits, torch.empty(4, dtype=torch.int64, device="meta"), -100, scale)
    code = compile_for(gpu, *launches).asm
    print("ld.global.v4" in code["ptx"] if vendor == "cuda" else "dwordx4" in code["amdgcn"])
"""


def test_the_kernel_compiles_with_wide_loads():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True)
    assert run.stdout.split() == ["True"] * 3, run.stderr


@pytest.mark.gpu
def test_a_real_vocabulary_in_several_chunks_without_a_host_wait(monkeypatch):
    monkeypatch.setattr(head_module, "CHUNK_BYTES", 2**27)
    hidden, weight, labels = problem(T=1000, H=128, V=151936, device="cuda", dtype=torch.bfloat16)
    linear_cross_entropy(hidden, weight, labels)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = linear_cross_entropy(hidden, weight, labels)
        torch.autograd.grad(loss, (hidden, weight), retain_graph=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_matches(loss, hidden, weight, labels)
