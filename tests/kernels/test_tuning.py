"""Tile rules, the search space, tuning files and `moe-layer tune`."""

import itertools
import json

import pytest
import torch

pytest.importorskip("triton")

from moe_layer import cli, fused_experts
from moe_layer.bench.tune import parse_ranges
from moe_layer.core.backends import triton_release
from moe_layer.kernels.gemm import runner, tiles, tuning_space, tuning_store
from moe_layer.kernels.gemm.plan import Shape, Tile
from moe_layer.kernels.runtime.launch import gpu_of
from tests.cases import assert_matches_oracle, every_kernel, make_inputs, on_gpu
from tests.kernels.compile_cases import GPUS

H100 = GPUS["sm_90"]
SHAPE = Shape("linear", torch.bfloat16, 768, 2048, False, 0)
TILE = Tile(64, 128, 64, 4, 3, "persistent", False, 2)
KINDS = ("linear", "activate", "activation_grad", "weight_grad")


def forget_tiles():
    tiles.choose_tile.cache_clear()
    tiles._tuned.cache_clear()


def use_where_legal(tile, monkeypatch):
    def choose(backend, shape, gpu):
        mine = tile._replace(tma=tile.tma and shape.gathered)
        return mine if tuning_space.is_legal(backend, mine, shape, H100) else tiles.default_tile(backend, shape, gpu)

    monkeypatch.setattr(runner, "choose_tile", choose)


@pytest.fixture(autouse=True)
def _own_tuning_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_LAYER_TUNING_DIR", str(tmp_path))
    forget_tiles()
    yield
    forget_tiles()


@pytest.mark.parametrize(("gpu", "backend"), [*((gpu, "triton") for gpu in GPUS), ("sm_90", "hopper")])
def test_every_default_tile_is_legal(gpu, backend):
    dtypes = [torch.bfloat16] if backend == "hopper" else [torch.bfloat16, torch.float32]
    widths = (1, 33, 256, 768, 2880, 16384)
    for shape in itertools.product(KINDS, dtypes, widths, widths, (False, True), (32, 256, 0)):
        tile = tiles.default_tile(backend, Shape(*shape), GPUS[gpu])
        assert tuning_space.is_legal(backend, tile, Shape(*shape), GPUS[gpu]), (shape, tile)


@pytest.mark.parametrize("backend", ["triton", "hopper"])
def test_candidates_keep_to_the_ranges_and_cover_the_schedules(backend):
    found = tuning_space.candidates(
        backend, SHAPE, [1000] * 8, H100, tuning_space.Ranges(stages=(3,), block_n=(128,)), 6
    )
    assert {(tile.stages, tile.block_n) for tile in found} == {(3, 128)}
    assert len({tile.schedule for tile in found}) == {"triton": 3, "hopper": 2}[backend]


def test_the_cost_model_prefers_tall_tiles_only_for_tall_groups():
    def best_height(rows):
        return tuning_space.candidates("triton", SHAPE, [rows] * 128, H100, tuning_space.Ranges(), 1)[0].block_m

    assert best_height(20) == 64 < best_height(4096)


def test_ranges_are_set_for_all_passes_or_for_one():
    ranges = parse_ranges(["stages=3,4", "dw.tma=false", "forward.schedule=flat"])
    assert ranges["dx"] == tuning_space.Ranges(stages=(3, 4))
    assert ranges["dw"] == tuning_space.Ranges(stages=(3, 4), tma=(False,))
    assert ranges["forward"] == tuning_space.Ranges(stages=(3, 4), schedule=("flat",))


@pytest.mark.parametrize("setting", ["stage=3", "up.stages=3", "stages=", "stages=0", "tma=1", "schedule=fast"])
def test_a_bad_range_is_refused(setting):
    with pytest.raises(ValueError, match="must be"):
        parse_ranges([setting])


def test_saving_adds_to_the_file_that_later_runs_read():
    other = SHAPE._replace(load=32)
    tuning_store.save(H100, {("triton", SHAPE): TILE})
    tuning_store.save(H100, {("triton", other): TILE._replace(band=4)})
    assert tiles.choose_tile("triton", SHAPE, H100) == TILE
    assert tiles.choose_tile("triton", other, H100).band == 4
    assert tiles.choose_tile("hopper", SHAPE, H100) == tiles.default_tile("hopper", SHAPE, H100)
    assert tiles.choose_tile("triton", SHAPE, GPUS["sm_80"]) != TILE


