"""`train.samples`: what the model writes for a few prompts, at each evaluation."""

from typing import Any

import torch

from moe_layer.core.assignments import assigned
from moe_layer.train.data import Data
from moe_layer.train.launch.world import World
from moe_layer.train.monitor.metrics_file import Sample
from moe_layer.train.settings.config import TrainConfig


class Sampler:
    """Decodes greedily, so that the samples of two steps differ only by what was learnt, and no random state moves."""

    def __init__(self, train: TrainConfig, data: Data, model: Any, world: World) -> None:
        self._prompts, self._new_tokens = train.samples, train.sample_tokens
        self._model, self._tokenizer, self._is_shared = model, data.tokenizer, world.size > 1
        self._pad_id = data.tokenizer.eos_token_id or 0
        prompts = [data.prompt_ids(prompt) for prompt in train.samples]
        width = max(map(len, prompts))
        ids = [[self._pad_id] * (width - len(prompt)) + prompt for prompt in prompts]
        masks = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        self._ids, self._mask = torch.tensor(ids, device=world.device), torch.tensor(masks, device=world.device)

    def __call__(self) -> list[Sample]:
        """Call it on every rank. All generate from the same prompts, since each holds only some of the weights."""
        model = self._model
        settings: list[tuple[Any, str, Any]] = [(module, "training", False) for module in model.modules()]
        if hasattr(config := model.config.get_text_config(), "output_router_logits"):
            settings.append((config, "output_router_logits", False))  # the stock balancing loss fails on a cache
        with assigned(settings):
            generated = model.generate(
                input_ids=self._ids,
                attention_mask=self._mask,
                max_new_tokens=self._new_tokens,
                pad_token_id=self._pad_id,
                use_cache=True,
                synced_gpus=self._is_shared,
                **{"do_sample": False, "num_beams": 1, "temperature": None, "top_k": None, "top_p": None},
            )
        stops = model.generation_config.eos_token_id
        stops = stops if isinstance(stops, list) else [stops]
        samples = []
        for prompt, ids in zip(self._prompts, generated[:, self._ids.shape[1] :].tolist(), strict=True):
            end = next((place + 1 for place, id in enumerate(ids) if id in stops), len(ids))
            samples.append(Sample(prompt, self._tokenizer.decode(ids[:end])))
        return samples
