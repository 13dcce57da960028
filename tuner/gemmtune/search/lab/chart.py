"""A chart of comparisons, in SVG."""

from collections.abc import Sequence

from gemmtune.search.lab.compare import Comparison, percentile

WIDTH, HEIGHT = 640, 360
LEFT, RIGHT, TOP, BOTTOM = 56, 616, 44, 312
MOST_GAP = 0.2
COLOURS = ("#0b6e4f", "#c8553d", "#5c6784")


def chart(comparisons: Sequence[Comparison]) -> str:
    """Plot each strategy's gap after each trial, over all problems and seeds."""
    by_name = {
        name: [curve for each in comparisons for curve in each.curves[name]]
        for name in comparisons[0].curves
    }
    trials = len(next(iter(by_name.values()))[0])

    def x(trial: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * (trial - 1) / max(trials - 1, 1), 1)

    def y(gap: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * min(gap, 2 * MOST_GAP) / MOST_GAP, 1)

    parts = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        f'<clipPath id="plot"><rect y="{TOP}" width="{WIDTH}" height="{HEIGHT}"/></clipPath>',
        _text(LEFT, 24, "Gap to the exhaustive best: median (solid) and 95th percentile (dashed)"),
        _text((LEFT + RIGHT) / 2, HEIGHT - 10, "trials", "middle"),
    ]
    for gap in (0, 0.02, 0.05, 0.1, 0.15, MOST_GAP):
        parts.append(f'<path d="M{LEFT} {y(gap)}H{RIGHT}" stroke="#ddd"/>')
        parts.append(_text(LEFT - 8, y(gap) + 4, f"{gap:.0%}", "end"))
    parts += [_text(x(n), BOTTOM + 18, str(n), "middle") for n in (1, *range(8, trials + 1, 8))]
    for number, (name, curves) in enumerate(by_name.items()):
        colour = COLOURS[number % len(COLOURS)]
        for percent, dashes in ((50, "none"), (95, "5 4")):
            gaps = (percentile(column, percent) for column in zip(*curves, strict=True))
            points = " ".join(f"{x(trial)},{y(gap)}" for trial, gap in enumerate(gaps, 1))
            parts.append(
                f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2" '
                f'stroke-dasharray="{dashes}" clip-path="url(#plot)"/>'
            )
        parts.append(_text(RIGHT, TOP + 20 + 18 * number, name, "end", colour))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
    return "\n".join([head + 'font-family="sans-serif" font-size="13">', *parts, "</svg>\n"])


def _text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#222") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'
