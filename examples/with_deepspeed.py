"""Fine-tunes an MoE under DeepSpeed's ZeRO 2, with its experts spread over the ranks.

torchrun --nproc-per-node 2 examples/with_deepspeed.py ibm-granite/granite-3.1-1b-a400m-instruct tuned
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
parser.add_argument("--local_rank", help="passed by DeepSpeed's launcher")
args = parser.parse_args()

model = moe_layer.hf.from_pretrained(args.model, dtype=torch.float32, aux_loss_weight=0.001).train()
engine, *_ = moe_layer.deepspeed.initialize(
    model,
    ep_size=int(os.environ.get("WORLD_SIZE", 1)),
    optimizer=torch.optim.AdamW(model.parameters(), lr=args.lr),
    config={
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000_000},
        "bf16": {"enabled": torch.cuda.is_available()},
        "gradient_clipping": 1.0,
    },
)

tokens = AutoTokenizer.from_pretrained(args.model)("\n".join(topics.values()), return_tensors="pt").input_ids[0]
rows = tokens.unfold(0, 128, 128)[dist.get_rank() :: dist.get_world_size()]

for step in range(args.steps):
    batch = rows[None, step % len(rows)].to(engine.device)
    loss = engine(batch, labels=batch, use_cache=False).loss
    engine.backward(moe_layer.with_aux_loss(loss, model))
    engine.step()
    moe_layer.update_balance(model)
    if dist.get_rank() == 0:
        print(f"step {step + 1}: loss {loss.item():.3f}")

moe_layer.hf.save_pretrained(engine, args.output)
dist.destroy_process_group()
