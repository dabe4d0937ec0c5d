"""Draws docs/kernels.png from the tables of docs/benchmarks.md that have a floor for each kernel on the GPU."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
TABLES = {"benchmarks/held_out": "Kernels that kbuild was not tuned on", "benchmarks/workloads": "Tuned kernels"}


def rows_of(folder: str) -> dict[str, dict[str, float]]:
    """Each row's times by their columns."""
    table = (DOCS / "benchmarks.md").read_text().partition(f"| `{folder}` |")[2].partition("\n\n")[0]
    head, _, *lines = table.splitlines()
    columns, rows = [each.strip() for each in head.split("|")], {}
    for line in lines:
        name, *cells = re.findall(r"[\w.,]+", line)
        rows[name] = dict(zip(columns, (float(cell.replace(",", "")) for cell in cells), strict=False))
    return rows


def main() -> None:
    figure, panels = plt.subplots(1, 2, figsize=(10, 4.8), layout="constrained", sharex=True)
    for axes, (folder, title) in zip(panels, TABLES.items(), strict=True):
        rows = rows_of(folder)
        own = [row["kbuild"] / row["Floor"] for row in rows.values()]
        best = [min(row["torch.compile"], row.get("slangtorch", 1e9)) / row["Floor"] for row in rows.values()]
        axes.hlines(list(rows), own, best, color="lightgrey", zorder=1)
        axes.scatter(best, list(rows), marker="D", color="tab:orange", label="The best peer")
        axes.scatter(own, list(rows), color="tab:blue", label="kbuild")
        axes.axvline(1, color="black", linewidth=0.8, label="The floor")
        axes.set(xscale="log", title=title, xlabel="Time over the memory floor; lower is better")
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.invert_yaxis()
    panels[-1].legend(frameon=False, loc="upper right")
    figure.savefig(DOCS / "kernels.png", dpi=100)


if __name__ == "__main__":
    main()
