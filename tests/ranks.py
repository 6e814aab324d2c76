"""Runs a function on several ranks, on loopback.

    def total(scale):
        x = torch.tensor(dist.get_rank() * scale)
        dist.all_reduce(x)
        return x

    assert run_ranks(total, 2, 10) == [10, 10]

CPU ranks are forked from one long-lived server. It imports the function's module before it forks, so whatever that
module imports at its top is paid for once, and a fresh group starts in a fraction of a second.
"""

import functools
import gc
import importlib
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

_CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}  # a process that has touched CUDA cannot fork
_PRELOAD = ("torch._dynamo", "torch.distributed.checkpoint.state_dict", "moe_layer.parallel")
_GPU_PRELOAD = ("pytest", "moe_layer.train.job", "transformers.models.qwen3_moe.modeling_qwen3_moe")  # none starts CUDA
_GRACE_SECONDS = 2  # for the other ranks to report, once one has failed


@dataclass(frozen=True)
class Failure:
    """What a rank left instead of a result."""

    kind: str  # the exception's class name, or "died" or "hung"
    message: str
    traceback: str = ""


def run_ranks(function, world_size, *args, device="cpu", init_group=True, group_timeout=120, timeout=300, check=True):
    """Calls the module-level `function(*args)` on each rank, seeded with 0, and returns the results in rank order.

    Args:
        device: "cpu" (gloo), "cuda:0" (gloo, all ranks on one GPU) or "cuda" (NCCL: a GPU each, or else one for all).
        init_group: False leaves the process group to `function`, with the variables that torchrun would set.
        group_timeout: the process group's, in seconds. `timeout` covers the whole call.
        check: False waits for every rank, and returns a `Failure` for each that raised, died or hung.
    """
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, **(_CPU_ONLY if device == "cpu" else {}), **_rendezvous(world_size)}
        job = _Job(function, args, world_size, device, init_group, group_timeout, environment, Path.cwd(), Path(folder))
        if device == "cpu":
            exit_codes = _server().submit(_launch, job, "fork", timeout, check).result()
        else:
            exit_codes = _launch(job, "forkserver", timeout, check)
        results = [job.result(rank, code) for rank, code in enumerate(exit_codes)]
    failures = [
        f"rank {rank}: {result.traceback or f'{result.kind}, {result.message}'}"
        for rank, result in enumerate(results)
        if isinstance(result, Failure)
    ]
    if check and failures:
        raise AssertionError("\n".join(failures))
    return results


@dataclass(frozen=True)
class _Job:
    function: object
    args: tuple
    world_size: int
    device: str
    init_group: bool
    group_timeout: float
    environment: dict
    cwd: Path
    folder: Path

    def run(self, rank):
        os.environ.clear()
        os.environ.update(self.environment, RANK=str(rank), LOCAL_RANK=str(rank if self.device != "cuda:0" else 0))
        if self.device == "cuda" and torch.cuda.device_count() < self.world_size:
            os.environ.update(posing_as_a_host(rank))
        os.chdir(self.cwd)
        with (self.folder / f"{rank}.log").open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        try:
            self._join_group(rank)
            result = pickle.dumps(self.function(*self.args))
            failed = False
        except BaseException as error:
            result = pickle.dumps(Failure(type(error).__name__, str(error), traceback.format_exc()))
            failed = True
        (self.folder / f"{rank}.result").write_bytes(result)
        sys.stdout.flush()
        if not failed:
            self._wait_for_all_results()  # leaving would close sockets that a slower rank is still reading
        os._exit(int(failed))

    def result(self, rank, exit_code):
        log, result = self.folder / f"{rank}.log", self.folder / f"{rank}.result"
        if log.exists():
            print(log.read_text(errors="replace"), end="")  # for pytest to capture
        if result.exists():
            return pickle.loads(result.read_bytes())
        return Failure("hung", "and was stopped") if exit_code is None else Failure("died", f"exit code {exit_code}")

    def _join_group(self, rank):
        torch.set_num_threads(1)
        torch.manual_seed(0)
        if self.device != "cpu":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        if self.init_group:
            dist.init_process_group(
                "nccl" if self.device == "cuda" else "gloo",
                store=dist.FileStore(str(self.folder / "store"), self.world_size),
                rank=rank,
                world_size=self.world_size,
                timeout=timedelta(seconds=self.group_timeout),
            )

    def _wait_for_all_results(self):
        deadline = time.monotonic() + _GRACE_SECONDS
        while len(list(self.folder.glob("*.result"))) < self.world_size and time.monotonic() < deadline:
            time.sleep(0.01)


def _launch(job, start_method, timeout, stop_on_failure):
    """Returns each rank's exit code, or None where it had to be stopped."""
    context = multiprocessing.get_context(start_method)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking whether there is a GPU would start CUDA in the server
    context.set_forkserver_preload([*_PRELOAD, *_GPU_PRELOAD])
    if start_method == "fork":
        gc.freeze()  # or a rank's first collection would copy every page that it inherited
    ranks = [context.Process(target=job.run, args=(rank,)) for rank in range(job.world_size)]
    deadline = time.monotonic() + timeout
    try:
        for process in ranks:
            process.start()
        while (running := [p.sentinel for p in ranks if p.is_alive()]) and time.monotonic() < deadline:
            if all(psutil.Process(p.pid).status() == psutil.STATUS_STOPPED for p in ranks if p.exitcode is None):
                break  # nothing is left that could continue them
            if stop_on_failure and any(process.exitcode for process in ranks):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            wait(running, deadline - time.monotonic())
        return [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()
                process.join()


@functools.cache
def _server():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_preload)


def _preload():
    os.environ.update(_CPU_ONLY)
    torch.set_num_threads(1)
    for module in _PRELOAD:
        importlib.import_module(module)


def posing_as_a_host(rank):
    """NCCL refuses two ranks on one GPU, unless it takes them for hosts of their own. They then talk over loopback."""
    sockets = {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0", "NCCL_SOCKET_IFNAME": "lo"}
    return {"NCCL_HOSTID": f"rank{rank}", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", **sockets}


def free_port():
    """It is left in TIME_WAIT. A store can bind it by number, but for a minute the kernel gives it to nobody else."""
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()
        return probe.getsockname()[1]


def _rendezvous(world_size):
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
