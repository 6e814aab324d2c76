"""The suites of `moe-layer bench`. Each has `add_arguments(parser)` and `run(args)`."""
