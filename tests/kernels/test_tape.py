"""A call that is played from its tape gives the very results of one that is not."""

import ctypes
import dataclasses
import functools
import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from moe_layer import fused_experts
from moe_layer.core.types import Adapter
from tests.cases import Target, assert_close, make_inputs, needs_hopper, needs_interpreter, on_gpu, output_and_gradients
from tests.ops.test_fused_experts import VARIANTS

pytest.importorskip("triton")

from moe_layer.bench.timing import peak_memory
from moe_layer.kernels.gemm import runner
from moe_layer.kernels.runtime import relaunch, tape, taped

INTERPRETED = Target("triton", "cpu", torch.float16)
KINDS = VARIANTS | {"adapter": {"rank": 4, "transposed": True}}
SMALL = (9, 16, 16, 2)


def layout_of(value):
    """What `with_tensors` needs to know of a launch's argument."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if hasattr(value, "block_shape"):
        return layout_of(value.base)
    return (type(value), [layout_of(item) for item in value]) if isinstance(value, tuple) else None


def with_tensors(value, layout):
    if layout is None:
        return value
    if hasattr(value, "block_shape"):
        return dataclasses.replace(value, base=with_tensors(value.base.data_ptr(), layout))
    if isinstance(value, tuple):
        items = list(map(with_tensors, value, layout[1]))
        return getattr(layout[0], "_make", tuple)(items)
    shape, strides, dtype = layout
    length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (length * dtype.itemsize)).from_address(value)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


@pytest.fixture
def interpreted_launcher(monkeypatch):
    """Stands in for a compiled kernel: the interpreter, on tensors made from the addresses that it is given."""

    def call(kernel, grid, gpu, arguments, options):
        with _disable_current_modes():  # the interpreter copies its tensors
            kernel[grid](*arguments, **options)
        return kernel, layout_of(arguments), options

    def bind(compiled, grid, stream, arguments):
        kernel, layout, options = compiled
        return lambda: kernel[grid](*with_tensors(arguments, layout), **options)

    monkeypatch.setattr(relaunch, "call", call)
    monkeypatch.setattr(relaunch, "bind", bind)
    monkeypatch.setattr(relaunch, "current_stream", lambda gpu: 0)


@pytest.fixture
def plays(monkeypatch):
    """The tapes that get played. A call is recorded at once."""
    played, play = [], tape.Tape.play
    monkeypatch.setattr(tape.Tape, "play", lambda self, inputs: played.append(self) or play(self, inputs))
    monkeypatch.setattr(taped, "RECORDED_CALL", 1)
    return played


class OpNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        self.names.append(op.name())
        return op(*arguments, **options or {})


def step(target, inputs, dy=None):
    dy = torch.randn_like(inputs["x"]) if dy is None else dy
    return output_and_gradients(fused_experts, inputs | {"backend": target.backend}, dy)


def assert_same_without_tapes(target, inputs):
    dy = torch.randn_like(inputs["x"])
    got = step(target, inputs, dy)
    taped.history_of.cache_clear()
    assert_close(got, step(target, inputs, dy), 0)


def inputs_for(target, variant, *sizes):
    options = dict(KINDS[variant])
    rank = options.pop("rank", 0)
    inputs = make_inputs(target, *sizes, **options)
    if rank:
        E, width, H = inputs["gate_up_proj"].mT.shape
        shapes = ((rank, H), (width, rank), (rank, width // 2), (H, rank))
        inputs["adapter"] = Adapter(*(torch.randn(E, *shape).to(inputs["x"].detach()) / 8 for shape in shapes))
    return inputs


def assert_a_tape_changes_nothing(target, plays, variant, *sizes):
    recorded, played = (inputs_for(target, variant, *sizes) for _ in range(2))
    step(target, recorded)
    assert_same_without_tapes(target, played)
    assert len(plays) == 2


@pytest.mark.gpu
@on_gpu
class TestOnTheGpu:
    @pytest.mark.parametrize("variant", KINDS)
    def test_variants(self, target, variant, plays):
        assert_a_tape_changes_nothing(target, plays, variant)

    @pytest.mark.parametrize("warm_up_steps", [1, 2], ids=["recorded in the capture", "played in the capture"])
    def test_in_a_graph_and_on_new_values_at_the_same_addresses(self, target, warm_up_steps, plays, monkeypatch):
        monkeypatch.setattr(taped, "RECORDED_CALL", 2)
        inputs = make_inputs(target)
        dy = torch.randn_like(inputs["x"])
        for _ in range(warm_up_steps):
            step(target, inputs, dy)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = step(target, inputs, dy)
        step(target, inputs, dy)
        inputs["expert_ids"].random_(-1, 4)
        graph.replay()
        again = step(target, inputs, dy)
        assert len(plays) == 2 * (warm_up_steps + 1)
        taped.history_of.cache_clear()
        want = step(target, inputs, dy)
        assert_close(captured, want, 0)
        assert_close(again, want, 0)

    def test_as_a_compiled_op(self, target, plays):
        compiled = torch.compile(fused_experts, fullgraph=True)
        for _ in range(3):
            inputs = make_inputs(target) | {"backend": target.backend}
            dy = torch.randn_like(inputs["x"])
            got = output_and_gradients(compiled, inputs, dy)
        assert len(plays) >= 2
        taped.history_of.cache_clear()
        assert_close(got, step(target, inputs, dy), 0)

    def test_buffers_are_freed_as_early(self, target, plays):
        inputs, device = make_inputs(target, 4096), torch.device("cuda", 0)
        recorded, played = (peak_memory(lambda: step(target, inputs), device) for _ in range(2))
        assert played <= recorded
        assert len(plays) == 2


@pytest.mark.gpu
@needs_hopper
def test_fp8(plays):
    target = Target("hopper", "cuda", torch.bfloat16)
    recorded, played = (make_inputs(target, fp8=True) for _ in range(2))
    step(target, recorded)
    assert_same_without_tapes(target, played)
    assert len(plays) == 2


@needs_interpreter
@pytest.mark.usefixtures("interpreted_launcher")
class TestInTheInterpreter:
    @pytest.mark.parametrize("variant", KINDS)
    def test_variants(self, variant, plays):
        assert_a_tape_changes_nothing(INTERPRETED, plays, variant, *SMALL)

    def test_descriptors(self, plays, monkeypatch):
        choose = runner.choose_tile
        monkeypatch.setattr(runner, "choose_tile", lambda *key: choose(*key)._replace(tma=True))
        assert_a_tape_changes_nothing(INTERPRETED, plays, "plain", *SMALL)

    @pytest.mark.parametrize(
        "change",
        [
            lambda inputs: inputs | {"down_proj": inputs["down_proj"].mT.contiguous().mT},
            lambda inputs: inputs | {"x": torch.cat([inputs["x"][0, :1], inputs["x"].flatten()])[1:].view(-1, 16)},
            lambda inputs: inputs | {"expert_ids": inputs["expert_ids"].int()},
            lambda inputs: inputs | {name: inputs[name][:-1] for name in ("x", "weights", "expert_ids")},
            lambda inputs: inputs | {"activation": "geglu"},
            lambda inputs: inputs | {"gate_up_proj": inputs["gate_up_proj"].detach()},
        ],
        ids=["strides", "alignment", "dtype", "tokens", "options", "gradients"],
    )
    def test_another_kind_of_call_has_another_tape(self, change, plays):
        inputs = make_inputs(INTERPRETED, *SMALL)
        step(INTERPRETED, inputs)
        assert_same_without_tapes(INTERPRETED, change(inputs))
        assert len(plays) < 2

    def test_inputs_that_overlap_are_not_recorded(self, plays):
        inputs = make_inputs(INTERPRETED, *SMALL)
        step(INTERPRETED, inputs, dy=inputs["x"].detach())
        assert_same_without_tapes(INTERPRETED, inputs)
        assert len(plays) == 1

    def test_a_tape_keeps_no_tensor(self, plays):
        inputs = make_inputs(INTERPRETED, *SMALL)
        results = [*step(INTERPRETED, inputs).values(), *step(INTERPRETED, inputs).values()]
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in (*results, *inputs.values())]
        del inputs, results
        gc.collect()
        assert len(plays) == 2
        assert not any(storage() is not None for storage in storages)

    def test_a_dispatch_mode_sees_the_op_whole_whether_it_is_recorded_or_played(self, plays):
        inputs, seen = make_inputs(INTERPRETED, *SMALL), []
        for _ in range(2):
            with OpNames() as mode:
                step(INTERPRETED, inputs)
            seen.append(mode.names)
        assert len(plays) == 2
        assert seen[0] == seen[1]
        assert [name for name in seen[0] if "moe_layer" in name] == [
            "moe_layer::experts",
            "moe_layer::experts_backward",
        ]

    def test_selective_checkpointing_keeps_the_op_instead_of_running_it_again(self, plays):
        inputs = make_inputs(INTERPRETED, *SMALL) | {"backend": INTERPRETED.backend}
        dy = torch.randn_like(inputs["x"])
        want = output_and_gradients(fused_experts, inputs, dy)
        policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.moe_layer.experts.default])
        checkpointed = functools.partial(checkpoint, fused_experts, use_reentrant=False, context_fn=policy)
        assert_close(output_and_gradients(checkpointed, inputs, dy), want, 0)
        assert len(plays) == 2  # one forward and one backward

    def test_only_a_call_that_keeps_coming_back_is_recorded(self, monkeypatch):
        recorded = []
        monkeypatch.setattr(taped, "record", lambda call, inputs: recorded.append(len(inputs[0])) or (call(), None))
        for size in [*range(1, 300), *range(1, 300), *[500] * 10]:
            taped.taped(torch.frexp, [torch.ones(size)], ())
        assert recorded == [500]
