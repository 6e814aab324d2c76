import gzip
import json
import os
import re
import struct
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from moe_layer.cli import main
from moe_layer.metrics import meter
from moe_layer.train.monitor import WandbConfig
from moe_layer.train.monitor.panels import SECTIONS
from tests.train.monitor.job import lines, train

wandb = pytest.importorskip("wandb")
BLOCK, HEADER = 32 * 1024, struct.Struct("<IHB")


class Server(BaseHTTPRequestHandler):
    """Answers the few requests that a run and a workspace need, and keeps them."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = json.loads(gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body)
        name = re.search(r"(?:query|mutation) (\w+)", request.get("query", "query stream"))[1].lower()
        self.server.requests.append((name, request.get("variables") or request))
        data = self.server.answers.get(name, {})
        answer = json.dumps({"data": data}).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """wandb sees no account and no settings of this machine's, and no server but this one."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Server)
    server.requests, server.status = [], 200
    server.answers = {
        "viewer": {"viewer": {"id": "1", "entity": "team", "username": "me", "teams": {"edges": []}}},
        "getdefaultentity": {"viewer": {"id": "1", "entity": "team"}},
        "createrunfiles": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}},
        "upsertview2": {"upsertView": {"view": {"id": "1", "name": "nw-abc-v"}, "inserted": True}},
    }
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name in [name for name in os.environ if name.startswith("WANDB_") and name != "WANDB_ERROR_REPORTING"]:
        monkeypatch.delenv(name)
    for name in ("HOME", "NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home" / name))
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    monkeypatch.setenv("WANDB_X_DISABLE_META", "true")
    monkeypatch.chdir(tmp_path)
    yield server
    wandb.teardown()
    server.shutdown()
    server.server_close()


