"""Turns a dense Llama, Qwen2 or Qwen3 into an MoE, trains it a little, and saves it as a stock architecture.

torchrun --nproc-per-node 2 examples/upcycle.py HuggingFaceTB/SmolLM2-135M upcycled
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import moe_layer

parser = argparse.ArgumentParser()
parser.add_argument("model", help="a hub name or a folder")
parser.add_argument("output")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--lr", type=float, default=1e-4)
args = parser.parse_args()

dense = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
# Four copies of each MLP, cut in halves. A token visits both halves of two copies.
model = moe_layer.hf.upcycle(
    dense, num_experts=8, top_k=4, slices=2, ep_size=int(os.environ.get("WORLD_SIZE", 1)), aux_loss_weight=0.001
).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

tokens = AutoTokenizer.from_pretrained(args.model)("\n".join(topics.values()), return_tensors="pt").input_ids[0]
rows = tokens.unfold(0, 128, 128)[dist.get_rank() :: dist.get_world_size()]
if dist.get_rank() == 0:
    print(f"dense model: loss {dense(rows[:1], labels=rows[:1]).loss.item():.3f}")
del dense

for step in range(args.steps):
    batch = rows[None, step % len(rows)].to(model.device)
    loss = model(batch, labels=batch, use_cache=False).loss
    moe_layer.with_aux_loss(loss, model).backward()
    moe_layer.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    moe_layer.update_balance(model)
    if dist.get_rank() == 0:
        print(f"step {step + 1}: loss {loss.item():.3f}")

moe_layer.hf.save_pretrained(model, args.output)
dist.destroy_process_group()
