"""Common steps of a fine-tuning script work on a sharded model, or one line names the remedy."""

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import DistillationConfig, DistillationTrainer

import moe_layer
from moe_layer import hf
from moe_layer.train.data import DataConfig, load_tokenizer
from tests.hf.architectures import tiny
from tests.hf.tiny import whole
from tests.ranks import run_ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, spread in (("student", 0.1), ("teacher", 0.3)):
        tiny("qwen3_moe", num_hidden_layers=1, vocab_size=264, initializer_range=spread).save_pretrained(folder / name)
    return folder


def resize(base):
    model = hf.from_pretrained(base, ep_size=2)
    assert model.resize_token_embeddings(260, pad_to_multiple_of=8) is model.get_input_embeddings()
    with pytest.raises(ValueError, match="from 264 to 272: load the model without ep_size"):
        model.resize_token_embeddings(272, mean_resizing=False)
    model = hf.from_pretrained(base)
    model.resize_token_embeddings(272, mean_resizing=False)
    return moe_layer.parallelize(model, ep_size=2)(torch.tensor([[271]])).logits.shape[-1]


def test_a_resize_is_refused_with_a_remedy_that_works(folder):
    assert run_ranks(resize, 2, folder / "student") == [272, 272]


def add_a_value_head(base):
    model = hf.from_pretrained(base, ep_size=2)
    model.value_head = torch.nn.Linear(4, 1)
    torch.optim.SGD(torch.nn.Linear(4, 1).parameters()).step()  # another model's is welcome
    for optimizer in (moe_layer.optim.AdamW(model), torch.optim.SGD(model.value_head.parameters())):
        with pytest.raises(ValueError, match=r"value_head\.weight is not sharded"):
            optimizer.step()


def test_a_module_that_came_after_sharding_does_not_train(folder):
    run_ranks(add_a_value_head, 2, folder / "student")


def distilled_weights(folder, sharded):
    student, teacher = (
        hf.from_pretrained(folder / name, ep_size=2)
        if name in sharded
        else AutoModelForCausalLM.from_pretrained(folder / name)
        for name in ("student", "teacher")
    )
    options = {"max_steps": 2, "per_device_train_batch_size": 1, "max_completion_length": 3, "top_k": 1}
    options |= {"optim": "sgd", "learning_rate": 0.1, "bf16": False, "use_cpu": True, "save_strategy": "no"}
    prompts = Dataset.from_list([{"prompt": text} for text in ("one", "and two", "three", "four")])
    tokenizer = load_tokenizer(DataConfig(tokenizer="bytes"))
    config = DistillationConfig(folder / "out", report_to=[], **options)
    DistillationTrainer(student, teacher, config, train_dataset=prompts, processing_class=tokenizer).train()
    return whole(student.state_dict())


@pytest.mark.slow
def test_distillation_from_a_sharded_teacher_gives_the_stock_student(folder):
    want, _ = run_ranks(distilled_weights, 2, folder, ())
    start = AutoModelForCausalLM.from_pretrained(folder / "student").state_dict()
    assert (want["lm_head.weight"] - start["lm_head.weight"]).abs().max() > 1e-3
    for sharded in (["teacher"], ["student", "teacher"]):
        torch.testing.assert_close(run_ranks(distilled_weights, 2, folder, sharded)[0], want, rtol=0, atol=1e-5)
