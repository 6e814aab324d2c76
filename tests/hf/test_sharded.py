"""Swapping, loading, upcycling and saving on several ranks."""

import threading

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from moe_layer import hf, parallelize
from moe_layer.hf.weights import loading
from tests.hf.tiny import FAMILIES, VARIANTS, assert_match, batch, build, gradients, greedy, step, whole
from tests.ranks import run_ranks


def _train_generate_and_save(variants, folder):
    results = {}
    for name in variants:
        family, changes = VARIANTS[name]
        if name in FAMILIES:
            model = hf.from_pretrained(folder / name / "in", ep_size=2).train()
        else:
            model = parallelize(hf.swap(build(family, **changes)), ep_size=2)
        results[name] = whole(step(model, batch(seed=dist.get_rank()))), greedy(model)
        hf.save_pretrained(model, folder / name / "out", max_shard_size="200KB")
    return results


one_worker = pytest.mark.xdist_group("at_ep_2")  # each worker would make the fixture again


@pytest.fixture(scope="module")
def at_ep_2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    for family in FAMILIES:
        build(family).save_pretrained(folder / family / "in")
    return folder, run_ranks(_train_generate_and_save, 2, list(VARIANTS), folder)


def expected(stock, world_size):
    """Each rank's logits and loss, with the gradient of the mean loss."""
    steps = [step(stock, batch(seed=rank)) for rank in range(world_size)]
    mean = {name: sum(result[name] for result in steps) / world_size for name in gradients(stock)}
    return [{**result, **mean} for result in steps]


@pytest.mark.parametrize("name", VARIANTS)
@one_worker
def test_every_family_matches_stock_at_ep_2(name, at_ep_2):
    folder, results = at_ep_2
    stock = build(VARIANTS[name][0], **VARIANTS[name][1])
    for result, want in zip(results, expected(stock, 2), strict=True):
        assert_match(result[name][0], want)
        assert torch.equal(result[name][1], greedy(stock))
    assert_match(AutoModelForCausalLM.from_pretrained(folder / name / "out").state_dict(), stock.state_dict(), 0)


def _load_and_save(folder):
    read, counts, lock = loading.WeightFiles.values, {}, threading.Lock()

    def counted(self, piece, box, **options):
        with lock:
            counts[ep_size] += box.volume * (".experts." in piece.key)
        return read(self, piece, box, **options)

    loading.WeightFiles.values = counted
    for family in ("mixtral", "gpt_oss"):
        for ep_size in (1, 2):
            counts[ep_size] = 0
            model = hf.from_pretrained(folder / family, ep_size=ep_size, activation_checkpointing=True)
            hf.save_pretrained(model, folder / f"{family}-{ep_size}")
    return counts


def test_four_ranks_read_a_quarter_each_even_of_two_experts(tmp_path):
    stocks = {family: build(family, num_local_experts=2) for family in ("mixtral", "gpt_oss")}
    for family, stock in stocks.items():
        stock.save_pretrained(tmp_path / family)
    quarter = sum(p.numel() for name, p in stocks["gpt_oss"].named_parameters() if ".experts." in name) // 4
    assert run_ranks(_load_and_save, 4, tmp_path) == [{1: quarter, 2: quarter}] * 4
    for family, stock in stocks.items():
        for ep_size in (1, 2):
            assert_match(hf.from_pretrained(tmp_path / f"{family}-{ep_size}").state_dict(), stock.state_dict(), 0)


def _upcycle(ep_size):
    dense = build("qwen2", tie_word_embeddings=True)
    torch.manual_seed(dist.get_rank() if ep_size else 7)
    return whole(hf.upcycle(dense, num_experts=8, top_k=2, slices=2, noise=0.1, ep_size=ep_size).state_dict())


def test_upcycling_gives_the_same_model_in_every_layout():
    for result in run_ranks(_upcycle, 2, 2):
        assert_match(result, _upcycle(None), 0)


def _bf16_with_an_fp32_router(folder):
    model = hf.from_pretrained(folder, ep_size=2, dtype=torch.bfloat16).train()
    return step(model, batch())["loss"].item(), model.model.layers[1].mlp.gate.e_score_correction_bias


def test_deepseek_trains_in_bf16_with_its_exact_selection_bias(tmp_path):
    stock = build("deepseek_v3")
    stock.save_pretrained(tmp_path)
    for loss, bias in run_ranks(_bf16_with_an_fp32_router, 2, tmp_path):
        assert loss == pytest.approx(stock(**batch()).loss.item(), rel=0.02)
        assert torch.equal(bias, stock.model.layers[1].mlp.gate.e_score_correction_bias)


def _save_onto_a_file(path):
    model = parallelize(hf.swap(build("qwen3_moe")), ep_size=2)
    with pytest.raises((FileExistsError, RuntimeError)) as caught:
        hf.save_pretrained(model, path)
    hf.save_pretrained(model, path.with_name("second-try"))
    return str(caught.value)


def test_a_failure_to_write_reaches_every_rank_and_leaves_them_in_step(tmp_path):
    (tmp_path / "file").touch()
    assert all("File exists" in message for message in run_ranks(_save_onto_a_file, 2, tmp_path / "file"))
    assert_match(hf.from_pretrained(tmp_path / "second-try").state_dict(), build("qwen3_moe").state_dict(), 0)
