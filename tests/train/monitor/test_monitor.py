import math
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import moe_layer
from moe_layer.metrics import StepMeter, clock, scalars
from moe_layer.metrics.flops import flops_per_token, peak_tflops
from moe_layer.parallel import dispatch_stats
from moe_layer.train.monitor import Monitor
from tests.ranks import run_ranks
from tests.train.monitor.job import CPU, E, H, I, K, T, lines, one_step, tiny_model, train

VALUES = {"loss": 1.0, "grad_norm": 1.0, "lr": 0.1, "tokens": 600}


def stop_time():
    """A clock that moves only when told to, in place of the monitor's."""
    fake = SimpleNamespace(now=0.0)
    fake.perf_counter = lambda: fake.now
    return fake


def spend(monitor, fake, **milliseconds):
    for phase, ms in milliseconds.items():
        with monitor.phase(phase):
            fake.now += ms / 1000


def times_of(record):
    return {key.removeprefix("time/").removesuffix("_ms"): ms for key, ms in record.items() if key.startswith("time/")}


def test_each_step_has_one_line_and_its_evaluation_is_in_it(tmp_path):
    records = lines(train(tmp_path, 3))
    assert [(r["step"], r.get("eval_loss"), r["grad_norm"], r["skipped"]) for r in records] == [
        (1, None, 2, 0),
        (2, 12, 2, 0),
        (3, None, 2, 0),
    ]
    assert [r["loss"] for r in records] == pytest.approx([1, 1 / 2, 1 / 3])
    assert ["expert_load" in r for r in records] == [True, False, True]
    assert not any("mfu" in r for r in records)  # a CPU's peak is unknown


def test_times_add_up_over_micro_batches_and_leave_out_pauses(tmp_path, monkeypatch):
    monkeypatch.setattr(clock, "time", fake := stop_time())
    with Monitor(tmp_path, tiny_model(), device=CPU, steps=2) as monitor:
        fake.now += 99  # starting up
        for step in (1, 2):
            spend(monitor, fake, data=5, forward=20, backward=40)
            spend(monitor, fake, forward=20, backward=40, optimizer=15)
            fake.now += 0.010  # in no phase
            monitor.end_step(step, **VALUES)
            with monitor.paused():
                fake.now += 7
    for record in lines(tmp_path):
        assert times_of(record) == {"step": 150, "data": 5, "forward": 40, "backward": 80, "optimizer": 15}
        assert record["tokens_per_s"] == pytest.approx(4000)
        assert record["tflops_per_gpu"] == pytest.approx(4000 * 2 * 6 * (E * H + K * 3 * H * I) / 1e12)


def test_a_step_with_a_replayed_graph_reports_both_passes_as_one(tmp_path, monkeypatch):
    monkeypatch.setattr(clock, "time", fake := stop_time())
    with Monitor(tmp_path, tiny_model(), device=CPU, steps=1) as monitor:
        spend(monitor, fake, data=5, forward=20, backward=40, forward_backward=30, optimizer=15)
        monitor.end_step(1, **VALUES)
    assert times_of(*lines(tmp_path)) == {"step": 110, "data": 5, "forward_backward": 90, "optimizer": 15}


