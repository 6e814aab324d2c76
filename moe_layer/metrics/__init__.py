"""Measures the steps of any training loop: times, throughput, MFU, routing and communication."""

from moe_layer.metrics.meter import StepMeter
from moe_layer.metrics.record import Record, scalars

__all__ = ["Record", "StepMeter", "scalars"]
