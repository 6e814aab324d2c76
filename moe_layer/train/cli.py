"""The job's entry point."""

import os
import sys
from collections.abc import Sequence
from datetime import timedelta

from moe_layer.train.errors import JobError, blaming_input, explaining_failures
from moe_layer.train.launch.allocator import grow_in_place
from moe_layer.train.launch.world import Launch
from moe_layer.train.settings.arguments import parse
from moe_layer.train.settings.config import check


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the job that `arguments` describe, and returns the exit status."""
    launch = Launch()
    grow_in_place()
    try:
        config = parse(sys.argv[1:] if arguments is None else arguments)
        if config is None:
            return 0
        with blaming_input():
            check(config, launch.size)
        from moe_layer.train.job import run  # slow, so not before the settings are known to be right

        timeouts = timedelta(seconds=config.parallel.timeout), timedelta(seconds=config.parallel.start_timeout)
        with explaining_failures(), launch.join(config.train.device, *timeouts) as world:
            run(config, world)
    except JobError as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        launch.print_once("error: " + " ".join(str(error).split()))
        return 1
    return 0
