"""Fits a job to its GPUs from its settings alone: no GPU is used, and no weight is read."""

from moe_layer.train.planning.plan import Plan, plan_job
from moe_layer.train.planning.storage import Storage, plan_storage

__all__ = ["Plan", "Storage", "plan_job", "plan_storage"]
