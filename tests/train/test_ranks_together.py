"""Ranks choose their backend and their network together, and whatever happens to one ends all of them, by name."""

import json
import os
import signal
import socket
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import moe_layer
from moe_layer.parallel import groups
from moe_layer.parallel.ranks import from_every_rank
from moe_layer.parallel.startup import network
from moe_layer.parallel.startup.devices import RankDevice, can_use_nccl, least_gpu_bytes
from moe_layer.parallel.timeouts import all_groups, default_timeout, timeout_of
from moe_layer.parallel.watchdog import watching_replay
from moe_layer.train.errors import JobError
from moe_layer.train.launch import world as world_module
from moe_layer.train.launch.alarm import Alarm
from moe_layer.train.launch.world import Launch
from tests.ranks import Failure, run_ranks
from tests.spies import before
from tests.train.jobs import Job

CPU, HOST, TIMEOUT = torch.device("cpu"), socket.gethostname(), 2
FOREVER = 600


def raising(error):
    raise error


def waiting_in_a_graph():
    with watching_replay(CPU):
        time.sleep(FOREVER)


# What happens to rank 1, and what the user must then read beside its name.
FAULTS = {
    "bad input": (lambda: raising(JobError("a file is missing")), "a file is missing"),
    "out of memory": (lambda: torch.empty(2**60, dtype=torch.uint8), "out of memory"),
    "bug": (lambda: raising(KeyError("oops")), "KeyError: 'oops'"),
    "killed": (lambda: os.kill(os.getpid(), signal.SIGKILL), "answer"),
    "frozen": (lambda: os.kill(os.getpid(), signal.SIGSTOP), "answer"),
    "stuck": (lambda: time.sleep(FOREVER), "at no line of moe_layer"),
}
# What the other ranks are doing. No exception reaches them in the last two, as none does while they wait for a GPU.
WAITS = {"collective": lambda: from_every_rank(0), "graph": waiting_in_a_graph, "device": lambda: time.sleep(FOREVER)}
QUICK = {("bug", "device"), ("frozen", "device"), ("stuck", "graph")}


def job_with_a_fault(fault, wait, started):
    launch = Launch()
    try:
        with launch.join("cpu", timedelta(seconds=TIMEOUT), timedelta(hours=6)) as world:
            if started:
                world.finish_starting()
            time.sleep(0.2)
            FAULTS[fault][0]() if world.rank == 1 else WAITS[wait]()
    except JobError as error:
        launch.print_once(f"error: {error}")
    os._exit(1)


@pytest.mark.parametrize(
    ("fault", "wait", "started"),
    [
        *(
            pytest.param(fault, wait, True, marks=() if (fault, wait) in QUICK else pytest.mark.slow)
            for fault in FAULTS
            for wait in WAITS
            if (fault, wait) != ("stuck", "device")  # a GPU waits for a live rank only in a collective or a graph
        ),
        pytest.param("bad input", "device", False, marks=pytest.mark.slow),
    ],
)
def test_whatever_happens_to_one_rank_ends_the_others_with_one_line_that_names_it(fault, wait, started, capsys):
    ends = run_ranks(job_with_a_fault, 3, fault, wait, started, init_group=False, check=False, timeout=30)
    assert "hung" not in (ends[0].kind, ends[2].kind)
    assert ends[1].kind != "hung" or fault == "frozen"
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("error: ")]
    assert f"rank 1 on {HOST}" in line
    assert FAULTS[fault][1] in line


def job_whose_ranks_all_wait_in_a_replay():
    with Launch().join("cpu", timedelta(seconds=TIMEOUT), timedelta(hours=6)) as world:
        world.finish_starting()
        waiting_in_a_graph()


def test_ranks_that_all_stall_in_a_replay_say_where_they_are(capsys):
    run_ranks(job_whose_ranks_all_wait_in_a_replay, 2, init_group=False, check=False, timeout=30)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("error: ")]
    assert f"rank 0 on {HOST} and 1 more at " in line


def own_script_that_replays():
    dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
    for _ in range(8):  # longer than the timeout in all, and so is the pause
        with watching_replay(CPU):
            time.sleep(0.1)
    time.sleep(0.7)
    print("healthy", flush=True)
    return waiting_in_a_graph() if dist.get_rank() == 0 else None


