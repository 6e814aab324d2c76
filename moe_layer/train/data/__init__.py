"""From a user's files to batches: sources → documents → tokens in a cache → packed sequences → a step's batch."""

from moe_layer.train.data.batch import Batch, MicroBatch
from moe_layer.train.data.config import DataConfig, DataError
from moe_layer.train.data.loader import Data, seq_len_for
from moe_layer.train.data.tokenizer import load_tokenizer

__all__ = ["Batch", "Data", "DataConfig", "DataError", "MicroBatch", "load_tokenizer", "seq_len_for"]
