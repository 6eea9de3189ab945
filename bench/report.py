"""Writes the results into docs/performance.md and docs/cluster.md, and into the README's headline and chart."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from bench.jobs import ALL, JOBS, OVERHEADS, SPELLINGS
from bench.workloads import WORKLOADS

ROOT = Path(__file__).parents[1]
COLUMNS = ["loaderpool", "torch", "torch, no workers", "torchdata", "Grain", "SPDL", "limit"]
CPU_ROWS = ["tabular", "tokens", "ragged", "images", "jpeg"]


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


def job_ratio(result: dict[str, dict[str, float]]) -> float:
    """Each loader with the number of workers that suits it best."""
    return min(result["torch"].values()) / min(result["loaderpool"].values())


def job_table(results: dict[str, Any]) -> str:
    def cell(by_workers: dict[str, float]) -> str:
        return " / ".join(map(duration, by_workers.values()))

    rows = [
        [
            ALL[name].title,
            str(ALL[name].batch_size or ""),
            *map(cell, result.values()),
            f"**{times(job_ratio(result))}**",
        ]
        for name, result in results.items()
    ]
    return table(["Job", "Batch", "loaderpool", "torch", "Ratio"], rows)


def spelling_table(results: dict[str, Any]) -> str:
    cells: dict[tuple[str, str], list[str]] = {}
    for name, result in results.items():
        job = SPELLINGS[name]
        cells.setdefault((job.title, str(job.batch_size)), []).append(
            f"{name.partition('/')[2]} **{times(job_ratio(result))}**"
        )
    return table(["Job", "Batch", "Ratio of each spelling"], [[*job, ", ".join(each)] for job, each in cells.items()])


def row_of_times(by_loader: dict[str, float]) -> str:
    return table(list(by_loader), [[duration(seconds) for seconds in by_loader.values()]])


def language_tables(result: dict[str, Any]) -> str:
    rates, costs = result["rates"], result["costs"]
    rows = [
        [
            peer,
            *(f"{round(rate, -2):,.0f}" for rate in by_workers),
            *(
                f"**{times(max(by_workers) / max(rates[rival]))}**" * ("loaderpool" in peer)
                for rival in ("litdata", "Grain")
            ),
        ]
        for peer, by_workers in rates.items()
    ]
    header = ["Rows a second", "No workers", "1", "2", "Against litdata", "Against Grain"]
    return f"{table(header, rows)}\n\n{table(list(costs), [list(costs.values())])}"


def speed_table(speeds: dict[str, Any]) -> str:
    rows = []
    for name, result in speeds.items():
        cells = [duration(result[peer]["seconds"]) if peer in result else "" for peer in COLUMNS]
        title, options = WORKLOADS[name].title, WORKLOADS[name].options
        title += "".join(f", with `{option}={value}`" for option, value in options.items() if option not in title)
        rows.append([title, *cells, f"**{times(ratio(name, result))}**"])
    return table(["Workload", *COLUMNS, "Ratio"], rows)


def cpu_table(speeds: dict[str, Any]) -> str:
    pairs = {name: [speeds[name][peer]["cpu"] for peer in COLUMNS[:2]] for name in CPU_ROWS if name in speeds}
    rows = [[WORKLOADS[name].title, duration(a), duration(b), f"{a / b:.0%}"] for name, (a, b) in pairs.items()]
    return table(["Workload", "loaderpool", "torch", "Share"], rows)


def memory_table(memory: dict[str, list[float]]) -> str:
    rows = [[label, f"{a:.0f} MiB", f"{b:.0f} MiB", f"{a / b:.0%}"] for label, (a, b) in memory.items()]
    return table(["Workload", "loaderpool", "torch", "Share"], rows)


def scaling_table(scaling: dict[str, Any]) -> str:
    rows = [[label, *(duration(x) for peer in COLUMNS[:2] for x in result[peer])] for label, result in scaling.items()]
    return table(["tokens with", "loaderpool", "of which the loop's CPU", "torch", "of which the loop's CPU"], rows)


def cluster_tables(result: dict[str, Any]) -> dict[str, str]:
    speeds, limits = [], []
    for name, timings in result["speeds"].items():
        ours, theirs = timings.values()
        both = [duration(timing[what]) for what in ("seconds", "cpu") for timing in (ours, theirs)]
        speeds.append(
            [WORKLOADS[name].title, *both[:2], f"**{times(theirs['seconds'] / ours['seconds'])}**", *both[2:]]
        )
        # A batch keeps the trainer busy for its CPU time or its time on the wire, whichever is longer.
        usable = [ours["worker"] / max(ours["cpu"], 8 * ours["bytes"] / (gbit * 1e9)) for gbit in (25, 100)]
        measured = f"{ours['bytes'] / 1e6:.3g} MB", duration(ours["cpu"]), duration(ours["worker"])
        limits.append(
            [WORKLOADS[name].title, *measured, *(f"{count:.0f}" if count >= 1 else "under 1" for count in usable)]
        )
    rates = {int(workers): rate for workers, rate in result["scaling"].items()}
    linear = [f"{rate / workers / (rates[min(rates)] / min(rates)):.0%}" for workers, rate in rates.items()]
    return {
        "speed": table(["Workload", "loaderpool", "Ray Data", "Ratio", "Trainer's CPU", "with Ray Data"], speeds),
        "scaling": table(
            ["Workers", *map(str, rates)],
            [["Samples a second", *(f"{rate:.0f}" for rate in rates.values())], ["Of linear", *linear]],
        ),
        "limits": table(["Workload", "Batch", "Trainer's CPU", "Worker's time", "25 Gbit/s", "100 Gbit/s"], limits),
    }


def machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    names = "numpy", "torch", "torchdata", "grain", "spdl-core", "litdata"
    packages = ", ".join(f"{name} {version(name)}" for name in names)
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else platform.machine()}, with Linux "
        f"{platform.release().split('-')[0]}, Python {platform.python_version()},\n{packages}."
    )


def settings(name: str, result: dict[str, dict[str, float]]) -> str:
    """What a job's ratio was measured with."""
    ours, theirs = (min(result[peer], key=result[peer].__getitem__) for peer in ("loaderpool", "torch"))
    workers = f"num_workers={ours}" + (f" (torch: {theirs})" if theirs != ours else "")
    options = [f"{option}={value}" for option, value in JOBS[name].options.items()]
    return ", ".join([f"batch_size={JOBS[name].batch_size}", workers, *options])