def test_in_a_users_script_only_a_graph_that_stalls_ends_the_process(capsys):
    assert run_ranks(own_script_that_replays, 2, check=False, timeout=30) == [Failure("died", "exit code 1"), None]
    assert "healthy\nmoe_layer: rank 0: a replayed CUDA graph did not finish" in capsys.readouterr().out


def cards(*nodes):
    """Each node is a string with a letter for each rank's GPU. A capital has half the memory, and "-" is no GPU."""
    return [
        RankDevice(f"node{n}", *(() if gpu == "-" else (f"{n}{gpu}", 40 if gpu.isupper() else 80)))
        for n, node in enumerate(nodes)
        for gpu in node
    ]


@pytest.mark.parametrize(
    ("nodes", "nccl", "memory"),
    [(["abcd"], True, 80), (["ab", "aB"], True, 40), (["aa", "aa"], False, 40), (["--"], False, None)],
)
def test_the_backend_and_the_memory_follow_from_all_ranks_devices(nodes, nccl, memory):
    assert (can_use_nccl(cards(*nodes)), least_gpu_bytes(cards(*nodes))) == (nccl, memory)


def start_with_cards(entry, nodes):
    groups.describe_device = world_module.describe_device = lambda _: cards(*nodes)[int(os.environ["RANK"])]
    if os.environ["RANK"] == "2":  # It reads late, and rank 0 takes the store along when it ends.
        before(dist.Store, "multi_get", lambda *_: time.sleep(0.3))
    if entry == "trainer":
        with Launch().join("cpu", timedelta(hours=6)):
            return
    if entry == "own group":
        dist.init_process_group("gloo")
    moe_layer.parallelize(moe_layer.MoELayer(moe_layer.MoEConfig(8, 8, 4, 2)))


@pytest.mark.parametrize(
    ("entry", "nodes", "message"),
    [
        ("trainer", ["a", "aa"], "ranks [1, 2] would share a GPU on node1, which shows only 1"),
        ("parallelize", ["a", "aa"], "ranks [1, 2] would share a GPU on node1, which shows only 1"),
        ("own group", ["ab", "-"], "rank 2 on node1 has no GPU"),
    ],
)
def test_a_node_that_has_lost_a_gpu_stops_every_rank_at_once(entry, nodes, message):
    for end in run_ranks(start_with_cards, 3, entry, nodes, init_group=False, check=False, timeout=30):
        assert message in end.message


@pytest.mark.parametrize(
    ("addresses", "rank", "interface"),
    [
        (["127.0.0.1", "10.0.0.2"], 0, "fabric"),  # the first node's name resolves to loopback there
        (["127.0.0.1", "10.0.0.1"], 1, "fabric"),
        (["10.0.0.1", "10.0.0.1"], 0, "lo"),
        ([None, None], 0, None),
    ],
)
def test_gloo_listens_where_its_peers_can_reach_it(monkeypatch, addresses, rank, interface):
    """The routes and the interfaces are made up, and no socket is opened."""
    table = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "fabric": "10.0.0.1"}
    routes = {"first": addresses[rank], "10.0.0.2": "10.0.0.1"}
    monkeypatch.setattr(network, "_address_towards", routes.get)
    interfaces = {name: [SimpleNamespace(address=address)] for name, address in table.items()}
    monkeypatch.setattr(network.psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "first"})
    (store := dist.HashStore()).set(f"address/{1 - rank}", json.dumps(addresses[1 - rank]))
    store.set(f"address/read/{1 - rank}", "")
    network.choose_gloo_interface(store, rank, 2)
    assert os.environ.get("GLOO_SOCKET_IFNAME") == interface


def variables_after(entry):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    for name in ("NCCL_GRAPH_REGISTER", "NCCL_LAUNCH_ORDER_IMPLICIT"):
        os.environ.pop(name, None)
    if entry == "own group":
        before(groups, "set_nccl_defaults", lambda: os.environ.pop("GLOO_SOCKET_IFNAME"))  # once that group is up
    else:
        del os.environ["GLOO_SOCKET_IFNAME"]
    start_with_cards(entry, ["--"])
    return [
        os.environ.get(name) for name in ("NCCL_GRAPH_REGISTER", "NCCL_LAUNCH_ORDER_IMPLICIT", "GLOO_SOCKET_IFNAME")
    ]


