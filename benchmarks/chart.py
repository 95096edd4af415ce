"""Time and peak memory, by workload and engine."""

import math

import matplotlib
from matplotlib.figure import Figure

from .engines import NAMES, PEERS
from .engines.common import WORKERS

INK, FAINT_INK = "#1f2328", "#59636e"
COLOURS = {
    "floor": "#d1d9e0",
    "mapper": "#0969da",
    "mapper-second-job": "#80ccff",
    **dict.fromkeys(PEERS, "#818b98"),
}
ROOM_FOR_LABELS = 1.6
STYLE = {
    "font.size": 10,
    "text.color": INK,
    "ytick.labelcolor": INK,
    "axes.edgecolor": FAINT_INK,
    "svg.hashsalt": "fixed",  # The same figures give the same file.
}


def _panel(axes, values, spec):
    """Each has its own scale from zero: workloads differ a hundredfold, and a log scale hides ratios."""
    known = {engine: value for engine, value in values.items() if not math.isnan(value)}
    places = {engine: place for place, engine in enumerate(values)}
    for engine, value in known.items():
        bar = axes.barh(places[engine], value, height=0.7, color=COLOURS[engine])
        weight = "bold" if engine == "mapper" else "normal"
        axes.bar_label(bar, [format(value, spec)], padding=3, weight=weight)
    axes.set_xlim(0, ROOM_FOR_LABELS * max(known.values(), default=1))
    axes.set_ylim(len(values) - 0.5, -0.5)
    axes.set_xticks([])
    axes.set_yticks(list(places.values()), [NAMES[engine] for engine in places])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(figures, path):
    workloads = figures.workloads
    bands = [
        (title, figure, spec, engines)
        for title, figure, spec in (
            ("Time, in seconds", figures.seconds, ".2f"),
            ("Peak memory of all processes, in MB", figures.megabytes, ",.0f"),
        )
        if (engines := [e for e in COLOURS if not all(math.isnan(figure(w, e)) for w in workloads)])
    ]
    if not bands:
        return
    note = f"Shorter is better. {WORKERS} workers on {figures.machine['cores']} cores. Each panel has its own scale."
    if figures.scale != 1:
        note += f" A trial on {figures.scale:g} of the rows."
    with matplotlib.rc_context(STYLE):
        # An opaque ground reads the same on light and dark pages.
        size = (max(1.6 + 1.5 * len(workloads), 8), 0.3 + 2.4 * len(bands))
        chart = Figure(size, layout="constrained", facecolor="white")
        chart.get_layout_engine().set(w_pad=0.08, h_pad=0.08)
        parts = chart.subfigures(len(bands), squeeze=False)[:, 0]
        for part, (title, figure, spec, engines) in zip(parts, bands, strict=True):
            part.suptitle(title, x=0.01, ha="left", weight="bold", size=12)
            panels = part.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
            for axes, workload in zip(panels, workloads, strict=True):
                axes.set_title(workload, loc="left", family="monospace", size=11)
                _panel(axes, {engine: figure(workload, engine) for engine in engines}, spec)
        chart.supxlabel(note, x=0.01, ha="left", size=9, color=FAINT_INK)
        path.parent.mkdir(parents=True, exist_ok=True)
        chart.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
