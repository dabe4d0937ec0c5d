"""Draws docs/kernels.png from the table of GPU kernels in docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
PEERS = ("slangtorch", "torch.compile")


def main() -> None:
    table = (DOCS / "benchmarks.md").read_text().partition("| Row | kbuild | slangtorch |")[2].partition("\n\n")[0]
    rows = re.findall(r"^\| ([a-z.]+)[ *\\]* \| ([\d,]+) \| ([\d,]+) \| ([\d,]+) \|", table, re.M)
    times = [[int(cell.replace(",", "")) for cell in cells] for _, *cells in rows]
    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    for column, peer in enumerate(PEERS, 1):
        places = [index + 0.4 * column - 0.6 for index in range(len(rows))]
        axes.bar(places, [row[column] / row[0] - 1 for row in times], 0.4, bottom=1, label=peer)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(yscale="log", ylim=(0.5, 2000), ylabel="The peer's time over kbuild's")
    axes.set_yticks(ticks := [0.5, 1, 2, 5, 10, 100, 1000], [f"{tick:g}x" for tick in ticks])
    axes.set_xticks(range(len(rows)), [name for name, *_ in rows], rotation=40, ha="right")
    axes.legend(frameon=False)
    figure.savefig(DOCS / "kernels.png", dpi=100)


if __name__ == "__main__":
    main()
