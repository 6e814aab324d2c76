"""A sharded vision-language model gets the gradients of one process, whichever ranks have images."""

import pytest
import torch
import torch.distributed as dist

from moe_layer import hf
from tests.hf.architectures import VOCAB, installed, tiny
from tests.hf.test_architectures import assert_match
from tests.hf.tiny import gradients, whole
from tests.ranks import run_ranks
from tests.tiers import slow_but

IMAGE = 3  # the token that stands for one


def text():
    return {"input_ids": torch.randint(IMAGE + 1, VOCAB, (1, 9), generator=torch.Generator().manual_seed(0))}


def with_an_image(config):
    """One image that is merged into one token."""
    inputs, vision = text(), config.vision_config
    inputs["input_ids"][0, 2] = IMAGE
    types, generator = (inputs["input_ids"] == IMAGE).int(), torch.Generator().manual_seed(1)
    side, frames = vision.spatial_merge_size, getattr(vision, "temporal_patch_size", 1)
    pixels = torch.randn(side**2, 3 * frames * vision.patch_size**2, generator=generator)
    inputs |= {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, side, side]]), "mm_token_type_ids": types}
    return inputs | ({"moe_mm_token_type_ids": types} if config.model_type == "ernie4_5_vl_moe" else {})


def loss_of(model, inputs):
    return model(**inputs, use_cache=False).logits.square().mean()


def on_two_ranks(folder, optimized):
    model, found = hf.from_pretrained(folder, ep_size=2, attn_implementation="eager").train(), []
    model = hf.optimize(model) if optimized else model
    for inputs in (with_an_image(model.config) if dist.get_rank() == 1 else text(), text()):
        model.zero_grad()
        loss_of(model, inputs).backward()
        found.append(whole(gradients(model)))
    return found


FAMILIES = [name for name in ("qwen3_5_moe", "qwen3_vl_moe", "glm4v_moe", "ernie4_5_vl_moe") if name in installed()]


@pytest.mark.parametrize(
    ("architecture", "optimized"),
    slow_but([*((name, False) for name in FAMILIES), ("qwen3_5_moe", True)], ("qwen3_vl_moe", False)),
)
def test_an_image_on_one_rank_and_then_on_none(architecture, optimized, tmp_path):
    stock = tiny(architecture).train()
    stock.config.image_token_id = IMAGE
    stock.save_pretrained(tmp_path)
    on_one, on_none = run_ranks(on_two_ranks, 2, tmp_path, optimized, timeout=60)[0]

    loss_of(stock, text()).backward()
    assert on_none.keys() == gradients(stock).keys()
    assert_match(on_none, gradients(stock))
    loss_of(stock, with_an_image(stock.config)).backward()
    assert gradients(stock).keys() > on_none.keys()
    assert_match(on_one, {key: total / 2 for key, total in gradients(stock).items()})
