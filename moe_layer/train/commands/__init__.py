"""The subcommands of `moe-layer` that take a job's settings or its run."""
