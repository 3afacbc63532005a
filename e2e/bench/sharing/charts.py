"""Draws the charts of docs/performance.md. As a program: python3 -m sharing.charts gpu.json FOLDER"""

import json
import sys
from html import escape
from pathlib import Path

from harness import Object

from .figures import wrongs
from .plan import DEFAULT, NVIDIA, SLICING, STREAMS, TUNED

SERIES = {
    SLICING: ("Time-slicing", "#999999"),
    NVIDIA: ("NVIDIA's MPS policy", "#e69f00"),
    DEFAULT: ("gpushare, default", "#56b4e9"),
    TUNED: ("gpushare, tuned", "#0072b2"),
    STREAMS: ("One process, many streams", "#d5d5d5"),
}
TITLES = {"resnet": "8 pods on one {gpu}", "tenants": "1 to 16 pods, all busy, on one {gpu}"}
WIDTH, LEFT, LONGEST, ROW = 760, 275, 420, 20


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(text)}</text>'


def bars(title: str, rows: list[Object]) -> str:
    """A group for each load and a bar for each way, with a line from the slowest repeat to the fastest."""
    speeds: dict[tuple[str, str], Object] = {}
    for row in rows:
        if row["way"] in SERIES:
            speeds.setdefault((row["load"], row["way"]), row["shifts"][0])
    scale = LONGEST / max(max(cell["per_second_each"]) for cell in speeds.values())
    shapes, y = [_text(16, 28, title, 'font-size="15" font-weight="bold"')], 48
    for load in dict.fromkeys(load for load, _ in speeds):
        shapes.append(_text(16, y + 13, load, 'font-weight="bold"'))
        for way, (name, colour) in SERIES.items():
            if cell := speeds.get((load, way)):
                low, high = (LEFT + scale * pick(cell["per_second_each"]) for pick in (min, max))
                shapes += [
                    _text(LEFT - 8, y + 13, name, 'text-anchor="end"'),
                    f'<rect x="{LEFT}" y="{y}" width="{scale * cell["per_second"]:.1f}" height="17" fill="{colour}"/>',
                    f'<path d="M{low:.1f} {y + 8.5}H{high:.1f}" stroke="#222" stroke-width="2"/>',
                    _text(high + 6, y + 13, f"{cell['per_second']:,.0f}"),
                ]
                y += ROW
        y += ROW * 3 // 4
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}" role="img"'
        ' font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#222">'
    )
    paper = f'<title>{escape(title)}</title><rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([head, paper, *shapes, "</svg>\n"])


def draw(facts: Object, folder: Path) -> None:
    for table, title in TITLES.items():
        if rows := [row for row in facts["rows"] if row["table"] == table and not wrongs(row)]:
            title = f"ResNet-50 inferences a second: {title.format(gpu=facts['gpu'])}"
            (folder / f"{table}.svg").write_text(bars(title, rows))


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
