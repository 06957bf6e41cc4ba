"""The results as a Markdown table and a chart."""

import os
import platform
import sqlite3
import statistics
from importlib.metadata import version as installed
from pathlib import Path

from harness import WORK, Result, timed
from systems import jetstream_syncs, version

HEADINGS = "| Workload | Measured | Against | Target |\n|---|---|---|---|"


def machine() -> str:
    return (
        f"{os.cpu_count()} cores ({platform.machine()}), {platform.system()}, "
        f"Python {platform.python_version()}"
    )


def setting() -> str:
    WORK.mkdir(parents=True, exist_ok=True)
    with (WORK / "probe").open("wb", buffering=0) as file:

        def sync() -> None:
            file.write(bytes(300))
            os.fdatasync(file)

        sync_ms = statistics.median(timed(sync) for _ in range(500)) * 1000
    (WORK / "probe").unlink()
    return (
        f"{machine()}. A 300-byte append syncs in {sync_ms:.2f} ms.\n"
        f"Redis {version('redis-server')} with redis-py {installed('redis')} and hiredis "
        f"{installed('hiredis')}; nats-server {version('nats-server')}"
        f"{'' if jetstream_syncs() else ' (NOT syncing: that needs 2.10)'} with nats-py "
        f"{installed('nats-py')}; SQLite {sqlite3.sqlite_version}; pyzmq {installed('pyzmq')}."
    )


def number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def row(result: Result) -> str:
    first, figure = next(iter(result.figures.items()))
    measured = f"{number(figure)} {result.unit}" + ("" if first == "tidelog" else f" ({first})")
    against = "; ".join(
        f"{name} {number(result.figures[name])} (**{ratio:.2f}x**)"
        for name, ratio in result.ratios().items()
        if name != "the limit"
    )
    targets = "; ".join(
        f"{'at least' if result.is_rate else 'at most'} "
        + (f"{result.figures[name]:g}" if name == "the limit" else f"{target:g}x {name}")
        + (": met" if result.meets(name) else ": **missed**")
        for name, target in result.targets.items()
    )
    return f"| {result.title} | {measured} | {against} | {targets} |"


def chart(results: list[Result], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    bars = [
        (f"{result.title} ({result.unit})", name, ratio if result.is_rate else 1 / ratio)
        for result in results
        for name, ratio in result.ratios().items()
        if name.startswith(("Redis", "JetStream", "SQLite", "Mosquitto"))
    ]
    figure = Figure((10, 1 + 0.24 * len(bars)), layout="constrained")
    axes = figure.subplots()
    axes.set_xscale("log", base=2)
    for place, (_, name, lead) in enumerate(bars):
        colour = "#2a6f97" if lead >= 1 else "#c1502e"
        axes.barh(place, lead - 1, left=1, color=colour, height=0.7)
        axes.text(max(lead, 1), place, f" {lead:.2f}x {name}", va="center", fontsize=9)
    titles = [title for title, _, _ in bars]
    firsts = [titles.index(title) for title in dict.fromkeys(titles)]
    axes.set_yticks(firsts, [titles[place] for place in firsts], fontsize=9)
    for place in firsts[1:]:
        axes.axhline(place - 0.5, color="#dddddd", linewidth=0.6)
    axes.set_ylim(len(bars) - 0.5, -0.5)
    axes.set_xlim(right=axes.get_xlim()[1] * 4)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("tidelog is worse  ←  1x  →  tidelog is better")
    axes.spines[["top", "right", "left"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tidelog"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
