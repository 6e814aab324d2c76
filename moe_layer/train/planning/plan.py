"""`plan_job`: the micro-batch and the recomputation of a job, and the memory that they take."""

from dataclasses import dataclass, replace

from moe_layer.train.models.source import Source
from moe_layer.train.planning.memory import GIB, memory_parts, usable_bytes
from moe_layer.train.planning.search import choose, remedies
from moe_layer.train.planning.setup import Setup, setup_of
from moe_layer.train.settings.config import Config

_MARGIN_OF_ERROR = 0.1


@dataclass(frozen=True)
class Plan:
    micro_batch_size: int
    recompute: str
    reduces_once: bool
    dispatch: str
    micro_batches: int  # of a rank, in a step
    parts: dict[str, int]  # bytes, at the peak
    usable_bytes: int  # the GPU's, less the CUDA context and NCCL's buffers
    remedies: list[str]  # if it does not fit: changes, each of which is enough
    tied_by: str | None  # the setting under which results depend on the micro-batch, if that kept it from being chosen

    @property
    def peak_bytes(self) -> int:
        """An estimate of `torch.cuda.max_memory_reserved`."""
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.usable_bytes

    @property
    def cannot_fit(self) -> bool:
        """By more than the estimate may be wrong. Between this and `fits`, a job is worth trying."""
        return self.peak_bytes * (1 - _MARGIN_OF_ERROR) > self.usable_bytes

    def lines(self) -> list[str]:
        """For the start of a job's log."""
        parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in self.parts.items() if size >= GIB / 20)
        memory = f"Memory: about {self.peak_bytes / GIB:.1f} of {self.usable_bytes / GIB:.1f} usable GiB on each GPU"
        return [*self.choices(), f"{memory} ({parts})" if parts else memory, *([] if self.fits else [self.advice()])]

    def choices(self) -> list[str]:
        reduced = "once a step" if self.reduces_once or self.micro_batches == 1 else "after each micro-batch"
        lines = [
            f"Plan: train.micro_batch_size={self.micro_batch_size} ({self.micro_batches} a step on each GPU), "
            f"train.recompute={self.recompute}, gradients reduced {reduced}"
        ]
        if self.tied_by:
            lines.append(f"The micro-batch was not chosen for speed, since with {self.tied_by} results depend on it")
        return lines

    def advice(self) -> str:
        """For a plan that does not fit."""
        verdict = "does not fit" if self.cannot_fit else "may not fit"
        need = f"about {self.peak_bytes / GIB:.1f} GiB on each GPU, of which {self.usable_bytes / GIB:.1f} are usable"
        remedy = f"It would fit with {', or with '.join(self.remedies)}" if self.remedies else "It needs larger GPUs"
        return f"This job {verdict}: it needs {need}. {remedy}"


def plan_job(config: Config, source: Source, ranks: int, gpu_bytes: int) -> Plan:
    """Keeps what the settings fix, and changes nothing in them. `gpu_bytes` is a GPU's whole memory."""
    setup = setup_of(config, source, ranks)
    tied_by = None if setup.micro_batch_size else _what_depends_on_the_micro_batch(config, setup)
    if tied_by:
        setup = replace(setup, micro_batch_size=config.train.fallback_micro_batch_size or setup.rows)
    choice = choose(setup, gpu_bytes)
    micro_batches = setup.rows // choice.micro_batch_size
    dispatch, parts = "fixed" if setup.fixed_dispatch else "counted", memory_parts(setup, choice)
    plan = Plan(*choice, dispatch, micro_batches, parts, usable_bytes(gpu_bytes, ranks), [], tied_by)
    return plan if plan.fits else replace(plan, remedies=remedies(setup, gpu_bytes))


def _what_depends_on_the_micro_batch(config: Config, setup: Setup) -> str | None:
    if config.parallel.max_rows is not None:
        return "parallel.max_rows"
    for moe in setup.model.moes:
        if moe.capacity_factor is not None:
            return "moe.capacity_factor"
        if moe.aux_loss_weight > 0 and moe.aux_loss_scope == "micro_batch":
            return "moe.aux_loss_scope=micro_batch"
    return None
