"""Turns the samples into Markdown tables and a chart."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any

import chart
from rows import DENSE, Row


@dataclass
class Samples:
    """All that was measured for a row, with one item in each list for each round."""

    ours: list[dict[str, Any]] = field(default_factory=list)  # as `ingle bench --json` gives
    limits: list[dict[str, Any]] = field(default_factory=list)  # as the probe gives
    theirs: dict[str, list[float]] = field(default_factory=dict)  # tokens a second, by setting

    def limit(self, name: str) -> float:
        return float(median(probe[name] for probe in self.limits))

    def rate(self, phase: str) -> float:
        return float(median(run[f"{phase}_tps"] for run in self.ours))

    def profiled_rate(self, phase: str, cost: str) -> float:
        """Of "bytes" or "operations": the profile's count, over the phase's whole time."""
        run = self.ours[-1]
        total: int = sum(kind[cost] for kind in run[f"{phase}_profile"])
        tokens: int = run["repetitions"][0][f"{phase}_tokens"]
        return self.rate(phase) * total / tokens

    def best_setting(self) -> str:
        """Of those that were measured in every round."""
        rounds = max(map(len, self.theirs.values()))
        whole = [setting for setting, rates in self.theirs.items() if len(rates) == rounds]
        return max(whole, key=lambda setting: median(self.theirs[setting]))


class Result:
    def __init__(self, row: Row, samples: Samples) -> None:
        self.row, self.samples = row, samples
        last = samples.ours[-1]
        self.rate = samples.rate(row.phase)
        self.peer_rate = median(samples.theirs[samples.best_setting()]) if samples.theirs else 0
        self.bytes_read = row.bytes_read(last["weight_bytes"], last["cache_bytes_per_token"])
        cache_bytes = row.batch * (row.depth + row.decode) * last["cache_bytes_per_token"]
        self.other_bytes = last["peak_rss_bytes"] - last["weight_bytes"] - cache_bytes

    def bandwidth_share(self) -> float:
        return 0 if self.row.prompt else self.rate * self.bytes_read / self.samples.limit("read")

    def arithmetic_share(self) -> float:
        """Of the time, if matrices ran at the int8 peak and attention at the float peak."""
        int8, floats = self.samples.limit("int8"), self.samples.limit("float")
        if not int8:
            return 0
        seconds = self.row.int8_operations() / int8 + self.row.float_operations() / floats
        return self.rate * seconds

    def verdict(self) -> str:
        target = self.row.target
        ratio = target.ratio_for(self.samples.limits[-1]["kernels"])
        goals = {}
        if ratio:
            goals[f"{ratio:g}×"] = self.rate >= ratio * self.peer_rate
        if target.bandwidth:
            goals[percent(target.bandwidth)] = self.bandwidth_share() >= target.bandwidth
        if not goals:
            return ""
        return f"{' or '.join(goals)}: {'met' if any(goals.values()) else 'MISSED'}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share else ""


def table(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def versus_cells(result: Result) -> dict[str, str]:
    return {
        "shape": result.row.size,
        "work": result.row.work,
        "ingle": f"{result.rate:.1f}",
        "llama.cpp": f"{result.peer_rate:.1f}",
        "ratio": f"{result.rate / result.peer_rate:.2f}",
        "of bandwidth": percent(result.bandwidth_share()),
        "of arithmetic": percent(result.arithmetic_share()),
        "target": result.verdict(),
        "llama.cpp's best": result.samples.best_setting(),
    }


def alone_cells(result: Result) -> dict[str, str]:
    return {
        "shape": result.row.size,
        "work": result.row.work,
        "ingle": f"{result.rate:.1f}",
        "GB/s": f"{result.rate * result.bytes_read / 1e9:.1f}",
        "of bandwidth": percent(result.bandwidth_share()),
        "MB beyond weights and cache": f"{result.other_bytes / 1e6:.0f}",
        "target": result.verdict(),
    }


def family_cells(row: Row, samples: Samples, dense: Samples | None) -> dict[str, str]:
    bandwidth = samples.profiled_rate("decode", "bytes") / samples.limit("read")
    operations = samples.profiled_rate("prefill", "operations")
    of_dense = operations / dense.profiled_rate("prefill", "operations") if dense else 0
    met = bandwidth >= row.target.bandwidth and of_dense >= row.target.of_dense
    goals = f"{percent(row.target.bandwidth)} and {percent(row.target.of_dense)}"
    return {
        "shape": row.shape,
        "layers": str(row.layers),
        "decode": f"{samples.rate('decode'):.1f}",
        "of bandwidth": percent(bandwidth),
        "prefill": f"{samples.rate('prefill'):.1f}",
        "GOP/s": f"{operations / 1e9:.0f}",
        "of dense": percent(of_dense),
        "target": f"{goals}: {'met' if met else 'MISSED'}" if dense and row != DENSE else "",
    }


def machine(measured: dict[Row, Samples]) -> str:
    probe = next(iter(measured.values())).limits[0]
    return f"{probe['kernels']}, {probe['threads']} threads"


def markdown(measured: dict[Row, Samples]) -> str:
    everything = Samples(limits=[probe for got in measured.values() for probe in got.limits])
    read, int8, floats = (everything.limit(name) / 1e9 for name in ("read", "int8", "float"))
    heading = (
        f"Tokens a second ({machine(measured)}). The machine reads {read:.1f} GB/s, "
        f"and peaks at {int8:.0f} int8 GOP/s and {floats:.0f} float GOP/s.\n"
    )
    versus, alone, families = [], [], []
    for row, samples in measured.items():
        if row.layers:
            families.append(family_cells(row, samples, measured.get(DENSE)))
        elif row.job:
            versus.append(versus_cells(Result(row, samples)))
        else:
            alone.append(alone_cells(Result(row, samples)))
    return "\n".join([heading, *(table(rows) for rows in (versus, alone, families) if rows)])


def svg(measured: dict[Row, Samples]) -> str | None:
    pairs = [
        chart.Pair(f"{result.row.size} {result.row.work}", result.rate, result.peer_rate)
        for result in (Result(row, samples) for row, samples in measured.items() if row.job)
    ]
    title = f"Tokens a second on Qwen3 shapes at 4 bits ({machine(measured)})"
    return chart.draw(title, pairs) if pairs else None
