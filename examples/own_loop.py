"""Fine-tunes an MoE in a loop of your own, with its experts spread over the ranks.

torchrun --nproc-per-node 2 examples/own_loop.py ibm-granite/granite-3.1-1b-a400m-instruct tuned
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

import moe_layer

parser = argparse.ArgumentParser()
parser.add_argument("model", help="a hub name or a folder")
parser.add_argument("output")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--lr", type=float, default=2e-5)
args = parser.parse_args()

# Starts the process group if need be. Each rank reads only its own experts.
model = moe_layer.hf.from_pretrained(
    args.model,
    ep_size=int(os.environ.get("WORLD_SIZE", 1)),
    dtype=torch.float32,
    compute_dtype=torch.bfloat16 if torch.cuda.is_available() else None,
    aux_loss_weight=0.001,
).train()
model = moe_layer.hf.optimize(model)
step = moe_layer.Step(model, lambda model, batch: model(**batch).loss)
optimizer = moe_layer.optim.AdamW(model, lr=args.lr, max_grad_norm=1.0)

tokens = AutoTokenizer.from_pretrained(args.model)("\n".join(topics.values()), return_tensors="pt").input_ids[0]
rows = tokens.unfold(0, 128, 128)[dist.get_rank() :: dist.get_world_size()]

for number in range(args.steps):
    tokens = rows[None, number % len(rows)]
    (loss,) = step([{"input_ids": tokens, "labels": tokens}])
    optimizer.step()
    optimizer.zero_grad()
    moe_layer.update_balance(model)
    if dist.get_rank() == 0:
        imbalance = max(stats.imbalance for stats in moe_layer.routing_stats(model).values())
        print(f"step {number + 1}: loss {loss.item():.3f}, busiest expert at {imbalance:.1f} times the mean")

step.release()
moe_layer.hf.save_pretrained(model, args.output)
dist.destroy_process_group()
