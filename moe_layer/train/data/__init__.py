"""From a user's files to batches: files → documents → tokens in a cache → sequences → a step's batch."""

from moe_layer.train.data.batch import Batch, MicroBatch
from moe_layer.train.data.config import DataConfig, DataError
from moe_layer.train.data.loader import Data, HeldOutSet, seq_len_for
from moe_layer.train.data.tokenizer import load_tokenizer

__all__ = ["Batch", "Data", "DataConfig", "DataError", "HeldOutSet", "MicroBatch", "load_tokenizer", "seq_len_for"]
