"""What transformers keeps in fp32 stays so while it trains in 16 bits. transformers' own loader says what that is."""

import copy

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.tensor import DTensor

import moe_layer
from moe_layer import Step, hf
from moe_layer.cli import main
from moe_layer.nn.blocks import find_blocks
from moe_layer.ops.logits import bf16_terms, router_logits
from moe_layer.parallel import global_state_dict
from moe_layer.parallel.fp32_unit import gather_for_method
from moe_layer.step.layers import layers_of
from moe_layer.train.data import DataConfig, load_tokenizer
from tests.hf.architectures import installed, tiny
from tests.hf.fast.test_layer_graphs import LENGTHS, batch_on, set_up
from tests.hf.test_architectures import UNSUPPORTED, step
from tests.hf.tiny import batch, gradients, whole
from tests.oracle import relative_error
from tests.parallel.harness import deepspeed_config, needs_deepspeed
from tests.ranks import run_ranks
from tests.tiers import slow_but
from tests.train.jobs import Job

IN_BF16 = {"dtype": torch.bfloat16, "attn_implementation": "eager"}
WITH_MASTERS = IN_BF16 | {"dtype": torch.float32, "compute_dtype": torch.bfloat16}


def publish(architecture, folder, **changes):
    """Stores a model in fp32, and returns those of its parameters that transformers does not round in bf16."""
    stock = tiny(architecture, **changes)
    for parameter in stock.parameters():
        parameter.data += 1e-3 * torch.rand_like(parameter)
    stock.save_pretrained(folder)
    loaded = type(stock).from_pretrained(folder, **IN_BF16)
    return {key: each.detach() for key, each in loaded.named_parameters() if each.dtype == torch.float32}


def watching(model, keys):
    """A dict that gains the values with which each of these parameters is used."""
    seen, names = {}, {module: name for name, module in model.named_modules()}

    def note(module, args):
        found = module.named_parameters(names[module])
        seen.update({key: each.detach().clone() for key, each in found if key in keys})

    for module in (model, *find_blocks(model), *(each for each in names if names[each].endswith("expert_norm"))):
        module.register_forward_pre_hook(note)
    return seen


def errors_of(got, want):
    return {key: relative_error(got[key], want[key]) for key in want}


def sharded_passes(folder, exact, ep):
    want = step(hf.from_pretrained(folder, **IN_BF16))
    want = {key: want[key] for key in ("logits", *exact) if key in want and want[key].norm() > 1e-6}
    for options in (IN_BF16, WITH_MASTERS):
        model = hf.from_pretrained(folder, ep_size=ep, **options)
        seen = watching(model, exact)
        got = step(model)
        for key, values in exact.items():
            own = values.chunk(ep)[dist.get_rank() % ep] if ".experts." in key else values
            torch.testing.assert_close(seen[key], own, rtol=0, atol=0)
        assert {got[key].dtype for key in want.keys() - {"logits"}} <= {torch.float32}
        assert relative_error(*(torch.cat([each[key].flatten() for key in want]) for each in (got, want))) < 0.05
        assert all(0.5 < got[key].norm() / want[key].norm() < 1.5 for key in want if want[key].numel() > 16)


@pytest.mark.parametrize(
    "architecture", slow_but([name for name in installed() if name not in UNSUPPORTED], "ernie4_5_moe")
)
def test_a_sharded_model_computes_with_them_unrounded(architecture, tmp_path):
    if not (exact := publish(architecture, tmp_path)):
        pytest.skip("transformers keeps none of its parameters in fp32")
    for ranks, ep in [(2, 2), (2, 1), (4, 2)] if architecture == "ergo" else [(2, 2)]:  # its experts have a norm each
        run_ranks(sharded_passes, ranks, tmp_path, exact, ep)


def trained_in_any_order(folder, exact):
    """Each rank has its own batch. The reference is one process that takes both."""

    def passes(model, seeds):
        for seed in seeds:
            first, second = (model(**batch(seed=seed + shift)).loss for shift in (0, 2))
            with torch.no_grad():
                model(**batch())
            (first / len(seeds)).backward()
            (second / len(seeds)).backward()
        return whole({key: grad for key, grad in gradients(model).items() if key in exact})

    model = hf.from_pretrained(folder, ep_size=2, activation_checkpointing=True, **IN_BF16).train()
    got, want = passes(model, [dist.get_rank()]), passes(hf.from_pretrained(folder, **IN_BF16).train(), [0, 1])
    assert max(errors_of(got, want).values()) < 0.05
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    hf.save_pretrained(model, folder / "out")
    return {key: exact[key] - 1e-3 * grad for key, grad in got.items()}