def chart(jobs: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    ratios, grey = [job_ratio(result) for result in jobs.values()], "#5f6368"
    figure = Figure(figsize=(8.5, 0.44 * len(jobs) + 0.6), layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(jobs)), [value - 1 for value in ratios], 0.6, left=1, color="#0b6bcb")
    for row, ((name, result), value) in enumerate(zip(jobs.items(), ratios)):
        left = {"xy": (0, row), "xycoords": axes.get_yaxis_transform(), "textcoords": "offset points", "ha": "right"}
        axes.annotate(JOBS[name].title.replace("`", ""), xytext=(-8, 1), **left)
        axes.annotate(settings(name, result), xytext=(-8, -10), fontsize=8, color=grey, **left)
        right = {"xy": (max(value, 1), row), "textcoords": "offset points"}
        ours, theirs = (duration(min(result[peer].values())) for peer in ("loaderpool", "torch"))
        axes.annotate(times(value), xytext=(5, 1), fontweight="bold", **right)
        axes.annotate(f"{theirs} → {ours}", xytext=(5, -10), fontsize=8, color=grey, **right)
    axes.set(xscale="log", xlim=(min(1, *ratios), 3 * max(ratios)), ylim=(len(jobs) - 0.4, -0.6), yticks=[])
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Batches a second, against torch's DataLoader (log scale)")
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=110)


def headline(jobs: dict[str, Any]) -> str:
    ratios = {name: job_ratio(result) for name, result in jobs.items()}
    return (
        "With only the import changed, a `Dataset` of your own that opens JPEG files and applies ImageNet's usual "
        f"augmentation\nloads {times(ratios['photos'])} as fast as with torch's loader, and one over arrays "
        f"{times(ratios['rows'])}. These {len(ratios)} jobs range from {times(min(ratios.values()))} to "
        f"{times(max(ratios.values()))}."
    )


def _fill(page: Path, sections: dict[str, str]) -> None:
    text = page.read_text()
    for name, body in sections.items():
        before, _, rest = text.partition(opening := f"<!-- {name} -->\n")
        text = f"{before}{opening}{body}\n{rest[rest.index(f'<!-- /{name} -->') :]}"
    page.write_text(text)


def write(results: dict[str, Any]) -> None:
    """Leaves a table as it is if one of its parts has no result."""

    def all_of(names: Any) -> dict[str, Any] | None:
        return {name: results[name] for name in names} if results.keys() >= set(names) else None

    speeds, jobs = all_of(WORKLOADS), all_of(JOBS)
    sections = {
        "jobs": (job_table, jobs),
        "spellings": (spelling_table, all_of(SPELLINGS)),
        "overheads": (job_table, all_of(OVERHEADS)),
        "language": (language_tables, results.get("language")),
        "image-peers": (row_of_times, results.get("image-peers")),
        "wait": (row_of_times, results.get("wait")),
        "speed": (speed_table, speeds),
        "cpu": (cpu_table, speeds),
        "memory": (memory_table, results.get("memory")),
        "scaling": (scaling_table, results.get("scaling")),
    }
    if filled := {name: show(result) for name, (show, result) in sections.items() if result}:
        _fill(ROOT / "docs/performance.md", {"machine": machine(), **filled})
    if "cluster" in results:
        _fill(ROOT / "docs/cluster.md", cluster_tables(results["cluster"]))
    if jobs:
        _fill(ROOT / "README.md", {"headline": headline(jobs)})
        chart(jobs, ROOT / "docs/performance.png")
