"""The report's charts, as SVG. Shapes are drawn in collections: an artist for each would be slow for many runs."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from balanced.report.figures import MemoryUnit, metric_text, speed_text
from balanced.report.rows import Row, memory_unit, monitors
from balanced.report.runs import CURVES
from balanced.report.terminal import printable

_COLOURS = ("#2563eb", "#dc2626", "#059669", "#d97706", "#7c3aed", "#0891b2", "#db2777", "#65a30d", "#78350f")
_DASHES = ((7, 2), (4, 3), (2.5, 4), (1, 2.5))  # strategies that agree draw the same curve: let each show through
_FIRST, _OTHERS, _INK, _FAINT = "#ea580c", "#7c93b2", "#1e293b", "#64748b"
_WIDTH = 12.0  # inches, as are all lengths here
_MOST_POINTS, _POINTS_IN_ALL = 400, 12_000  # on one curve; on one chart
_FEW = 24  # rows: up to here, each bar has its figure
_APART = 20  # rows whose losses are this many times apart get a logarithmic axis
_PARTS = {"train": "Training", "val": "Validation"}
_STYLE: Any = {
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "balanced",
    "font.family": "sans-serif",
    "font.size": 9.5,
    "text.parse_math": False,  # a label may hold dollar signs
    "text.usetex": False,
    "text.color": _INK,
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.titlepad": 9,
    "axes.edgecolor": "#cbd5e1",
    "axes.labelcolor": _FAINT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8edf3",
    "xtick.color": _FAINT,
    "ytick.color": _FAINT,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


def stroke(index: int) -> tuple[str, tuple[float, ...]]:
    """The colour and the dashes of a row's curves."""
    return _COLOURS[index % len(_COLOURS)], _DASHES[(index - 1) % len(_DASHES)] if index else ()


@contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()  # the user's own style is not made for this page
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _svg(figure: Any) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]


def _bars(axes: Any, bars: Sequence[tuple[float, float, float, str, str]], empty: float = 0.2) -> None:
    """Each is a middle, a thickness, a length, a colour and a caption."""
    shapes = [[(0, y - h / 2), (x, y - h / 2), (x, y + h / 2), (0, y + h / 2)] for y, h, x, _, _ in bars]
    axes.add_collection(PolyCollection(shapes, facecolors=[bar[3] for bar in bars], linewidths=0))
    longest = max((bar[2] for bar in bars), default=0) or 1
    axes.set_xlim(0, longest * (1 + empty))
    for y, _, x, _, caption in bars:
        if caption:
            axes.text(x + longest * 0.015, y, caption, va="center", size=8, color=_FAINT)


def _memory(axes: Any, rows: Sequence[Row], middles: Sequence[float], pitch: float, unit: MemoryUnit) -> None:
    bars = [
        (y + (i - (len(row.peaks) - 1) / 2) * pitch, pitch * 0.82, peak / unit.size, _OTHERS if i else _FIRST, caption)
        for row, y in zip(rows, middles, strict=True)
        for i, peak in enumerate(row.peaks)
        for caption in [unit.text(peak) if len(rows) <= _FEW else ""]
    ]
    _bars(axes, bars, empty=0.12)
    axes.set_title(f"Peak memory per device ({unit.name})")


def _fit(axes: Any, name: str, series: Sequence[Any], room: float, loss: bool) -> tuple[float, float]:
    """Scale the axis `name` to show each of `series`, none of them flattened by another. Returns its limits."""
    series = [finite for values in series if len(finite := values[np.isfinite(values)])] or [np.zeros(1)]
    low, tops = min(values.min() for values in series), [values.max() for values in series]
    high, axis = max(tops), getattr(axes, f"{name}axis")
    if loss and low > 0 and high > _APART * min(tops):
        axes.set(**{f"{name}scale": "log"})
        axis.set_major_locator(LogLocator(numticks=4 if name == "x" else 8))
        axis.set_minor_locator(NullLocator())
        limits = low / (high / low) ** room, high * (high / low) ** room
    else:
        margin = max(room * (high - low), 0.005, 1e-6 * abs(high))  # or rounding noise would fill the chart
        limits = low - margin, high + margin
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))  # no common factor hides in a corner
    axes.set(**{f"{name}lim": limits})
    return limits


def _metric(tag: str) -> str:
    return tag.partition("/")[2]


def _title(axes: Any, tag: str) -> str:
    scale = " (log scale)" * ("log" in (axes.get_xscale(), axes.get_yscale()))
    return f"{_PARTS[tag.partition('/')[0]]} {printable(_metric(tag))}{scale}"


def _headline(rows: Sequence[Row]) -> str:
    """The metric that the overview shows: the monitored one, but accuracy says more than a loss."""
    names = [*(monitor.name for monitor in monitors(rows) if monitor.name != "loss"), "accuracy"]
    return next((name for name in names if any(row.metric(name) for row in rows)), "loss")