def test_they_train_in_any_order_of_passes_and_are_saved_unrounded(tmp_path):
    exact = publish("ernie4_5_moe", tmp_path, num_hidden_layers=2)
    want = run_ranks(trained_in_any_order, 2, tmp_path, exact)[0]
    saved = hf.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close({key: saved[key] for key in want}, want, rtol=0, atol=1e-7)


def generate_through_peft(folder):
    def adapted():
        config = LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
        model = get_peft_model(hf.from_pretrained(folder, **IN_BF16), config)
        model.get_base_model().model.layers[1].mlp.gate.weight.requires_grad_()
        model.get_base_model().model.norm.requires_grad_()
        return model

    gather_for_method(sharded := moe_layer.parallelize(adapted(), ep_size=2), "generate")
    prompt = {"input_ids": batch()["input_ids"][:1], "max_new_tokens": 2, "do_sample": False}
    assert sharded.generate(**prompt).equal(adapted().generate(**prompt))


@pytest.mark.slow
def test_another_method_than_forward_gathers_them(tmp_path):
    publish("ernie4_5_moe", tmp_path, num_hidden_layers=2)
    run_ranks(generate_through_peft, 2, tmp_path)


JOBS = {
    "adamw": ("parallel.rebalance_every=1", "train.reduce_once=true", 'train.samples=["a"]', "train.eval_every=2"),
    "muon": ("optimizer.name=muon", "optimizer.precision=lean", "optimizer.offload=true", "train.recompute=all"),
    "frozen routers": ('train.freeze=["routers"]',),
    "adapted routers": ("lora.rank=2", 'lora.modules=["router"]'),
    "split sequences": ("parallel.cp=2",),
    "deepspeed": ("engine=deepspeed", "parallel.rebalance_every=1"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", JOBS)
def test_a_job_in_bf16_trains_resumes_and_exports_them(kind, tmp_path):
    exact = publish("glm4_moe", tmp_path / "base", num_hidden_layers=2, vocab_size=264)
    load_tokenizer(DataConfig(tokenizer="bytes")).save_pretrained(tmp_path / "base")
    settings = ("train.precision=bf16", "parallel.ep=2", "optimizer.lr=1e-6", *JOBS[kind])
    jobs = [Job(tmp_path / name, *settings, model=[f"model={tmp_path / 'base'}"]) for name in ("whole", "parts")]
    for job, steps in ((jobs[0], 3), (jobs[1], 1), (jobs[1], 3)):
        job.run(f"train.steps={steps}", ranks=2)
    assert jobs[1].metric("loss") == pytest.approx(jobs[0].metric("loss"), rel=1e-3)
    assert main(["export", str(jobs[1].folder), str(tmp_path / "out")]) == 0
    saved = hf.from_pretrained(tmp_path / "out", **IN_BF16).state_dict()
    for key, values in exact.items():  # bf16 would round them by 1e-4
        assert (0 < (saved[key] - values).abs().max() < 1e-5) != (kind == "frozen routers" and saved[key].equal(values))


def replayed_steps(folder, exact, device, is_steady):
    """Steady batches replay as one graph on a GPU, and the others layer by layer."""
    machine = set_up(device)
    fast, eager = (
        hf.from_pretrained(folder, ep_size=2, device=device, dispatch="fixed", **WITH_MASTERS).train() for _ in range(2)
    )
    passes = Step(hf.optimize(fast, "experts", compile=True), lambda model, batch: model(**batch).loss)
    for lengths in LENGTHS[:4]:
        inputs = batch_on(device, (64, 64) if is_steady else lengths[:: 1 - 2 * dist.get_rank()])
        machine.events.clear()
        if is_steady:
            passes([inputs])
        else:
            fast(**inputs).loss.backward()
        eager(**inputs).loss.backward()
        got, want = (whole({k: v for k, v in gradients(model).items() if k in exact}) for model in (fast, eager))
        assert want
        assert max(errors_of(got, want).values()) < 0.2, errors_of(got, want)
        for model in (fast, eager):  # a graph that read the earlier weights would choose other experts
            for key in exact:
                model.get_parameter(key).detach().neg_()
            model.zero_grad()
    passes.release()
    assert "replay" in machine.events
    # FSDP2 frees a gathered copy, and a graph must not read it in place, although the allocator may hide that.
    assert all(isinstance(each, DTensor) for each in layers_of(fast)._stored if each.requires_grad)


@pytest.mark.parametrize(
    ("device", "is_steady"),
    [
        pytest.param("cpu", False, marks=pytest.mark.slow),
        *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in (False, True)),
    ],
)
def test_graphs_follow_them(device, is_steady, tmp_path):
    exact = publish("ernie4_5_moe", tmp_path, num_hidden_layers=2, moe_k=8)  # rounding cannot change the choice
    run_ranks(replayed_steps, 2, tmp_path, exact, device, is_steady, device=device)


def under_deepspeed(folder, exact, config):
    def start():
        model = hf.from_pretrained(folder, attn_implementation="eager").train()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        return moe_layer.deepspeed.initialize(model, config=copy.deepcopy(config), ep_size=2, optimizer=optimizer)[0]

    def train(engine):
        seen = watching(engine.module, exact)
        engine.backward(engine(**batch(seed=dist.get_rank())).loss)
        engine.step()
        return dict(seen)

    def values(engine):
        return {key: value.clone() for key, value in global_state_dict(engine.module).items() if key in exact}

    engine, plain = start(), hf.from_pretrained(folder, **IN_BF16).train()
    torch.testing.assert_close(train(engine), exact, rtol=0, atol=0)
    (sum(plain(**batch(seed=seed)).loss for seed in range(2)) / 2).backward()
    after, want = values(engine), {key: -1e-3 * grad for key, grad in gradients(plain).items() if key in exact}
    assert max(errors_of({key: after[key] - exact[key] for key in want}, want).values()) < 0.05
    engine.save_checkpoint(folder / "checkpoint")
    torch.testing.assert_close(train(engine), after, rtol=0, atol=0)
    for options in ({}, {"load_module_only": True}):
        resumed = start()
        resumed.load_checkpoint(folder / "checkpoint", **options)
        torch.testing.assert_close(train(resumed), after, rtol=0, atol=0)
        torch.testing.assert_close(values(resumed), values(engine), rtol=0, atol=1e-6)


ZERO = {
    "stage 1": deepspeed_config(1),
    "stage 2": deepspeed_config(2),
    "fp32 accumulation": deepspeed_config(1) | {"data_types": {"grad_accum_dtype": "fp32"}},
    "offload": deepspeed_config(2)
    | {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}, "zero_force_ds_cpu_optimizer": False},
}