@pytest.mark.parametrize("entry", ["trainer", "parallelize", "own group"])
def test_no_variable_is_left_for_the_user_to_set(entry):
    assert run_ranks(variables_after, 2, entry, init_group=False) == [["0", "1", "lo"]] * 2


def three_runs():
    counts = []
    with Launch().join("cpu", timedelta(seconds=30), timedelta(hours=6)) as world:
        for _ in range(3):
            with world.one_run():
                assert default_timeout() == timedelta(hours=6)
                layer = moe_layer.parallelize(moe_layer.MoELayer(moe_layer.MoEConfig(8, 8, 4, 2)), ep_size=2)
                world.new_cpu_group()
                world.finish_starting()
                assert {timeout_of(group) for group in all_groups()} == {timedelta(seconds=30)}
                layer(torch.ones(3, 8)).sum().backward()
            counts.append(len(all_groups()))
    return len(set(counts))


def test_each_run_of_a_sweep_has_time_to_start_and_leaves_no_more_groups():
    assert run_ranks(three_runs, 2, init_group=False) == [1, 1]


def options_of_every_communicator():
    layer = moe_layer.MoELayer(moe_layer.MoEConfig(64, 64, 4, 2))
    moe_layer.parallelize(layer, ep_size=2, dispatch="fixed", device="cuda")
    used = [group for parameter in layer.parameters() for group in parameter.device_mesh.get_all_groups()]
    used.append(layer.experts.dispatcher.exchange.wire.group)
    layer(torch.ones(8, 64, device="cuda")).sum().backward()
    configs = [group._get_backend(torch.device("cuda")).options.config for group in used]
    return {(config.cga_cluster_size, config.max_ctas) for config in configs}


@pytest.mark.gpu
@pytest.mark.parametrize("own_group", [False, True])
def test_every_communicator_can_start_beside_the_gemms(own_group):
    assert run_ranks(options_of_every_communicator, 2, device="cuda", init_group=own_group) == [{(1, 16)}] * 2


def freezing_in_a_graph(found, halt=FAULTS["frozen"][0]):
    """Rank 1 halts as it is about to replay a micro-batch, once there is a checkpoint."""
    folder = Path(os.environ["FOLDER"])

    def perhaps_halt(_):
        if dist.get_rank() == 1 and any(folder.glob("run/checkpoints/step-*")):
            (folder / "halted").touch()
            halt()

    def keep_the_line(alarm):
        if dist.get_rank() == 0 and alarm._left_to_print:
            (folder / "line").write_text(alarm._left_to_print)

    before(torch.cuda.CUDAGraph, "replay", perhaps_halt)
    before(Alarm, "_print_what_is_left", keep_the_line)


def sleeping_in_a_graph(found):
    freezing_in_a_graph(found, FAULTS["stuck"][0])


@pytest.mark.gpu
@pytest.mark.parametrize("patch", [freezing_in_a_graph, sleeping_in_a_graph])
def test_a_rank_that_halts_while_graphs_replay_ends_the_job_in_time_and_a_restart_resumes(tmp_path, monkeypatch, patch):
    monkeypatch.setenv("FOLDER", str(tmp_path))
    timeout, sizes = 15, ("model.config.hidden_size=128", "model.config.head_dim=32", "moe.intermediate_size=128")
    settings = ("train.device=cuda", "train.compile=false", "train.cuda_graphs=true", "train.recompute=none")
    settings += ("parallel.ep=2", "parallel.dispatch=fixed", "model.config.num_hidden_layers=1", "checkpoint.every=3")
    job = Job(tmp_path / "run", *settings, "train.seq_len=128", model=sizes)
    survivor, _ = job.launch("train.steps=2000", f"parallel.timeout={timeout}", ranks=2, device="cuda", patch=patch)
    assert survivor == Failure("died", "exit code 1") or getattr(survivor, "status", None) == 1, survivor
    halted, line = tmp_path / "halted", tmp_path / "line"
    assert line.stat().st_mtime - halted.stat().st_mtime < timeout + 6  # it takes a few seconds to find the rank
    assert "rank 1 on " in line.read_text()

    saved = int(max(job.folder.glob("checkpoints/step-*")).name.removeprefix("step-"))
    assert "Resuming from" in job.run(f"train.steps={saved + 2}", ranks=2, device="cuda")[0].output
    assert job.metric("step") == list(range(1, saved + 3))
