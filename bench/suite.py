"""Run the whole comparison and draw its chart: `suite.py --data DIR [--chart FILE.svg]`.

With `--release PYTHON`, the only peer is the Forebay of that interpreter, and nothing is drawn.
"""

import argparse
from pathlib import Path

from compare import COLUMNS, Figures, compare
from photos import compare_photos

# Each row is a workload, Forebay's mode, and the peers whose best it is held against.
ROWS = [
    ("imagenet", "forebay", ["tf", "grain", "spdl", "dali"]),
    ("imagenet", "forebay-service", ["tf-service-uncompressed"]),
    ("imagenet-f32", "forebay", ["turboloader"]),
    ("imagenet-f32", "forebay-service", ["tf-service-uncompressed"]),
    ("tabular", "forebay-service", ["tf-service-uncompressed"]),
    ("transport", "forebay-service", ["tf-service-uncompressed"]),
    ("cifar", "forebay", ["tf", "torch"]),
]
NAMES = {
    "tf": "tf.data",
    "tf-service-uncompressed": "tf.data service",
    "torch": "NumPy",
    "grain": "Grain",
    "spdl": "SPDL",
    "dali": "DALI",
    "turboloader": "TurboLoader",
}
Bar = tuple[str, str, float, float]  # title, peer, and each side's CPU microseconds a record


def draw(bars: list[Bar]) -> str:
    """A pair of bars for each row, scaled to its peer."""
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    parts.append('<text x="10" y="22" font-weight="bold">CPU per record (shorter is better)</text>')
    for row, (title, peer, ours, theirs) in enumerate(bars):
        top = 40 + row * 50
        parts.append(f'<text x="10" y="{top + 23}">{title}</text>')
        sides = [("Forebay", ours, "#1769aa"), (peer, theirs, "#b0b7bd")]
        for side, (name, cost, colour) in enumerate(sides):
            y, width = top + side * 19, 340 * cost / max(ours, theirs)
            parts.append(f'<rect x="180" y="{y}" width="{width:.0f}" height="17" fill="{colour}"/>')
            figure = f"{cost:,.0f}" if cost >= 100 else f"{cost:.3g}"
            parts.append(f'<text x="{186 + width:.0f}" y="{y + 13}">{name}, {figure} µs</text>')
    frame = f'width="720" height="{40 + len(bars) * 50}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="output of make_data.py")
    parser.add_argument("--chart", type=Path, default=Path("cpu-per-record.svg"))
    parser.add_argument("--seconds", type=float, default=5.0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--release", metavar="PYTHON", help="compare with its Forebay instead")
    args = parser.parse_args()
    bars: list[Bar] = []
    print(f"{'':38}", *(f"{key:>14}" for key in (*COLUMNS, "cpu_ratio", "rate_ratio")))
    for workload, ours, peers in ROWS:
        if args.release:
            peers = [f"{ours}@{args.release}"]
        results = compare(workload, [ours, *peers], args.data, args.seconds, args.rounds)
        own: Figures = results[ours]
        for name, figures in results.items():
            cpu = figures["cpu_s_per_1k"] / own["cpu_s_per_1k"]
            row = (*figures.values(), cpu, own["records_per_s"] / figures["records_per_s"])
            print(f"{workload:13} {name:24}", *(f"{value:14.6g}" for value in row), flush=True)
        if args.release:
            continue
        cost, best = min((results[peer]["cpu_s_per_1k"], peer) for peer in peers)
        title = f"{workload}, {'embedded' if ours == 'forebay' else 'service'}"
        bars.append((title, NAMES[best], own["cpu_s_per_1k"] * 1000, cost * 1000))
    if bars:
        args.chart.write_text(draw(bars))
        compare_photos(args.data, args.rounds)


if __name__ == "__main__":
    main()
