"""The plot of a search. Imports matplotlib."""

import itertools
import math

from matplotlib import ticker
from matplotlib.figure import Figure

from tconv.tuning.progress import Progress


def draw(progress: Progress, title: str) -> Figure:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    panel, trials = figure.subplots(), range(1, len(progress.times) + 1)
    times = [time if time < math.inf else math.nan for time in progress.times]
    best = [time if time < math.inf else math.nan for time in itertools.accumulate(progress.times, min)]
    panel.plot(trials, times, ".", color="#999999", label="each trial")
    panel.step(trials, best, where="post", color="#0072b2", label="best so far")
    if failed := [trial for trial, time in zip(trials, times, strict=True) if math.isnan(time)]:
        top = panel.get_xaxis_transform()
        panel.plot(failed, [0.97] * len(failed), "x", color="#d55e00", transform=top, label="failed")
    for (name, time), style in zip(progress.marks.items(), ("--", ":"), strict=False):
        panel.axhline(time, color="black", linestyle=style, linewidth=1, label=name)
    unit = "microseconds on the device" if progress.is_measured else "estimated microseconds, not a timing"
    unit = "simulated microseconds, not a timing" if progress.is_simulated else unit
    panel.set(title=title, xlabel="trials", ylabel=unit)
    panel.set_ylim(bottom=0)
    panel.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    panel.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    return figure