def test_format_version_1_opens():
    shape = {"kind": "linear", "dtype": "bfloat16", "a_width": 768, "columns": 2048, "gathered": False, "load": 0}
    tile = {"block_m": 64, "block_n": 128, "block_k": 64, "warps": 4, "stages": 3}
    tile |= {"schedule": "persistent", "tma": False, "band": 2}
    document = {"format_version": 1, "card": "H100", "triton": triton_release()}
    document["tiles"] = [{"backend": "triton", "shape": shape, "tile": tile}]
    tuning_store.path_for(H100).write_text(json.dumps(document))
    assert tuning_store.load(H100) == {("triton", SHAPE): TILE}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        lambda text: text.replace('"format_version": 1', '"format_version": 99'),
        lambda text: text.replace('"triton": "', '"triton": "0'),
        lambda text: text.replace('"block_n": 128', '"block_n": 100'),
        lambda text: text.replace('"stages": 3', '"stages": 30'),
        lambda text: text.replace('"band": 2', '"band": 2.5'),
    ],
)
def test_a_damaged_or_stale_file_is_ignored_with_a_warning_and_kept(damage):
    path = tuning_store.save(H100, {("triton", SHAPE): TILE})
    damaged = damage(path.read_text())
    path.write_text(damaged)
    with pytest.warns(UserWarning, match="moe_layer ignores .*h100.json"):
        assert tiles.choose_tile("triton", SHAPE, H100) == tiles.default_tile("triton", SHAPE, H100)
    tuning_store.save(H100, {})
    assert path.with_suffix(".json.old").read_text() == damaged


@every_kernel
@pytest.mark.parametrize("variant", range(4))
def test_other_schedules_and_tile_orders_are_right(target, variant, monkeypatch):
    on_cpu = target.device == "cpu"
    gpu = gpu_of(torch.empty(0, device=target.device).device)._replace(xcds=8 if variant == 2 else 1, sms=5)
    monkeypatch.setattr(runner, "gpu_of", lambda device: gpu)
    if target.backend == "hopper":
        blocks = [(128, 128, "pingpong"), (64, 256, "pingpong"), (256, 128, "cooperative"), (128, 128, "cooperative")]
        use_where_legal(Tile(*blocks[variant][:2], 64, 4, 3, blocks[variant][2], variant == 3, 2), monkeypatch)
    else:
        schedule, tma = ("persistent", "flat", "grid", "grid")[variant], variant % 2 == 1 and (on_cpu or gpu.has_tma)
        tile = Tile(32 if on_cpu else 64, 64, 32, 4, 3, schedule, tma, 2)
        monkeypatch.setattr(runner, "choose_tile", lambda *key: tile)
    T, H, I = (100, 72, 40) if on_cpu else (900, 328, 200)
    ids = torch.multinomial(torch.tensor([8.0, 0, 1, 3]), 2 * T, replacement=True).view(T, 2)
    assert_matches_oracle(
        target, make_inputs(target, T, H, I, ids=ids, transposed=variant == 3, interleaved=variant == 3)
    )


@on_gpu
def test_tuning_leaves_a_run_in_progress_alone_and_is_used_afterwards(target, capsys):
    inputs = make_inputs(target, 1024, 256, 128, 8, 2)
    before = {name: value.detach().clone() for name, value in inputs.items()}
    fused_experts(**inputs, backend=target.backend).sum().backward()
    accumulated = inputs["down_proj"].grad.clone()

    assert cli.main(["tune", "1024x256x128x8x2", "--backend", target.backend, "--candidates", "2"]) == 0
    assert "left out" not in capsys.readouterr().out
    assert len(tuning_store.load(gpu_of(inputs["x"].device))) >= 5
    assert torch.equal(inputs["down_proj"].grad, accumulated)
    assert all(torch.equal(inputs[name], value) for name, value in before.items())
    forget_tiles()
    assert_matches_oracle(target, inputs)
