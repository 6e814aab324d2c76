"""Loading from the hub, which a server on loopback plays."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

from moe_layer import hf
from moe_layer.cli import main
from moe_layer.hf.weights.stored import hub
from moe_layer.train.data import DataConfig, load_tokenizer
from tests.hf.tiny import build, whole
from tests.ranks import run_ranks
from tests.train.jobs import Job

FIRST, SECOND = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """One model, owner/model. A push lands as soon as the first question about it has been answered."""

    def do_GET(self):
        server = self.server
        if asked := re.fullmatch(r"/api/models/owner/model(?:/revision/(\w+))?", self.path.partition("?")[0]):
            commit = asked[1] if asked[1] in (FIRST, SECOND) else server.main
            server.questions.append(commit)
            server.main = SECOND
            files = [{"rfilename": path.name} for path in (server.folder / commit).iterdir()]
            self.answer("api", json.dumps({"id": "owner/model", "sha": commit, "siblings": files}).encode(), commit)
        elif asked := re.fullmatch(r"/owner/model/resolve/(\w+)/(.+)", self.path):
            commit = server.main if asked[1] == "main" else asked[1]
            server.downloads += [asked[2]] * (self.command == "GET")
            self.answer(asked[2], (server.folder / commit / asked[2]).read_bytes(), commit)
        else:
            self.send_error(404)

    do_HEAD = do_GET

    def answer(self, name, body, commit):
        if name in self.server.failing:
            return self.send_error(503)
        self.send_response(200)
        for header in {
            "X-Repo-Commit": commit,
            "ETag": hashlib.sha1(body).hexdigest(),
            "Content-Length": len(body),
        }.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *args):
        pass


def point_at(address, folder, assign=setattr):
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
    template = f"{address}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(folder / "hub")}
    for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
        assign(constants, name, value)
    assign(hub, "_resolved", {})


@pytest.fixture
def server(tmp_path, monkeypatch):
    for commit, stop in ((FIRST, 7), (SECOND, 9)):
        model = build("qwen3_moe", vocab_size=264)
        model.model.norm.weight.data.fill_(stop)
        model.generation_config.eos_token_id = [stop]
        model.save_pretrained(tmp_path / commit, max_shard_size="300KB")
        load_tokenizer(DataConfig()).save_pretrained(tmp_path / commit)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        vars(server).update(folder=tmp_path, main=FIRST, questions=[], downloads=[], failing=set())
        server.address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(os, "environ", dict(os.environ))
        point_at(server.address, tmp_path, monkeypatch.setattr)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def load_and_save(address, folder):
    point_at(address, folder)
    model = hf.from_pretrained("owner/model", ep_size=2)
    hf.save_pretrained(model, folder / "out")
    return whole(model.state_dict())["model.norm.weight"][0].item(), model.generation_config.eos_token_id


def test_all_ranks_read_one_revision_for_one_question(server, tmp_path):
    assert run_ranks(load_and_save, 2, server.address, tmp_path) == [(7, [7])] * 2
    assert server.questions == [FIRST]
    assert sorted(server.downloads) == sorted(path.name for path in (tmp_path / FIRST).iterdir())
    assert hf.from_pretrained("owner/model").generation_config.eos_token_id == [9]


@pytest.mark.parametrize("failing", ["api", pytest.param("generation_config.json", marks=pytest.mark.slow)])
def test_an_outage_is_an_error_and_its_remedy_works(server, failing, monkeypatch):
    hf.from_pretrained("owner/model")
    server.failing = {failing}
    with pytest.raises(OSError, match="HF_HUB_OFFLINE=1" if failing == "api" else failing):
        hf.from_pretrained("owner/model")
    if failing == "api":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert hf.from_pretrained("owner/model").generation_config.eos_token_id == [7]


class PointingAt:
    def __init__(self, *where):
        self.where = where

    def __call__(self, found):
        point_at(*self.where)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [(), ("lora.rank=2",)])
def test_a_run_stays_with_the_revision_that_it_began_on(server, tmp_path, settings):
    job = Job(tmp_path / "run", "optimizer.lr=0", *settings, model=["model=owner/model"])
    job.run("train.steps=1", ranks=2, patch=PointingAt(server.address, tmp_path))
    assert server.questions == [FIRST]
    job.run("train.steps=2", ranks=2, patch=PointingAt(server.address, tmp_path))
    assert main(["export", str(job.folder), str(tmp_path / "out")]) == 0
    assert set(server.questions) == {FIRST}
    assert torch.all(hf.from_pretrained(tmp_path / "out").model.norm.weight == 7)
