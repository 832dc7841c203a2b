"""Turn the JSON of ``python -m benchmarks.cpu`` into a Markdown table and the manual's plot."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib.figure
import numpy as np

from benchmarks.harness import SHARE_OF_LIMIT, Case, Result
from benchmarks.scans import SCANS

COLOURS = ("#2a6f97", "#e09f3e")


def _rows(report: dict[str, Any]) -> dict[tuple[str, str], dict[str, Result]]:
    """The results of each kind, by scan."""
    rows: dict[tuple[str, str], dict[str, Result]] = defaultdict(dict)
    for fields in report["results"]:
        result = Result(**fields | {"case": Case(**fields["case"])})
        rows[result.work, result.against][result.case.scan] = result
    return rows


def _cell(result: Result) -> str:
    ratio = f"**{result.ratio:.2f}**" if result.is_missed else f"{result.ratio:.2f}"
    return f"{ratio} ({result.measured})"


def table(report: dict[str, Any]) -> str:
    lines = ["| Work | Measure | Outdoor | Indoor | Target |", "|---|---|---|---|---|"]
    for (work, against), by_scan in _rows(report).items():
        first = next(iter(by_scan.values()))
        if first.case.scan in SCANS:
            cells = [_cell(by_scan[scan]) if scan in by_scan else "" for scan in SCANS]
        else:
            cells = [f"{first.case.scan}: {_cell(first)}", ""]
        lines.append(f"| {work} | {against} | {' | '.join(cells)} | {first.bound} |")
    return "\n".join(lines)


def plot(report: dict[str, Any], path: Path) -> None:
    rows = {
        work: by_scan
        for (work, against), by_scan in _rows(report).items()
        if against == SHARE_OF_LIMIT and by_scan.keys() == SCANS.keys()
    }
    figure = matplotlib.figure.Figure(figsize=(8, 4.4), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(rows))
    for shift, scan, colour in zip((-0.19, 0.19), SCANS, COLOURS, strict=True):
        shares = [by_scan[scan].ratio for by_scan in rows.values()]
        bars = axes.barh(places + shift, shares, 0.36, color=colour, label=scan)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(places, list(rows))
    axes.invert_yaxis()
    axes.set_xlabel(f"Share of NumPy's dense matmul speed, {report['threads']} threads")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--plot", type=Path, help="where to write the picture")
    options = parser.parse_args()
    report = json.loads(options.report.read_text())
    print(table(report))
    if options.plot:
        plot(report, options.plot)


if __name__ == "__main__":
    main()
