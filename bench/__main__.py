"""Runs loaderpool and its peers on the same work. Rewrites each table in the docs whose parts all have a result."""

import argparse
import json
from typing import Any

from bench import cluster, costs, drop_in, image_peers, language, report, speed
from bench.isolation import in_fresh_process
from bench.jobs import ALL
from bench.peers import PEERS
from bench.workloads import WORKLOADS

# The loop's pause at each step, in seconds: none, and enough to let the prefetched batches pile up.
MEMORY = {
    "images": ("images", 0),
    "images, slow loop": ("images", 0.03),
    "JPEG": ("jpeg", 0),
    "JPEG, slow loop": ("jpeg", 0.12),
}


def main() -> None:
    parts = [*ALL, *WORKLOADS, "language", "image-peers", "wait", "memory", "scaling", "cluster"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of: {', '.join(parts)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="+", choices=list(PEERS)[1:], help="beside loaderpool and torch")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    peers = arguments.peers and [peer for peer in PEERS if peer in ("loaderpool", "torch", *arguments.peers)]
    saved = report.ROOT / "build/bench.json"
    saved.parent.mkdir(exist_ok=True)
    results: dict[str, Any] = json.loads(saved.read_text()) if arguments.parts and saved.exists() else {}
    for part in arguments.parts or parts:
        if part in ALL:
            results[part] = in_fresh_process(drop_in.measure, part, arguments.rounds)
            print(report.job_table({part: results[part]}), flush=True)
        elif part == "language":
            results[part] = language.measure(arguments.rounds)
            print(report.language_tables(results[part]), flush=True)
        elif part == "image-peers":
            results[part] = in_fresh_process(image_peers.measure, arguments.rounds)
            print(report.row_of_times(results[part]), flush=True)
        elif part == "wait":
            results[part] = in_fresh_process(costs.first_wait, arguments.rounds)
            print(report.row_of_times(results[part]), flush=True)
        elif part == "memory":
            results[part] = {
                label: [in_fresh_process(costs.peak_memory, name, peer, pause) for peer in ("loaderpool", "torch")]
                for label, (name, pause) in MEMORY.items()
            }
            print(report.memory_table(results[part]), flush=True)
        elif part == "scaling":
            results[part] = in_fresh_process(costs.scaling, "tokens", 2)
            print(report.scaling_table(results[part]), flush=True)
        elif part == "cluster":
            results[part] = cluster.measure(arguments.rounds)
            print(*report.cluster_tables(results[part]).values(), sep="\n\n", flush=True)
        else:
            results[part] = result = in_fresh_process(speed.measure, part, arguments.rounds, peers)
            row = ", ".join(f"{peer} {report.duration(timing['seconds'])}" for peer, timing in result.items())
            print(f"{part}: {report.times(report.ratio(part, result))} ({row})", flush=True)
        if not peers:
            saved.write_text(json.dumps(results, indent=1))
    if not peers:
        report.write(results)


if __name__ == "__main__":
    main()