def read_offline(folder):
    """The records of a .wandb file: after a header, blocks of fragments, each with a header of its own."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("*.wandb")
    data, at, pending, records = file.read_bytes(), 7, b"", []
    while at + HEADER.size <= len(data):
        _, length, kind = HEADER.unpack_from(data, at)
        pending += data[at + HEADER.size : at + HEADER.size + length]
        at += HEADER.size + length
        if kind in (1, 4):  # whole, or the last fragment
            records.append(Record.FromString(pending))
            pending = b""
        if -at % BLOCK < HEADER.size:
            at += -at % BLOCK
    run = next(record.run for record in records if record.HasField("run"))
    history = [
        {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    return run, history


def offline_runs(run_dir):
    wandb.teardown()  # closes the files
    return [read_offline(folder) for folder in sorted((run_dir / "wandb").glob("offline-run-*"))]


def saved_workspace(server):
    (request,) = [variables for name, variables in server.requests if name == "upsertview2"]
    return request, json.loads(request["spec"])["section"]["panelBankConfig"]["sections"]


def test_an_offline_run_holds_the_metric_of_every_panel_in_the_saved_workspace(tmp_path, server, monkeypatch, capsys):
    pytest.importorskip("wandb_workspaces")
    constants = meter.Constants
    monkeypatch.setattr(meter, "Constants", lambda *fields: constants(*fields[:-1], peak_tflops=0.001))
    config = WandbConfig(mode="offline", project="tiny", tags=["a"])
    train(tmp_path / "first", 4, wandb=config, config={"train": {"steps": 4}})
    ((run, history),) = offline_runs(tmp_path / "first")
    assert not server.requests
    assert (run.project, run.display_name, list(run.tags)) == ("tiny", "first", ["a"])
    assert {item.key: json.loads(item.value_json) for item in run.config.update}["train"] == {"steps": 4}
    for row, record in zip(history, lines(tmp_path / "first"), strict=True):
        assert (row["_step"], row["loss"], row.get("eval_loss")) == (
            record["step"],
            record["loss"],
            record.get("eval_loss"),
        )
        assert [row["layer_imbalance/00"], row["layer_imbalance/01"]] == record["layer_imbalance"]
        assert row["mfu"] == pytest.approx(record["tflops_per_gpu"] / 0.001)
    assert list((tmp_path / "first/wandb").glob(f"offline-run-*/files/{history[-1]['expert_load.path']}"))

    page = next((tmp_path / "first/wandb").glob(f"offline-run-*/files/{history[-1]['samples.path']}"))
    assert "<b>*Say* &lt;b&gt;</b>\nstep\n\x1b[2J4" in page.read_text()

    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    assert main(["dashboard", "--project", "tiny"]) == 0
    assert capsys.readouterr().out.endswith(f":{server.server_port}/team/tiny?nw=abc\n")
    request, sections = saved_workspace(server)
    assert (request["entityName"], request["projectName"]) == ("team", "tiny")
    assert [(s["name"], len(s["panels"])) for s in sections] == [(name, len(row)) for name, row in SECTIONS.items()]
    logged = {key.partition(".")[0] for key in history[-1]} | {"time/forward_backward_ms"}  # of CUDA graphs alone
    of_one_rank = [section for section in sections if section["name"] != "Balance of the ranks"]
    for panel in (panel["config"] for section in of_one_rank for panel in section["panels"]):
        if pattern := panel.get("metricRegex"):
            assert panel["useMetricRegex"]
            assert len([key for key in logged if re.search(pattern, key)]) == 2
        else:
            assert set(panel.get("metrics") or panel["mediaKeys"]) <= logged


def test_a_resumed_job_continues_the_run_and_a_fresh_start_does_not(tmp_path):
    found = []
    for steps, start_step in [(2, 0), (4, 2), (1, 0)]:
        train(tmp_path / "run", steps, start_step, wandb=WandbConfig(mode="offline"))
        found += offline_runs(tmp_path / "run")
        (tmp_path / "run/wandb").rename(tmp_path / f"wandb-{steps}")
    (first, _), (second, history), (third, _) = found
    assert first.run_id == second.run_id != third.run_id
    assert [row["_step"] for row in history] == [3, 4]


def test_online_a_resumed_job_sends_only_the_steps_that_the_server_lacks(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    (tmp_path / "wandb.json").write_text('{"format_version": 1, "id": "abcd1234"}')
    counts = {"logLineCount": 0, "historyLineCount": 3, "eventsLineCount": 0}
    tails = {"historyTail": json.dumps([json.dumps({"_step": 3})]), "eventsTail": "[]", "wandbConfig": '{"t": {}}'}
    bucket = {"id": "1", "name": "abcd1234", "config": "{}", "summaryMetrics": "{}", **counts, **tails}
    project = {"id": "1", "name": "moe_layer", "entity": {"id": "1", "name": "team"}}
    server.answers["runresumestatus"] = {"model": {**project, "bucket": bucket}}
    server.answers["upsertbucket"] = {"upsertBucket": {"bucket": {**bucket, "project": project}}}
    train(tmp_path, 5, start_step=2, wandb=WandbConfig(mode="online"))
    assert {variables["name"] for name, variables in server.requests if name == "runresumestatus"} == {"abcd1234"}
    streams = [body.get("files", {}).get("wandb-history.jsonl") for name, body in server.requests if name == "stream"]
    assert [json.loads(line)["_step"] for stream in streams if stream for line in stream["content"]] == [4, 5]


def test_online_without_an_account_logs_offline_and_asks_nobody(tmp_path, server, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    train(tmp_path, 1, wandb=WandbConfig(mode="online"))
    assert re.search(r"no account is logged in.*\n.*`wandb sync .*offline-run-", capsys.readouterr().err)
    assert len(offline_runs(tmp_path)[0][1]) == 1
    assert not server.requests


@pytest.mark.parametrize("status", [401, pytest.param(503, marks=pytest.mark.slow)])
def test_a_server_that_refuses_or_is_down_does_not_stop_the_job(tmp_path, server, monkeypatch, capsys, status):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setattr("moe_layer.train.monitor.wandb_log._SECONDS_TO_CONNECT", 3.0)
    server.status = status
    train(tmp_path, 1, wandb=WandbConfig(mode="online"))
    assert "cannot go online" in capsys.readouterr().err
    assert len(offline_runs(tmp_path)[0][1]) == 1


@pytest.mark.slow
@pytest.mark.timeout(30)
def test_a_failed_start_that_never_ends_does_not_hold_the_job_up(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setattr("moe_layer.train.monitor.wandb_log._SECONDS_TO_CONNECT", 3.0)
    server.status, teardown = 401, wandb.teardown
    with monkeypatch.context() as patch:
        patch.setattr(wandb, "teardown", lambda: (teardown(), threading.Event().wait()))
        train(tmp_path, 1, wandb=WandbConfig(mode="online"))
    assert len(offline_runs(tmp_path)[0][1]) == 1


def test_training_outlives_a_wandb_that_stops_working(tmp_path, monkeypatch, capsys):
    def broken(*args, **kwargs):
        raise BrokenPipeError

    monkeypatch.setattr(wandb.Run, "log", broken)
    assert len(lines(train(tmp_path, 3, wandb=WandbConfig(mode="offline")))) == 3
    assert capsys.readouterr().err.count("wandb: stopped working (BrokenPipeError)") == 1


def test_the_dashboard_needs_an_account_and_names_the_alternative(server, capsys):
    pytest.importorskip("wandb_workspaces")
    with pytest.raises(SystemExit):
        main(["dashboard"])
    assert re.search("wandb login.*moe-layer report", capsys.readouterr().err)
    assert not server.requests


@pytest.mark.parametrize("mode", ["off", "disabled", False, "False"])
def test_off_needs_no_wandb(tmp_path, monkeypatch, mode):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert len(lines(train(tmp_path, 1, wandb=WandbConfig(mode=mode)))) == 1
    with pytest.raises(ValueError, match="pip install wandb"):
        WandbConfig(mode="offline").check()
    with pytest.raises(ValueError, match=r"wandb\.mode must be one of"):
        WandbConfig(mode="on").check()
