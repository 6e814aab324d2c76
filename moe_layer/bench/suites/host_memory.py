"""`moe-layer bench host-memory`: each process's peak resident memory while a model is loaded, saved and exported.

The ranks run on the CPU, so that their share of the weights counts too. Each process first does the same work on a
toy model, which loads the libraries; what is resident after that is its baseline.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from moe_layer import hf
from moe_layer.bench import timing
from moe_layer.core.checks import require, require_int
from moe_layer.parallel import global_state_dict, local_part
from moe_layer.parallel.checkpoint.manifest import FORMAT, MANIFEST, WEIGHTS, write_checksums
from moe_layer.train.commands import export

NUM_EXPERTS = 64
_STATUS = Path("/proc/self/status")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=int, default=4, help="also the EP size (default: %(default)s)")
    parser.add_argument("--layers", type=int, default=8, help="of 197 MiB each (default: %(default)s)")
    parser.add_argument("--shard-mib", type=int, default=256, help="the size of a file (default: %(default)s)")
    parser.add_argument("--folder", type=Path, help="for four temporary copies of the model")


def run(args: argparse.Namespace) -> int:
    for name in ("ranks", "layers", "shard_mib"):
        require_int(f"--{name.replace('_', '-')}", getattr(args, name), 1)
    require(NUM_EXPERTS % args.ranks == 0, "--ranks", f"a divisor of the {NUM_EXPERTS} experts", args.ranks)
    if not _STATUS.exists():
        raise OSError(f"this benchmark reads {_STATUS}, which only Linux has")
    print(timing.describe(timing.environment(torch.device("cpu"), "transformers", "safetensors")))
    shard = args.shard_mib * timing.MIB
    context = multiprocessing.get_context("spawn")

    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder = Path(name)
        _write_model(folder / "toy" / "source", 64, 1, shard)
        size = _write_model(folder / "real" / "source", 1024, args.layers, shard)
        print(f"A Qwen3-MoE of {size:,.0f} MiB in files of {args.shard_mib} MiB, on {args.ranks} ranks", flush=True)
        with ProcessPoolExecutor(args.ranks, context) as pool:
            jobs = [pool.submit(_rank, rank, args.ranks, folder, shard) for rank in range(args.ranks)]
            share, loading, saving = map(max, zip(*(job.result() for job in jobs), strict=True))
        with ProcessPoolExecutor(1, context) as pool:
            exporting = pool.submit(_export, folder, shard).result()
        intact = all(_same_weights(folder / "real" / "source", folder / "real" / out) for out in ("saved", "exported"))

    bound = share + args.shard_mib
    peaks = {"hf.from_pretrained": loading, "and then hf.save_pretrained": saving, "moe-layer export": exporting}
    print(f"A rank's share is {share:,.0f} MiB, and with one file {bound:,.0f} MiB. Peak MiB above the baseline:")
    for step, peak in peaks.items():
        print(f"  {step:30}{peak:8,.0f}{'' if peak < bound else '  OVER'}")
    print("The saved and the exported weights " + ("equal the source's." if intact else "are WRONG."))
    return int(not intact or max(peaks.values()) >= bound)


def _write_model(folder: Path, hidden_size: int, layers: int, shard: int) -> float:
    """With transformers alone. Returns its size in MiB."""
    config = Qwen3MoeConfig(
        vocab_size=32 * hidden_size,
        hidden_size=hidden_size,
        moe_intermediate_size=hidden_size // 2,
        num_experts=NUM_EXPERTS,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=2,
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().uniform_(-1, 1)
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar
        model.save_pretrained(folder, max_shard_size=shard)
    return sum(parameter.nbytes for parameter in model.parameters()) / timing.MIB


def _rank(rank: int, ranks: int, folder: Path, shard: int) -> tuple[float, float, float]:
    """The rank's share, and its peaks after loading and after saving. It leaves a training checkpoint too."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), ranks), rank=rank, world_size=ranks)
    for work in (folder / "toy", folder / "real"):
        baseline = _resident("VmRSS")
        model = hf.from_pretrained(work / "source", ep_size=ranks, device="cpu")
        loading = _resident("VmHWM") - baseline
        hf.save_pretrained(model, work / "saved", max_shard_size=shard)
        saving = _resident("VmHWM") - baseline

        state = global_state_dict(model)
        dcp.save({WEIGHTS + key: tensor for key, tensor in state.items()}, checkpoint_id=work / "checkpoint")
        if rank == 0:
            model.config.save_pretrained(work / "checkpoint")
            (work / "checkpoint" / MANIFEST).write_text(json.dumps({"format": FORMAT}))
            write_checksums(work / "checkpoint")
    dist.barrier()
    dist.destroy_process_group()
    return sum(local_part(tensor)[0].nbytes for tensor in state.values()) / timing.MIB, loading, saving


def _export(folder: Path, shard: int) -> float:
    parser = argparse.ArgumentParser()
    export.add_arguments(parser)
    for work in (folder / "toy", folder / "real"):
        baseline = _resident("VmRSS")
        arguments = [str(work / "checkpoint"), str(work / "exported"), f"--max-shard-size={shard // timing.MIB}MiB"]
        with contextlib.redirect_stdout(io.StringIO()):
            export.run(parser.parse_args(arguments))
    return _resident("VmHWM") - baseline


def _resident(field: str) -> float:
    """MiB, mapped files included: now (VmRSS) or at the most so far (VmHWM)."""
    return int(re.findall(rf"{field}:\s*(\d+) kB", _STATUS.read_text())[0]) / 1024


def _same_weights(*folders: Path) -> bool:
    files = [[safe_open(path, "pt") for path in folder.glob("*.safetensors")] for folder in folders]
    first, second = ({key: file for file in opened for key in file.keys()} for opened in files)  # noqa: SIM118
    return first.keys() == second.keys() and all(
        torch.equal(first[key].get_tensor(key), second[key].get_tensor(key)) for key in first
    )
