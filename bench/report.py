"""Writes the results into docs/performance.md, its chart, and the README's headline."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from bench.workloads import WORKLOADS

ROOT = Path(__file__).parents[1]
COLUMNS = ["loaderpool", "torch", "torch, no workers", "torchdata", "Grain", "SPDL", "limit"]
HEADLINE = ["tabular", "tokens", "ragged", "images", "jpeg", "uneven", "storage"]


def duration(seconds: float) -> str:
    if seconds < 0.001:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def times(value: float) -> str:
    return f"{value:.2f}x" if value < 3 else f"{value:.1f}x"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def ratio(name: str, result: dict[str, Any]) -> float:
    rivals = ["torch"] if WORKLOADS[name].tensors else ["torch", "Grain", "SPDL"]
    return min(result[peer]["seconds"] for peer in rivals if peer in result) / result["loaderpool"]["seconds"]


def speed_table(speeds: dict[str, Any]) -> str:
    rows = []
    for name, result in speeds.items():
        cells = [duration(result[peer]["seconds"]) if peer in result else "" for peer in COLUMNS]
        target = WORKLOADS[name].target
        verdict = f"{target}x" if ratio(name, result) >= target else f"{target}x, **missed**"
        rows.append([WORKLOADS[name].title, *cells, f"**{times(ratio(name, result))}**", verdict])
    return table(["Workload", *COLUMNS, "Ratio", "Target"], rows)


def cpu_table(speeds: dict[str, Any]) -> str:
    pairs = {name: [speeds[name][peer]["cpu"] for peer in COLUMNS[:2]] for name in HEADLINE[:5] if name in speeds}
    rows = [[WORKLOADS[name].title, duration(a), duration(b), f"{a / b:.0%}"] for name, (a, b) in pairs.items()]
    return table(["Workload", "loaderpool", "torch", "Share"], rows)


def memory_table(memory: dict[str, list[float]]) -> str:
    rows = [[label, f"{a:.0f} MiB", f"{b:.0f} MiB", f"{a / b:.0%}"] for label, (a, b) in memory.items()]
    return table(["Workload", "loaderpool", "torch", "Share"], rows)


def scaling_table(scaling: dict[str, Any]) -> str:
    rows = [[label, *(duration(x) for peer in COLUMNS[:2] for x in result[peer])] for label, result in scaling.items()]
    return table(["tokens with", "loaderpool", "of which the loop's CPU", "torch", "of which the loop's CPU"], rows)


def machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ", ".join(f"{name} {version(name)}" for name in ("numpy", "torch", "torchdata", "grain", "spdl-core"))
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else platform.machine()}, with Linux "
        f"{platform.release().split('-')[0]}, Python {platform.python_version()},\n{packages}."
    )


def chart(speeds: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    colours = {
        "loaderpool": "#0b6bcb",
        "torch, no workers": "#9aa0a6",
        "torchdata": "#c9cdd2",
        "Grain": "#e0a030",
        "SPDL": "#5aa469",
    }
    figure = Figure(figsize=(8, 6.5), layout="constrained")
    axes = figure.subplots()
    for slot, (peer, colour) in enumerate(colours.items()):
        values = [speeds[name]["torch"]["seconds"] / speeds[name][peer]["seconds"] for name in HEADLINE]
        places = [row + (slot - 2) * 0.17 for row in range(len(HEADLINE))]
        bars = axes.barh(places, [value - 1 for value in values], 0.16, left=1, color=colour, label=peer)
        axes.bar_label(
            bars, [times(value) for value in values], padding=3, fontsize=8, fontweight="bold" if not slot else None
        )
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(HEADLINE)), [WORKLOADS[name].title for name in HEADLINE])
    axes.set_xlim(axes.get_xlim()[0] / 1.8, axes.get_xlim()[1] * 1.5)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Batches a second, against torch's DataLoader with as many workers (log scale)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def _fill(page: Path, sections: dict[str, str]) -> None:
    text = page.read_text()
    for name, body in sections.items():
        before, _, rest = text.partition(opening := f"<!-- {name} -->\n")
        text = f"{before}{opening}{body}\n{rest[rest.index(f'<!-- /{name} -->') :]}"
    page.write_text(text)


def write(results: dict[str, Any]) -> None:
    speeds = {name: results["speed"][name] for name in WORKLOADS}
    sections = {
        "machine": machine(),
        "speed": speed_table(speeds),
        "cpu": cpu_table(speeds),
        "memory": memory_table(results["memory"]),
        "scaling": scaling_table(results["scaling"]),
    }
    _fill(ROOT / "docs/performance.md", sections)
    headline = table(
        [WORKLOADS[name].title for name in HEADLINE], [[times(ratio(name, speeds[name])) for name in HEADLINE]]
    )
    _fill(ROOT / "README.md", {"headline": headline})
    chart(speeds, ROOT / "docs/performance.png")
