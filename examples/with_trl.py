"""Fine-tunes adapters with TRL's SFTTrainer, with the experts spread over all ranks. Only the loading is ours.

torchrun --nproc-per-node 8 examples/with_trl.py Qwen/Qwen3-30B-A3B tuned
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

import moe_layer

parser = argparse.ArgumentParser()
parser.add_argument("model", help="a hub name or a folder")
parser.add_argument("output")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--lr", type=float, default=2e-4)
args = parser.parse_args()

ranks, on_gpus = int(os.environ.get("WORLD_SIZE", 1)), torch.cuda.is_available()
model = moe_layer.hf.from_pretrained(args.model, ep_size=ranks, lora={"rank": 16, "modules": ["self_attn"]})

settings = SFTConfig(
    args.output,
    max_steps=args.steps,
    learning_rate=args.lr,
    max_length=128,
    per_device_train_batch_size=2,
    bf16=on_gpus,
    use_cpu=not on_gpus,
    logging_steps=1,
    report_to="none",
)
texts = Dataset.from_dict({"text": list(topics.values())})
trainer = SFTTrainer(model, settings, train_dataset=texts, processing_class=AutoTokenizer.from_pretrained(args.model))
trainer.train()
trainer.save_model()  # merged weights, which plain transformers loads
