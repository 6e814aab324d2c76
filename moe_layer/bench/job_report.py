"""The results of `bench job`, as text."""

from typing import Any

from moe_layer.bench.forced_routing import REBALANCED, SKEWED
from moe_layer.bench.trace import Profile


def report(results: dict[str, Any]) -> str:
    lines = ["", f"{'':36}{'tokens/s per GPU':>18}{'MFU':>8}{'step ms':>10}{'optimizer':>11}{'exposed':>9}"]
    for name, speed in results["wires"].items():
        mfu = f"{speed['mfu']:8.1%}" if "mfu" in speed else f"{'-':>8}"
        optimizer = f"{speed['time/optimizer_ms']:11,.0f}" if "time/optimizer_ms" in speed else f"{'-':>11}"
        times = f"{speed['time/step_ms']:10,.0f}{optimizer}{speed['comm/exposed_ms']:9,.0f}"
        lines.append(f"{name:36}{speed['tokens_per_s_per_gpu']:18,.0f}{mfu}{times}")
    if "modelled link" in results["wires"]:
        lines.append("The link is a MODEL of NCCL on NVLink, for the tokens and for FSDP2's collectives.")
    if any("skewed" in name for name in results["wires"]):
        lines.append(f"Rank 0 is given {SKEWED} times the mean load, and {REBALANCED} where experts are rebalanced.")
    if memory := results.get("memory_gib"):
        lines.append("Peak GiB: " + ", ".join(f"{size:.1f} {name}" for name, size in memory.items()))
    spared = f", but for {results['spared_layers']} at the level before" if results["spared_layers"] else ""
    lines.append(f"The layers ran with recompute={results['recompute']}{spared}.")
    lines.append(f"The first step ended {results['first_step_seconds']:.0f} s after the process started.")
    return "\n".join(lines)


def report_profile(profile: Profile, kernels: int) -> str:
    total = sum(profile.kinds.values())
    lines = [
        "",
        f"In a profiled step like the last row's, the GPU was idle for {profile.idle_share:.1%} of the time.",
    ]
    lines += [f"{ms:10,.1f} ms{ms / total:7.1%}  {kind}" for kind, ms in profile.kinds.items()]
    lines += [f"{each.ms:10,.1f} ms{each.calls:7,.0f}× {each.name[:100]}" for each in profile.kernels[:kernels]]
    return "\n".join(lines)
