"""`moe-layer bench`: the routed experts or the whole layer, beside the floor and the peers."""

import argparse

from moe_layer.bench import command, timing
from moe_layer.bench.baselines import CONTENDERS, WHOLE_LAYERS
from moe_layer.bench.cases import FLOOR, Case
from moe_layer.bench.harness import Settings
from moe_layer.bench.workloads import PRESETS, STANDARD, find_workload

_PACKAGES = ("transformers", "liger-kernel", "sonic-moe", "quack-kernels")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(option: str, about: str, **options: object) -> None:
        parser.add_argument(option, nargs="+", help=about, **options)  # type: ignore[arg-type]

    add("--workloads", f"TxHxIxExK or {', '.join(PRESETS)} (default: the first four on a GPU)", metavar="NAME")
    add("--tokens", "run each workload at these token counts instead of its own", type=int, metavar="T")
    names = [name for name in CONTENDERS if name != FLOOR]
    add("--contenders", f"{', '.join(names)} (default: all; torch only on a CPU)", choices=names, metavar="NAME")
    add("--passes", "forward is the training forward (default: both)", choices=("both", "forward", "backward"))
    add("--routing", "skewed: the busiest expert has 3 times the mean (default: even)", choices=("even", "skewed"))
    add("--scope", "layer: with the router and the balance loss (default: block)", choices=("block", "layer"))
    parser.add_argument("--full-search", action="store_true", help="let peers try all their tiles; raise --timeout too")
    command.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    settings = Settings(passes=list(dict.fromkeys(args.passes or ["both"])), full_search=args.full_search)
    return command.run(args, _cases(args), settings, _PACKAGES)


def _cases(args: argparse.Namespace) -> list[Case]:
    device = timing.default_device()
    on_gpu, dtype = device.type == "cuda", command.chosen_dtype(args, device)
    names = args.contenders or [name for name in CONTENDERS if name != FLOOR and not (on_gpu and name == "torch")]
    cases = []
    for text in args.workloads or (STANDARD if on_gpu else ["tiny"]):
        for tokens in args.tokens or [None]:
            workload = find_workload(text, dtype, tokens)
            cases.append(Case(workload, CONTENDERS[FLOOR], device))
            cases += [
                Case(workload, CONTENDERS[name], device, scope, routing)
                for name in names  # outermost: after a frugal rival, a variant would seem quicker than its twin
                for scope in args.scope or ["block"]
                for routing in args.routing or ["even"]
                if scope == "block" or name in WHOLE_LAYERS
            ]
    return list(dict.fromkeys(cases))
