"""The command lines that the releases ran. Their paths are relative, and they leave `run.dir` to its default."""

import contextlib
import io

import tests.train.jobs  # noqa: F401  (its imports are paid once, before the ranks fork)
from moe_layer.train import cli
from tests.ranks import run_ranks

SAVED_STEP, STEPS = 2, 4  # each run was cut off with a checkpoint at the first, and metrics up to the second
_SHORT = (
    f"train.steps={STEPS} checkpoint.every={SAVED_STEP} train.seq_len=16 train.global_batch_size=4 train.device=cpu "
    "optimizer.lr=0.02 optimizer.warmup_steps=1 data.path=text.txt data.document=line data.cache_dir=cache"
)
_TINY = (
    "model.config.hidden_size=8 model.config.head_dim=4 model.config.num_attention_heads=2 "
    "model.config.num_hidden_layers=1 model.config.tie_word_embeddings=true model.config.initializer_range=0.2 "
    "moe.intermediate_size=8 moe.num_experts=4 parallel.ep=2"
)
_WIDE = "model.config.hidden_size=64 moe.intermediate_size=64 moe.num_experts=2 parallel.ep=1"  # as NF4's blocks need
_CHATS = "data.path=chats.jsonl data.document=file train.seq_len=64"
RUNS = {  # the ranks and the arguments of each release's runs; "exported/NAME" is an earlier one's export
    "085fb3f": {
        "fsdp": (2, f"{_SHORT} {_TINY} moe=load_loss"),
        "deepspeed": (2, f"{_SHORT} {_TINY} engine=deepspeed"),
        "lora": (1, f"{_SHORT} model=exported/fsdp lora=experts_and_attention lora.rank=2"),
    },
    "f6b884c": {
        "fsdp": (2, f"{_SHORT} {_TINY}"),
        "lean": (2, f"{_SHORT} {_TINY} moe=load_loss optimizer.precision=lean"),
        "rebalanced": (2, f"{_SHORT} {_TINY} moe.num_experts=8 moe.top_k=1 parallel.rebalance_every=1"),
        "nf4": (1, f"{_SHORT} model=exported/wide lora=experts_and_attention lora.rank=2 model.quantize=nf4"),
        "chats": (1, f"{_SHORT} {_CHATS} model=exported/fsdp"),
    },
}
WIDE_BASE = f"{_SHORT} {_TINY} {_WIDE} train.steps=1 run.dir=wide"  # only its export is kept
EXPORTS = {  # the run and the options
    "085fb3f": {
        "fsdp": ("fsdp",),
        "deepspeed": ("deepspeed",),
        "merged": ("lora", "--base", "exported/fsdp"),
        "adapter": ("lora", "--adapter", "--base", "exported/fsdp"),
    },
    "f6b884c": {
        "fsdp": ("fsdp",),
        "lean": ("lean",),
        "rebalanced": ("rebalanced",),
        "merged": ("nf4", "--dtype", "bfloat16", "--base", "exported/wide"),
        "adapter": ("nf4", "--adapter", "--base", "exported/wide"),
    },
}
# Never run: only their folders' names are kept.
NAMED = (
    "",
    "model=small moe=loss_free train.seed=1",
    "model=tiny-llama4 lora=experts wandb.mode=offline",
    "model=qwen3-30b-a3b parallel.ep=8",
    "model=qwen3-30b-a3b parallel.ep=8 train.activation_checkpointing=false train.micro_batch_size=2",
    "model=mixtral-8x7b engine=deepspeed train.compile=true",
    "model=gpt-oss-20b moe=load_loss optimizer.precision=lean data.overlong=split checkpoint.keep=5",
    "model=Qwen/Qwen3-30B-A3B data.path=chats.jsonl",
    "model=Qwen/Qwen3-30B-A3B data.path=chats.jsonl train.activation_checkpointing=true",
    "model=Qwen/Qwen3-30B-A3B train.micro_batch_size=null train.compile=false",
    "model=Qwen/Qwen3-30B-A3B lora=all_linear train.epochs=1 train.seq_len=4096 optimizer.warmup_steps=5",
)


def train(ranks, arguments):
    """Runs in the working directory, and returns what rank 0 printed."""
    return run_ranks(_main, ranks, arguments.split(), init_group=False)[0]


def _main(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(arguments) == 0
    return output.getvalue()