@needs_deepspeed
@pytest.mark.slow
@pytest.mark.parametrize("zero", ZERO)
def test_deepspeed_trains_and_resumes_them_unrounded(zero, tmp_path):
    exact = publish("ernie4_5_moe", tmp_path, num_hidden_layers=2)
    run_ranks(under_deepspeed, 2, tmp_path, exact, ZERO[zero] | {"bf16": {"enabled": True}, "gradient_clipping": 0})


@needs_deepspeed
def test_deepspeed_without_master_weights_is_refused():
    with pytest.raises(ValueError, match=r"stage 0 would round .*gate\.weight.*use stage 1"):
        moe_layer.deepspeed.initialize(
            hf.swap(tiny("ernie4_5_moe")), config={"bf16": {"enabled": True}, "gradient_clipping": 0}
        )


def test_three_bf16_terms_hold_an_fp32_weight_exactly():
    weight = torch.randn(64, 64) * torch.logspace(-20, 20, 64)
    assert bf16_terms(weight).double().sum(0).equal(weight.double())


@pytest.mark.gpu
@pytest.mark.parametrize("compiles", [False, True])
def test_an_fp32_router_is_as_exact_on_tensor_cores(compiles):
    x = torch.randn(300, 512, device="cuda").bfloat16().requires_grad_()
    weight = torch.randn(64, 512, device="cuda", requires_grad=True)
    got = (torch.compile(router_logits, fullgraph=True) if compiles else router_logits)(x, weight, None)
    want, grad = x.double() @ weight.double().T, torch.randn_like(got)
    assert relative_error(got, want) < 1e-5
    for ours, exact in zip(*(torch.autograd.grad(each, (x, weight), grad) for each in (got, want)), strict=True):
        assert relative_error(ours, exact) < 1e-2