def _quality(axes: Any, rows: Sequence[Row], middles: Sequence[float]) -> None:
    name = _headline(rows)
    at_best = all(row.first.has_patience and row.first.monitor.name == name for row in rows)
    values = {row: (row.scores if at_best else row.values(name)).values() for row in rows}
    figures = [row.score if at_best else row.metric(name) for row in rows]
    means = {row: (figure, y) for row, figure, y in zip(rows, figures, middles, strict=True) if figure}
    spans = {row: [(f.mean - (f.spread or 0), y), (f.mean + (f.spread or 0), y)] for row, (f, y) in means.items()}
    scaled = [row for row in means if name == "accuracy" or not row.diverged] or list(means)
    ends = [np.array([*values[row], *(x for x, _ in spans[row])]) for row in scaled]
    low, high = _fit(axes, "x", ends, room=0.15, loss=name != "accuracy")
    for row, (figure, y) in list(means.items()):
        if not low <= figure.mean <= high:
            del means[row]
            text = f"{metric_text(name, figure.mean)}, off the scale"
            axes.text(0.98, y, text, ha="right", va="center", size=8, transform=axes.get_yaxis_transform())
    seeds = [(value, y) for row, (_, y) in means.items() for value in values[row]]
    axes.add_collection(LineCollection([spans[row] for row in means], colors=_INK, linewidths=1.2))
    axes.plot(*zip(*seeds, strict=True), "o", color=_OTHERS, markersize=4, alpha=0.7, markeredgewidth=0)
    axes.plot([f.mean for f, _ in means.values()], [y for _, y in means.values()], "D", color=_INK, markersize=5)
    if name == "accuracy":
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    title = _title(axes, f"val/{name}")
    axes.set_title(title.replace(_PARTS["val"], "Best", 1) if at_best else title)


def _speed(axes: Any, rows: Sequence[Row], middles: Sequence[float]) -> None:
    speeds = [(speed.mean, y) for row, y in zip(rows, middles, strict=True) if (speed := row.speed)]
    _bars(axes, [(y, 0.15, x, _OTHERS, speed_text(x) if len(rows) <= _FEW else "") for x, y in speeds], empty=0.3)
    axes.set_title("Samples/s" + (" (virtual)" if any(row.virtual for row in rows) else ""))


def _name(row: Row, few: bool) -> list[str]:
    lines = textwrap.wrap(printable(row.label), 32, max_lines=10 if few else 3, placeholder=" …")
    return lines + ["(diverged)"] * row.diverged + ["virtual devices"] * row.virtual


def overview(rows: Sequence[Row], unit: MemoryUnit | None = None) -> str:
    """Memory, quality and speed side by side, with a strip for each of these finished rows."""
    pitch = 0.135 if len(rows) <= _FEW else 0.06
    names = [_name(row, len(rows) <= _FEW) for row in rows]
    heights = [max(len(row.peaks) * pitch, len(name) * 0.16) + 0.2 for row, name in zip(rows, names, strict=True)]
    edges = np.cumsum([0, *heights])
    middles, height = list((edges[:-1] + edges[1:]) / 2), edges[-1] + 0.65
    margin = min(0.25 + 0.085 * max(len(line) for name in names for line in name), 3.0) / _WIDTH
    with _styled():
        figure = Figure(figsize=(_WIDTH, height))
        place = {"left": margin, "right": 0.99, "bottom": 0.3 / height, "top": 1 - 0.35 / height, "wspace": 0.17}
        panels = figure.subplots(1, 3, width_ratios=[2.2, 1, 1], gridspec_kw=place)
        _memory(panels[0], rows, middles, pitch, unit or memory_unit(rows))
        _quality(panels[1], rows, middles)
        _speed(panels[2], rows, middles)
        for axes, ticks in zip(panels, (6, 3, 3), strict=True):
            axes.set(ylim=(edges[-1], 0), yticks=[])
            if axes.get_xscale() == "linear":
                axes.xaxis.set_major_locator(MaxNLocator(ticks, steps=[1, 2, 5, 10]))
            axes.grid(axis="x")
            rules = [[(0, y), (1, y)] for y in edges[1:-1]]
            lines = LineCollection(rules, colors="#e2e8f0", linewidths=0.8, transform=axes.get_yaxis_transform())
            axes.add_collection(lines, autolim=False)
        for row, name, middle in zip(rows, names, middles, strict=True):
            for i, line in enumerate(name):
                y = middle + (i - (len(name) - 1) / 2) * 0.16
                faint = row.virtual and i == len(name) - 1
                look: Any = {"color": _FAINT, "size": 8} if faint else {}
                figure.text(margin - 0.008, 1 - (0.35 + y) / height, line, ha="right", va="center", **look)
        return _svg(figure)


