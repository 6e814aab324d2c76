"""Fine-tunes an MoE with transformers' Trainer. The swap is the only line that a stock script lacks.

python examples/with_trainer.py ibm-granite/granite-3.1-1b-a400m-instruct tuned
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import moe_layer

parser = argparse.ArgumentParser()
parser.add_argument("model", help="a hub name or a folder")
parser.add_argument("output")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--lr", type=float, default=2e-5)
args = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
moe_layer.hf.swap(model, aux_loss_weight=0.001)

tokenizer = AutoTokenizer.from_pretrained(args.model)
rows = tokenizer("\n".join(topics.values()), return_tensors="pt").input_ids[0].unfold(0, 128, 128)
settings = TrainingArguments(
    args.output,
    max_steps=args.steps,
    learning_rate=args.lr,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,
    bf16=torch.cuda.is_available(),
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
trainer = Trainer(
    model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in rows], processing_class=tokenizer
)
trainer.train()
trainer.save_model()
