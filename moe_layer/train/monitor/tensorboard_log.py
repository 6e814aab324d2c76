"""Writes the metrics for TensorBoard, under the names that they have in wandb."""

import textwrap
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from moe_layer.metrics.record import EXPERT_LOAD, Record, scalars
from moe_layer.train.monitor import heat_map
from moe_layer.train.monitor.metrics_file import Sample

FOLDER = "tensorboard"


class TensorBoardLog:
    def __init__(self, run_dir: Path, start_step: int) -> None:
        # TensorBoard then hides what an earlier job wrote about the steps that will run again.
        self._writer = SummaryWriter(
            str(run_dir / FOLDER), purge_step=start_step + 1 if start_step else 0, flush_secs=10
        )

    def write(self, record: Record, samples: list[Sample]) -> None:
        step = record["step"]
        for name, value in scalars(record).items():
            if name != "step":
                self._writer.add_scalar(name, value, step)
        if EXPERT_LOAD in record:
            self._writer.add_image(EXPERT_LOAD, heat_map.pixels(record[EXPERT_LOAD]), step, dataformats="HWC")
        for number, sample in enumerate(samples, 1):
            # Indented, it is a block of code, and nothing in it is read as Markdown.
            blocks = (f"{part}:\n\n{textwrap.indent(text, '    ', bool)}" for part, text in sample._asdict().items())
            self._writer.add_text(f"samples/{number}", "\n\n".join(blocks), step)

    def close(self) -> None:
        self._writer.close()