def curve(row: Row, tag: str, most: int) -> Any:
    """Steps, and the mean, lowest and highest value over the row's runs. Past `most` points, neighbours are pooled."""
    curves = [run.curves[tag] for run in row.runs if run.curves.get(tag)]
    steps = sorted(set(curves[0]).intersection(*curves[1:])) if curves else []
    if not steps:
        return np.empty((4, 0))
    values = np.array([[each[step] for step in steps] for each in curves])
    values[~np.isfinite(values)] = np.inf  # off any scale
    points = np.array([steps, values.mean(0), values.min(0), values.max(0)])
    starts = np.linspace(0, len(steps), min(most, len(steps)), endpoint=False).astype(int)
    return np.add.reduceat(points, starts, axis=1) / np.diff([*starts, len(steps)])


def _in_scale(rows: Sequence[Row], points: Sequence[Any], tag: str) -> list[Any]:
    """The values that set a chart's scale. Of losses, none from a diverged run or a spike, while there are others."""
    every = [each[1:] if len(rows) <= _FEW else each[1] for each in points]  # bands are drawn for few rows
    if _metric(tag) == "accuracy":
        return every
    calm = [
        values[values <= row.first.ceiling] if tag == "train/loss" else values
        for row, values in zip(rows, every, strict=True)
        if not row.diverged
    ]
    return calm if any(np.isfinite(values).any() for values in calm) else every


def _draw(axes: Any, rows: Sequence[Row], tag: str, number: int) -> None:
    """One chart's lines. A point off the scale becomes a triangle on the edge."""
    few, most = len(rows) <= _FEW, max(40, min(_MOST_POINTS, _POINTS_IN_ALL // len(rows)))
    points = [curve(row, tag, most) for row in rows]
    bottom, top = _fit(axes, "y", _in_scale(rows, points, tag), room=0.06, loss=_metric(tag) != "accuracy")
    for index, (row, each) in enumerate(zip(rows, points, strict=True)):
        steps, (mean, low, high) = each[0], each[1:].clip(bottom, top)
        above, below = each[1] > top, each[1] < bottom
        if not len(steps):
            continue
        (colour, dashes), gid = stroke(index), f"curve{number}-row{index}"
        dots: Any = {"marker": "o", "markersize": 4, "markevery": ~(above | below)}
        dots = dots if len(steps) <= (12 if few else 1) else {}
        # `plot` would do, but slowly.
        axes.add_artist(Line2D(steps, mean, color=colour, ls=(0, dashes), lw=1.8 if few else 1.0, gid=gid, **dots))
        for off, edge, marker, side in (above, top, "^", "above"), (below, bottom, "v", "below"):
            if off.any():
                marked = steps[off][:: 1 + off.sum() // 20]
                look: Any = {"marker": marker, "ls": "", "clip_on": False, "gid": gid.replace("-", f"{side}-")}
                axes.add_artist(Line2D(marked, np.full(len(marked), edge), color=colour, **look))
        if len(row.runs) > 1 and few:
            axes.fill_between(steps, low, high, color=colour, alpha=0.1, linewidth=0, gid=gid.replace("-", "band-"))
    if _metric(tag) == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_title(_title(axes, tag))
    every = np.concatenate([each[1] for each in points])
    if sides := [side for side, off in (("▲ above", every > top), ("▼ below", every < bottom)) if off.any()]:
        axes.set_title(f"{', '.join(sides)} the scale", loc="right", size=9, weight="normal", color=_FAINT)


def curves(rows: Sequence[Row]) -> str | None:
    """Losses, accuracies and monitored metrics by step. For the page's CSS, a row's lines' ids end in `-rowN`."""
    wanted = dict.fromkeys([*CURVES, *(f"val/{monitor.name}" for monitor in monitors(rows))])
    tags = [tag for tag in wanted if any(run.curves.get(tag) for row in rows for run in row.runs)]
    if not tags:
        return None
    lines = (len(tags) + 1) // 2
    last = max(max(run.curves.get(tag, ()), default=1) for tag in tags for row in rows for run in row.runs)
    with _styled():
        height = 3.1 * lines
        figure = Figure(figsize=(_WIDTH, height))
        figure.subplots_adjust(0.06, 0.5 / height, 0.99, 1 - 0.35 / height, wspace=0.14, hspace=0.38)
        for number, tag in enumerate(tags, 1):
            axes = figure.add_subplot(lines, 2, number)
            _draw(axes, rows, tag, number)
            axes.set(xlabel="optimizer step", xlim=(0, 1.03 * last))
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
            axes.grid()
        return _svg(figure)
