"""The command lines that the release ran. Their paths are relative, and they leave `run.dir` to its default."""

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
RUNS = {  # ranks and arguments; "exported/fsdp" is the first run's export
    "fsdp": (2, f"{_SHORT} {_TINY} moe=load_loss"),
    "deepspeed": (2, f"{_SHORT} {_TINY} engine=deepspeed"),
    "lora": (1, f"{_SHORT} model=exported/fsdp lora=experts_and_attention lora.rank=2"),
}
EXPORTS = {"fsdp": ("fsdp",), "deepspeed": ("deepspeed",), "merged": ("lora",), "adapter": ("lora", "--adapter")}
# Never run: only their folders' names are kept.
NAMED = (
    "",
    "model=small moe=loss_free train.seed=1",
    "model=tiny-llama4 lora=experts wandb.mode=offline",
    "model=qwen3-30b-a3b parallel.ep=8",
    "model=qwen3-30b-a3b parallel.ep=8 train.activation_checkpointing=false train.micro_batch_size=2",
    "model=mixtral-8x7b engine=deepspeed train.compile=true",
    "model=Qwen/Qwen3-30B-A3B data.path=chats.jsonl",
    "model=Qwen/Qwen3-30B-A3B data.path=chats.jsonl train.activation_checkpointing=true",
    "model=Qwen/Qwen3-30B-A3B train.micro_batch_size=null train.compile=false",
)


def train(name):
    """Runs in the working directory, and returns what rank 0 printed."""
    ranks, arguments = RUNS[name]
    return run_ranks(_main, ranks, arguments.split(), init_group=False)[0]


def _main(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(arguments) == 0
    return output.getvalue()