def test_routing_metrics_describe_the_tokens_of_that_step(tmp_path):
    model = tiny_model(capacity_factor=1.0)
    with torch.no_grad():
        for layer in model:
            layer.router.weight.zero_()  # ties go to the lowest ids
        model[1].router.weight[:, :E] = 50 * torch.eye(E)
    even = (torch.eye(E, H) + torch.eye(E, H).roll(1, 0)).repeat(T // E, 1)
    with Monitor(tmp_path, model, device=CPU, steps=1) as monitor:
        for layer in model:
            layer(even)
        moe_layer.update_balance(model)
        monitor.end_step(1, **VALUES)
        model(torch.randn(7, H))  # before the line is written
        moe_layer.update_balance(model)
    (record,) = lines(tmp_path)
    assert record["expert_load"] == [[T, T, 0, 0], [T // 2] * E]
    assert (record["layer_imbalance"], record["layer_dead_experts"]) == ([2, 1], [2, 0])
    assert record["layer_dropped"] == [0.5, 0]
    assert record["layer_entropy"] == pytest.approx([math.log(4), math.log(2)], abs=1e-4)
    summary = [record[f"routing/{name}"] for name in ("imbalance", "imbalance_max", "dead_experts", "dropped")]
    assert summary == [1.5, 2, 2, 0.25]
    assert record["routing/load_loss"] == pytest.approx(1)


def test_a_step_that_is_not_finite_is_strict_json_and_is_shown(tmp_path, capsys):
    model = tiny_model()
    with Monitor(tmp_path, model, device=CPU, steps=1000, start_step=5) as monitor:
        one_step(monitor, model, 7, loss=torch.tensor(math.nan), grad_norm=math.inf, skipped=torch.tensor(True))
    (record,) = lines(tmp_path)
    assert (record["loss"], record["grad_norm"], record["skipped"]) == (None, None, 1)
    assert "loss nan  grad norm inf" in (shown := capsys.readouterr().out)
    assert "  skipped" in shown


@pytest.mark.parametrize(("start_step", "set_aside"), [(0, [1, 2, 3, 4]), (2, [3, 4]), (4, [])])
@pytest.mark.parametrize("torn", ["", '{"step": 5, "lo', '{"step": 5}'])
def test_a_resume_leaves_each_step_once_and_loses_nothing(tmp_path, start_step, set_aside, torn):
    before = (train(tmp_path, 4) / "metrics.jsonl").read_text().splitlines(keepends=True)
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write(torn)
    train(tmp_path, 6, start_step)
    assert [record["step"] for record in lines(tmp_path)] == [1, 2, 3, 4, 5, 6]
    assert (tmp_path / "metrics.jsonl").read_text().startswith("".join(before[:start_step]))
    superseded = tmp_path / "metrics.superseded.jsonl"
    expected = "".join(before[step - 1] for step in set_aside) + (torn and torn + "\n")
    assert (superseded.read_text() if superseded.exists() else "") == expected


def test_lines_reach_the_disk_during_the_run_and_when_it_fails(tmp_path):
    model = tiny_model()

    def fail_after_two_steps():
        with Monitor(tmp_path, model, device=CPU, steps=9) as monitor:
            one_step(monitor, model, 1)
            one_step(monitor, model, 2)
            assert len(lines(tmp_path)) == 1
            raise MemoryError

    with pytest.raises(MemoryError):
        fail_after_two_steps()
    assert len(lines(tmp_path)) == 2


def test_steps_go_on_while_the_device_is_behind(tmp_path, monkeypatch):
    waits, model = [], tiny_model()
    monkeypatch.setattr(clock.Mark, "reached", lambda mark: False)
    monkeypatch.setattr(clock.Mark, "wait", lambda mark: waits.append(mark))
    with Monitor(tmp_path, model, device=CPU, steps=3) as monitor:
        for step in (1, 2, 3):
            one_step(monitor, model, step)
            with monitor.paused():
                pass
        assert not waits
        assert not lines(tmp_path)
    assert [record["step"] for record in lines(tmp_path)] == [1, 2, 3]


def test_a_log_gets_plain_lines(tmp_path, capsys):
    model = tiny_model()
    with Monitor(tmp_path, model, device=CPU, steps=2) as monitor:
        monitor.message("[bold]data[/red] :smile: " + "x" * 200)
        one_step(monitor, model, 1)
        monitor.evaluation(1, 2.5)
    message, step, evaluation = capsys.readouterr().out.splitlines()
    assert message == "[bold]data[/red] :smile: " + "x" * 200
    assert step.startswith("step 1/2  loss 1.0000  grad norm 2  lr 1.00e-03  tokens/s ")
    assert evaluation == "step 1/2  held-out loss 2.5000"


def test_samples_are_shown_escaped_and_kept_once_for_each_step(tmp_path, capsys):
    train(tmp_path, 4)
    train(tmp_path, 6, 2)
    assert [(line["step"], line["completion"]) for line in lines(tmp_path, "samples.jsonl")] == [
        (step, f"step\n\x1b[2J{step}") for step in (2, 4, 6)
    ]
    shown = capsys.readouterr().out
    assert "step 6/6  '*Say* <b>' -> 'step\\n\\x1b[2J6'\n" in shown
    assert "step 6/6  held-out loss 16.0000  code 7.0000  web 2.0000\n" in shown


def test_tensorboard_gets_each_step_once_with_the_names_of_wandb(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(tmp_path, 4, tensorboard=True)
    train(tmp_path, 6, 2, tensorboard=True)
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name, value in scalars(lines(tmp_path)[-1]).items():
        if name not in ("step", "format_version"):
            assert (board.Scalars(name)[-1].step, board.Scalars(name)[-1].value) == (6, pytest.approx(value, rel=1e-6))
    assert [event.step for event in board.Scalars("loss")] == [1, 2, 3, 4, 5, 6]
    assert board.Images("expert_load")[-1].step == 6
    assert b"\n\n    *Say* <b>\n" in board.Tensors("samples/1/text_summary")[-1].tensor_proto.string_val[0]


def test_a_terminal_gets_a_bar_and_its_cursor_back(tmp_path, capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    model = tiny_model()
    with Monitor(tmp_path, model, device=CPU, steps=2) as monitor:
        one_step(monitor, model, 1)
        monitor.message("[bold]data[/red]")
        one_step(monitor, model, 2)
    shown = capsys.readouterr().out
    assert "━" in shown
    assert "[bold]data[/red]" in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")


def test_the_meter_alone_counts_tokens_and_the_keys_that_each_sees():
    model, records = tiny_model(), []
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"], "sliding_window": 2}
    config = SimpleNamespace(**layers, num_attention_heads=2, hidden_size=H)
    model.config = SimpleNamespace(get_text_config=lambda: config)
    meter = StepMeter(model, records.append, device=CPU)
    meter.count_tokens(torch.tensor([[0, 1, 2, 0, 0]]), torch.tensor([[1, 1, 1, 1, 0]]))
    meter.count_tokens(torch.tensor([[0, 1]]))
    meter.end_step(1, with_loads=True)
    meter.flush()
    flat, attention = scalars(*records), 12 * H * ((1 + 2 + 3 + 1 + 1 + 2) + (1 + 2 + 2 + 1 + 1 + 2))
    assert flat["tokens"] == 6
    assert flat["attention_share"] == attention / (attention + 6 * flops_per_token(model))
    assert "layer_imbalance/01" in flat
    assert not any(isinstance(value, list) for value in flat.values())


def test_flops_count_active_parameters_once_and_frozen_ones_less():
    embedding, head = nn.Embedding(100, H), nn.Linear(H, 100, bias=False)
    model = nn.Sequential(embedding, tiny_model(), head)
    router, experts = 2 * E * H, 2 * K * 3 * H * I
    assert flops_per_token(model) == 6 * (100 * H + router + experts)
    head.weight = embedding.weight
    for layer in model[1]:
        layer.experts.requires_grad_(False)
    assert flops_per_token(model) == 6 * (100 * H + router) + 4 * experts


@pytest.mark.parametrize(
    ("gpu", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200 NVL", 835),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA H20", None),
    ],
)
def test_a_peak_is_given_only_where_it_is_known(gpu, peak):
    assert peak_tflops(gpu, torch.bfloat16) == peak
    assert peak_tflops(gpu, torch.float32) is None


def straggle(run_dir):
    rank = dist.get_rank()
    clock.time = fake = stop_time()
    with Monitor(run_dir / str(rank), tiny_model(), device=CPU, steps=2) as monitor:
        spend(monitor, fake, data=[1, 31][rank], forward=[49, 19][rank])  # rank 0 waits in forward
        monitor.end_step(1, **VALUES)
        spend(monitor, fake, backward=[40, 25][rank], optimizer=[10, 25][rank])
        monitor.end_step(2, **VALUES)
        # Rank 1 goes nowhere near the monitor until rank 0 is past it, so a wait there would never end.
        if rank == 1:
            dist.barrier()
        monitor.end_step(3, **VALUES)
        monitor.end_step(4, **VALUES)
        if rank == 0:
            dist.barrier()


def test_rank_0_alone_reports_the_slowest_rank_without_waiting_for_it(tmp_path):
    run_ranks(straggle, 2, tmp_path, group_timeout=30)
    assert not (tmp_path / "1").exists()
    records = lines(tmp_path / "0")
    assert [record["step"] for record in records] == [1, 2, 3, 4]
    assert [(r["comm/slowest_rank"], r["comm/lag_ms"]) for r in records[:2]] == [(1, 30), (0, 15)]
    assert (records[0]["tokens_per_s"], records[0]["tokens_per_s_per_gpu"]) == pytest.approx((12_000, 6_000))


def dispatch(run_dir):
    model = moe_layer.parallelize(tiny_model(), ep_size=2)
    x = torch.randn(T, H)
    model(x).sum().backward()
    sent = dispatch_stats(model).bytes_sent
    with Monitor(run_dir, model, device=CPU, steps=2) as monitor:
        for step in (1, 2):
            model(x).sum().backward()
            moe_layer.update_balance(model)
            monitor.end_step(step, **VALUES)
            with monitor.paused(), torch.no_grad():
                model(x)
    return sent, flops_per_token(model)


def test_dispatch_figures_are_a_steps_own_and_sharding_changes_no_flops(tmp_path):
    (first, flops), (second, _) = run_ranks(dispatch, 2, tmp_path)
    assert first > 0
    assert [record["comm/dispatch_bytes"] for record in lines(tmp_path)] == [round((first + second) / 2)] * 2
    assert all(record["comm/dispatch_ms"] > 0 for record in lines(tmp_path))
    assert flops == flops_per_token(tiny_model())


@pytest.mark.gpu
def test_on_a_gpu_no_step_waits_and_the_figures_are_the_devices(tmp_path):
    device = torch.device("cuda", torch.cuda.current_device())
    model = tiny_model(device)
    model(torch.randn(T, H, device=device))
    moe_layer.update_balance(model)
    loss = torch.zeros((), device=device)

    def step(number, cycles):
        with monitor.phase("forward"):
            torch.cuda._sleep(cycles)
            loss.add_(1)
        with monitor.phase("backward"):
            pass
        monitor.end_step(number, loss=loss, grad_norm=loss.bfloat16(), lr=0.1, tokens=T, skipped=loss > 3)

    with Monitor(tmp_path, model, device=device, steps=4, dtype=torch.bfloat16) as monitor:
        step(1, 1)  # loading a kernel waits for the device
        monitor.flush()
        torch.stack([torch.empty(256, dtype=torch.uint8, pin_memory=True) for _ in range(8)])  # and pinning may
        began = time.perf_counter()
        torch.cuda.set_sync_debug_mode("error")
        try:
            for number in (2, 3, 4):
                step(number, 500_000_000)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not torch.cuda.current_stream().query()
    elapsed_ms = 1000 * (time.perf_counter() - began)
    records = lines(tmp_path)
    assert [(r["loss"], r["grad_norm"], r["skipped"]) for r in records] == [(1, 1, 0), (2, 2, 0), (3, 3, 0), (4, 4, 1)]
    assert 0.5 * elapsed_ms < sum(record["time/forward_ms"] for record in records[1:]) < elapsed_ms
    assert all(sum(load) == T * K for load in records[-1]["expert_load"])
    assert ("mfu" in records[0]) == (peak_tflops(torch.cuda.get_device_name(), torch.bfloat16) is not None)
