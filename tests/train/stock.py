"""What a job is compared with: stock transformers, on one document at a time."""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from moe_layer.train.data import Data, DataConfig, load_tokenizer

SIZES = {"vocab_size": 259, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}
SIZES |= {"num_key_value_heads": 2, "initializer_range": 0.2}
# With so large an epsilon Adam's update is nearly proportional to the gradient, and hides no constant factor.
LIKE_SGD = ("optimizer.eps=1", "optimizer.lr=0.5", "optimizer.max_grad_norm=2")


def save_stock(folder, config):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    load_tokenizer(DataConfig()).save_pretrained(folder)
    return model


def data_of(job, **settings):
    config = DataConfig(
        path=str(job.text), document="line", eval_sequences=5, cache_dir=str(job.folder.parent / "cache"), **settings
    )
    return Data(config, load_tokenizer(config), seq_len=32, global_batch_size=8, micro_batch_size=8)


def plain_loss(model, batch):
    """Each document goes through the model alone."""
    (micro,) = batch.micro_batches
    lengths = micro.cu_seqlens.diff().tolist()
    documents = zip(micro.input_ids.flatten().split(lengths), micro.labels.flatten().split(lengths), strict=True)
    sums = [
        F.cross_entropy(model(ids[None], use_cache=False).logits[0], labels, reduction="sum")
        for ids, labels in documents
    ]
    return sum(sums) / (micro.labels != -100).sum()
