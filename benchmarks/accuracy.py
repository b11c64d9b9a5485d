"""Estimates every published run, prints the table of docs/estimates.md, and draws its plot."""

import math
import statistics
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from hp_explore.cost.calibration import CALIBRATIONS  # noqa: E402
from hp_explore.views.html.markup import tag  # noqa: E402
from tests.support.measured import estimate_of, measured_runs  # noqa: E402

COLOURS = {"nanotron": "#0072b2", "fsdp": "#d55e00", "megatron": "#009e73"}
LOW, HIGH, SIDE, MARGIN = 0.2, 250, 400, 56


def place(seconds: float) -> float:
    return round(SIDE * math.log(seconds / LOW) / math.log(HIGH / LOW), 1)


def plot(points: list[tuple[str, float, float]]) -> str:
    marks = [tag("rect", x=-MARGIN, y=-16, width="100%", height="100%", fill="white")]
    for tick in (0.3, 1, 3, 10, 30, 100):
        at = place(tick)
        marks.append(tag("path", d=f"M{at} 0V{SIDE}M0 {SIDE - at}H{SIDE}", stroke="#e4e4e4"))
        marks.append(tag("text", str(tick), x=at, y=SIDE + 16, text_anchor="middle"))
        marks.append(tag("text", str(tick), x=-6, y=SIDE - at + 4, text_anchor="end"))
    marks.append(tag("path", d=f"M0 {SIDE}L{SIDE} 0", stroke="#888"))
    for trainer, measured, estimated in points:
        centre = {"cx": place(measured), "cy": SIDE - place(estimated)}
        marks.append(tag("circle", **centre, r=3, fill=COLOURS[trainer], fill_opacity=0.7))
    for row, (trainer, colour) in enumerate(COLOURS.items()):
        label = f"● {trainer}: {CALIBRATIONS[trainer].source}"
        marks.append(tag("text", label, x=8, y=16 + 18 * row, fill=colour))
    middle = {"text_anchor": "middle"}
    marks.append(tag("text", "measured seconds a step", x=SIDE / 2, y=SIDE + 36, **middle))
    turned = {"x": -SIDE / 2, "y": -38, "transform": "rotate(-90)"}
    marks.append(tag("text", "estimated seconds a step", **turned, **middle))
    size = SIDE + MARGIN + 16
    frame = {"viewBox": f"{-MARGIN} -16 {size} {size - 8}", "width": size}
    style = {"font_family": "sans-serif", "font_size": 13}
    return str(tag("svg", *marks, xmlns="http://www.w3.org/2000/svg", **frame, **style))


def main() -> None:
    points = []
    for trainer in COLOURS:
        errors, memory, overflows = [], [], 0
        for run in (run for run in measured_runs() if run.trainer == trainer):
            cost = estimate_of(run)
            points.append((trainer, run.seconds, cost.seconds))
            errors.append(abs(cost.seconds / run.seconds - 1))
            memory += [abs(cost.total_memory / 2**30 / run.gib - 1)] if run.gib else []
            overflows += not cost.fits
        most = sorted(errors)[len(errors) * 9 // 10]
        off = f"{statistics.median(memory):.1%}" if memory else "not published"
        median = statistics.median(errors)
        print(f"| `{trainer}` | {len(errors)} | {median:.1%} | {most:.0%} | {off} | {overflows} |")
    (ROOT / "docs" / "pictures" / "estimates.svg").write_text(plot(points), encoding="utf-8")


if __name__ == "__main__":
    main()
