import pytest

from moe_layer.train.data import Data, DataConfig
from moe_layer.train.data.tokenizer import byte_tokenizer
from tests.train.data.samples import write_rows


@pytest.fixture(scope="session")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture
def load(tmp_path, tokenizer):
    """Makes a `Data` with a cache of the test's own. `DataConfig` gets its keywords, and `named` as its tokenizer."""

    def load(path=None, *, tokenizer=tokenizer, named=None, **settings):
        config = {key: settings.pop(key) for key in list(settings) if key in DataConfig.__dataclass_fields__}
        config = {"path": path and str(path), "cache_dir": str(tmp_path / ".cache"), "tokenizer": named, **config}
        sizes = {"seq_len": 32, "global_batch_size": 4, "micro_batch_size": 1}
        return Data(DataConfig(**config), tokenizer, **{**sizes, **settings})

    return load


@pytest.fixture
def read(load, tmp_path):
    def read(tokenizer, rows, **settings):
        """The text of the first row of tokens, what the loss covers of it, and the data."""
        path = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        settings = {"seq_len": 4096, "global_batch_size": 1, "eval_fraction": 0} | settings
        data = load(path, tokenizer=tokenizer, **settings)
        (row,) = data.batch(1).micro_batches
        return tokenizer.decode(row.input_ids[0, : row.tokens]), tokenizer.decode(row.labels[row.labels >= 0]), data

    return read
