"""Draw docs/speed.svg from the offline table of docs/benchmarks.md.

python benchmarks/chart.py
"""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
WORKLOADS = {
    "rerank": "Reranking",
    "rollout_math": "Rollouts, short prompts",
    "rollout_context": "Rollouts, long prompts",
    "batch": "Unrelated prompts",
    "single": "One request",
}
COLOURS = ("#8fc9a3", "#2a7f4b", "#9bb8e0", "#2b5ea7")
GROUP, BAR, UNIT, BASE, LEFT = 160, 32, 56, 270, 50


def speed_ups() -> dict[str, dict[str, float]]:
    """By model, then by workload."""
    row = r"^\|([^|]*)\| (\w+) \|(?: [\d.]+ \|){3} ([\d.]+) \|$"
    table = (DOCS / "benchmarks.md").read_text().split("## Offline")[1].split("\n## ")[0]
    models = {}
    for model, workload, ratio in re.findall(row, table, re.M):
        if name := model.strip(" †"):
            latest = models[name] = {}
        latest[workload] = float(ratio)
    return models


def label(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width}" height="{height:.0f}" fill="{colour}"/>'


def draw() -> str:
    width = LEFT + GROUP * len(WORKLOADS)
    shapes = [box(0, 0, width, BASE + 30, "white"), label(10, 24, "Times as fast as vLLM", "start")]
    shapes += [box(LEFT - 6, BASE - UNIT, width, 1, "#555"), label(24, BASE - UNIT + 4, "vLLM")]
    for place, ((model, ratios), colour) in enumerate(
        zip(speed_ups().items(), COLOURS, strict=True)
    ):
        key = width - 110 * (len(COLOURS) - place)
        shapes += [box(key, 13, 12, 12, colour), label(key + 17, 24, model, "start")]
        for group, workload in enumerate(WORKLOADS):
            x, height = LEFT + group * GROUP + place * BAR, UNIT * ratios[workload]
            shapes.append(box(x, BASE - height, BAR - 2, height, colour))
            shapes.append(label(x + BAR / 2 - 1, BASE - height - 5, f"{ratios[workload]:.2f}"))
    for group, name in enumerate(WORKLOADS.values()):
        shapes.append(label(LEFT + group * GROUP + 2 * BAR, BASE + 20, name))
    size = f'viewBox="0 0 {width} {BASE + 30}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw())
