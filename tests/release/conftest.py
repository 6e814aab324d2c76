import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def release():
    """Tests of what later releases stored override this by a parameter."""
    return "085fb3f"


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """The working directory of a user of the release, with all that it had stored there."""
    with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path
