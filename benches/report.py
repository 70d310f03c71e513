"""Turns the output of `compare` into the tables and the plot of docs/performance.md.

report.py PLOT.svg RESULTS.csv...
"""

import csv
import itertools
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt


class Case(NamedTuple):
    output: str
    ranks: int
    hidden: int
    tokens: int


# Microseconds by side, case and variant.
Times = dict[str, dict[Case, dict[str, float]]]


def read(files: list[Path]) -> tuple[str, Times]:
    """The GPU's name and the times. Exits if any result was wrong."""
    gpu = ""
    times: Times = defaultdict(lambda: defaultdict(dict))
    for file in files:
        gpu, *lines = file.read_text().splitlines()
        for ranks, hidden, tokens, output, side, variant, time, wrong in csv.reader(lines):
            case = Case(output, int(ranks), int(hidden), int(tokens))
            if int(wrong):
                sys.exit(f"{side} ({variant}) got {wrong} values wrong in {case}")
            times[side][case][variant] = float(time)
    return gpu, times


def best(times: Times, side: str) -> dict[Case, float]:
    return {case: min(variants.values()) for case, variants in sorted(times[side].items())}


def print_table(ours: dict[Case, float], theirs: dict[Case, float], output: str) -> None:
    cases = [case for case in ours if case.output == output]
    tokens = sorted({case.tokens for case in cases})
    print(f"\n| Ranks | Hidden | {' | '.join(map(str, tokens))} |")
    print("|---" * (2 + len(tokens)) + "|")
    for (ranks, hidden), row in itertools.groupby(cases, lambda case: (case.ranks, case.hidden)):
        cells = (f"{ours[c]:.1f} / {theirs[c]:.1f} (**{theirs[c] / ours[c]:.2f}**)" for c in row)
        print(f"| {ranks} | {hidden} | {' | '.join(cells)} |")
    ratios = [theirs[case] / ours[case] for case in cases]
    print(f"\n{output}: geometric mean {statistics.geometric_mean(ratios):.2f}, {span(ratios)}.")


def span(values: list[float]) -> str:
    return f"{min(values):.2f} to {max(values):.2f}"


def print_summary(times: Times) -> None:
    ours, scaling = best(times, "mdtrt"), best(times, "scaling")
    longer = {case: case._replace(tokens=10 * case.tokens) for case in scaling}
    rows = {
        "The planner's choice over our best algorithm": [
            times["mdtrt"][case]["planned"] / time for case, time in ours.items()
        ],
        "Our all-reduce, an add and a norm kernel, over fused (1 to 32 tokens)": [
            time / ours[case] for case, time in best(times, "unfused").items()
        ],
        "Ten times the tokens (2, 20, 200, 2000)": [
            scaling[longer[case]] / time
            for case, time in scaling.items()
            if longer[case] in scaling
        ],
        "Host µs in `enqueue`, beyond launching an empty kernel": [
            host["new addresses"] - host["launch"] for host in times["host"].values()
        ],
        "The same when each pass over the layers has a new shape": [
            host["new shape"] - host["launch"] for host in times["host"].values()
        ],
    }
    print("\n| Also measured | Range |\n|---|---|")
    for name, values in rows.items():
        print(f"| {name} | {span(values)} |")


def plot(gpu: str, times: Times, file: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mdtrt"})
    sizes = sorted({case.ranks for case in times["mdtrt"]})
    figure, panels = plt.subplots(1, len(sizes), figsize=(9, 3), sharey=True, squeeze=False)
    for panel, ranks in zip(panels[0], sizes, strict=True):
        for side, label in [("flashinfer", "FlashInfer"), ("mdtrt", "mdtrt")]:
            line = {
                c.tokens: t for c, t in best(times, side).items() if c[:3] == ("bf16", ranks, 8192)
            }
            panel.loglog(list(line), list(line.values()), marker="o", label=label)
        panel.set(title=f"{ranks} ranks", xlabel="tokens")
        panel.set_xticks(list(line), list(map(str, line)))
        panel.minorticks_off()
    panels[0][0].set_ylabel("µs a call")
    panels[0][0].legend(loc="upper left")
    figure.suptitle(f"Fused all-reduce + RMSNorm, bf16, hidden 8192, ranks sharing one {gpu}")
    figure.tight_layout()
    figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    gpu, times = read([Path(name) for name in sys.argv[2:]])
    print(f"{gpu}: µs a call by tokens, as mdtrt / FlashInfer (their time over ours)")
    for output in ["bf16", "fp8"]:
        print_table(best(times, "mdtrt"), best(times, "flashinfer"), output)
    print_summary(times)
    plot(gpu, times, Path(sys.argv[1]))


if __name__ == "__main__":
    main()
