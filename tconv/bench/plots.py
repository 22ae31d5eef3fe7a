"""The two plots of a report. Imports matplotlib, but not pyplot, so it needs no display."""

import collections
import io
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import matplotlib
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from tconv.bench import tables
from tconv.bench.cases import FORWARD_BACKWARD
from tconv.bench.results import Results, Row
from tconv.files import write_whole

_OURS, _LOSS, _THEIRS = "#0072b2", "#d55e00", "#777777"
_MOST_LAYERS = 400

_Data = TypeVar("_Data")


def save(draw: Callable[[_Data], Figure], data: _Data, path: Path) -> None:
    # A layer's name is not a formula, and may have letters that the font lacks.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(data).savefig(picture := io.BytesIO(), dpi=110, format="png")
    write_whole(path, picture.getvalue())


def speedups(results: Results) -> Figure:
    """A line for each layer and a panel for each pass, with bars that start at a tie."""
    every, passes = _layers(results), tables.passes(results)
    layers = every[:_MOST_LAYERS]
    figure = Figure(figsize=(4.5 + 2.2 * len(passes), 1.9 + 0.24 * len(layers)), layout="constrained")
    panels = figure.subplots(1, len(passes), sharex=True, sharey=True, squeeze=False)[0]
    for panel, pass_name in zip(panels, passes, strict=True):
        panel.set(title=pass_name, xscale="log")
        panel.axvline(1, color="black", linewidth=0.8)
        panel.grid(axis="x", alpha=0.3)
        for line, layer in enumerate(layers):
            if pass_name in layer:
                _draw_speedup(panel, line, layer[pass_name], results.kind == "gpu")
    names = [next(iter(layer.values())).shown[:60] for layer in layers]
    panels[0].set_yticks(range(len(layers)), ["".join(filter(str.isprintable, name)) for name in names])
    panels[0].set_ylim(len(layers) - 0.4, -0.6)
    low, high = panels[0].get_xlim()
    panels[0].set_xlim(low := min(low, 0.45), high := max(high, 2.2))
    _plain_ticks(panels[0].xaxis, 2 ** math.ceil(math.log2(high / low) / 6))
    part = f"\nthe first {len(layers)} of {len(every)} layers; the tables have all" * (layers != every)
    _finish(figure, results, panels, f"speed-up over PyTorch's best; left of 1 is a loss{part}")
    return figure


def roofline(results: Results) -> Figure:
    """Each single pass by its arithmetic intensity and its rate, under the measured ceilings."""
    figure = Figure(figsize=(9, 6), layout="constrained")
    panel = figure.subplots()
    rows = [
        row
        for row in results.rows
        if row.pass_name != FORWARD_BACKWARD and row.bytes_moved * row.multiply_adds
    ]
    intensities = [2 * row.multiply_adds / row.bytes_moved for row in rows]
    for row, intensity in zip(rows, intensities, strict=True):
        ours, theirs = row.time(row.entrant), row.time(row.rival())
        if ours and theirs:
            rates = [2 * row.multiply_adds / time.median / 1e6 for time in (theirs, ours)]
            panel.plot([intensity] * 2, rates, color=_THEIRS, linewidth=0.5, alpha=0.5)
            panel.plot(intensity, rates[0], "x", color=_THEIRS, label="PyTorch's best")
            panel.plot(intensity, rates[1], "o", color=_OURS, markersize=4, label="tconv")
    terabytes = results.roofline.bytes_per_us / 1e6
    peaks = {name: 2 * rate / 1e6 for name, rate in results.roofline.multiply_adds_per_us.items()}
    corners = [peak / terabytes for peak in peaks.values()]
    left, right = min([*intensities, *corners, 1]) / 2, max([*intensities, *corners, 1]) * 2
    dashes = itertools.cycle(["-", "--", ":", "-.", (0, (8, 3))])
    for (name, peak), corner in zip(peaks.items(), corners, strict=True):
        roof = ([left, corner, right], [left * terabytes, peak, peak])
        panel.plot(
            *roof, color="black", linewidth=1, linestyle=next(dashes), label=f"{name} matmul: {peak:.3g}"
        )
    panel.set(xscale="log", yscale="log", xlim=(left, right), ylabel="TFLOP/s")
    panel.set_xlabel(f"FLOP for each byte of x, w and y; the slope is a copy's {terabytes * 1e3:.0f} GB/s")
    panel.grid(alpha=0.3)
    panel.margins(y=0.08)
    for axis in (panel.xaxis, panel.yaxis):
        _plain_ticks(axis, 10)
    _finish(figure, results, [panel], "each pass under the roofline")
    return figure


def _layers(results: Results) -> list[dict[str, Row]]:
    """Each layer's rows by pass. Layers may share a name."""
    layers: dict[tuple[str, int], dict[str, Row]] = {}
    seen: collections.Counter[tuple[str, str]] = collections.Counter()
    for row in results.rows:
        layers.setdefault((row.name, seen[row.name, row.pass_name]), {})[row.pass_name] = row
        seen[row.name, row.pass_name] += 1
    return list(layers.values())


def _draw_speedup(panel: Axes, line: int, row: Row, on_gpu: bool) -> None:
    ours, theirs = row.time(row.entrant), row.time(row.rival())
    if not (ours and theirs):
        panel.text(1, line, " failed", color=_LOSS, va="center")
        return
    ratio = theirs.median / ours.median
    colour, label = (_OURS, "gain") if ratio >= 1 else (_LOSS, "loss")
    panel.barh(line, ratio - 1, 0.6, 1, color=colour, label=label + (" in device time" if on_gpu else ""))
    reach = [theirs.low / ours.high, theirs.high / ours.low]
    panel.plot(reach, [line] * 2, color="black", linewidth=0.8, label="between the quartiles")
    if on_gpu:
        eager = row.speedup(row.entrant, "eager_us")
        panel.plot(
            eager or math.nan, line, "o", color="black", markerfacecolor="white", markersize=4, label="eager"
        )
    if row.entrant == "tuned" and (default := row.speedup("default")):
        panel.plot(default, line, "|", color="black", markersize=9, label="default config")


def _plain_ticks(axis: Axis, base: int) -> None:
    axis.set_major_locator(ticker.LogLocator(base, numticks=20))
    axis.set_major_formatter(
        lambda value, _: f"{value:g}" if base == 10 or value >= 1 else f"1/{1 / value:g}"
    )
    axis.set_minor_locator(ticker.NullLocator())


def _finish(figure: Figure, results: Results, panels: Sequence[Axes], subject: str) -> None:
    figure.suptitle(f"{''.join(filter(str.isprintable, tables.title(results)))}\n{subject}")
    keys: dict[str, Artist] = {}
    for panel in panels:
        handles, labels = panel.get_legend_handles_labels()
        keys.update(zip(labels, handles, strict=True))
    if keys:
        figure.legend(keys.values(), keys, loc="outside lower center", ncols=min(len(keys), 5), frameon=False)
