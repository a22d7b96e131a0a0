"""`pyshard bench`: its options, and its tables."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pyshard.cli import display
from pyshard.partition import MAX_WORLD_SIZE

if TYPE_CHECKING:
    from pyshard.bench.report import BenchReport, HeadReport, ReshardReport, Result


def bench(
    classes: Annotated[int, Option(min=1, metavar="N", help="Classes in all.")] = 100_000,
    width: Annotated[int, Option(min=1, metavar="D", help="The size of a centre.")] = 512,
    old_ranks: Annotated[
        int, Option(min=1, max=MAX_WORLD_SIZE, metavar="A", help="Ranks to reshard from.")
    ] = 8,
    new_ranks: Annotated[
        int, Option(min=1, max=MAX_WORLD_SIZE, metavar="B", help="Ranks to reshard to.")
    ] = 6,
    batch: Annotated[int, Option(min=1, metavar="N", help="The head's global batch.")] = 128,
    sample_rate: Annotated[
        float, Option(min=0, max=1, metavar="X", help="The share of classes that the head samples.")
    ] = 0.1,
    no_head: Annotated[
        bool, Option("--no-head", help="Only reshard, which takes far less memory.")
    ] = False,
    rounds: Annotated[int, Option(min=1, metavar="N", help="Timings to take the median of.")] = 5,
    device: Annotated[str, Option(metavar="DEV", help="cpu, cuda or cuda:N.")] = "cpu",
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time resharding and a head step on this machine.

    Resharding runs beside NumPy, torch and a bare copy. The head needs torch, and runs beside the
    textbook head and its bare matrix products. Exits with 1 if a result is wrong, or if the sizes
    would not fit in memory.
    """
    from pyshard.bench.devices import find_device
    from pyshard.bench.report import HeadSizes, ReshardSizes
    from pyshard.bench.run import run

    resharding = ReshardSizes(
        classes=classes, width=width, old_ranks=old_ranks, new_ranks=new_ranks
    )
    head = HeadSizes(classes=classes, width=width, batch=batch, sample_rate=sample_rate)
    with display.status("Starting") as announce:
        report = run(
            find_device(device),
            resharding,
            None if no_head else head,
            rounds=rounds,
            announce=announce,
        )
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    else:
        _show(report)


def _show(report: "BenchReport") -> None:
    machine = report.machine
    rows = [("CPU", machine.processor), ("Threads", str(machine.threads))]
    if machine.gpu:
        rows.append(("GPU", f"{machine.gpu} ({machine.device})"))
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    display.table([*rows, ("Versions", versions), ("Rounds", report.rounds)])
    _show_resharding(report.reshard)
    if report.head:
        _show_head(report.head)
    for note in report.notes:
        display.show("", f"Note: {note}")


def _show_resharding(report: "ReshardReport") -> None:
    sizes = report.sizes
    display.show(
        "",
        f"Resharding {sizes.classes:,} float32 centres of size {sizes.width:,}, from "
        f"{sizes.old_ranks:,} ranks to {sizes.new_ranks:,}",
    )
    rows = [("Layout", "By", "Median", "Range", "Over the copy", "Read and written")]
    for name, layout in report.layouts.items():
        label = name
        for who, result in layout.results.items():
            speed = f"{display.size(layout.bytes / result.seconds)}/s"
            rows.append((label, who, _median(result), _range(result), _ratio(result), speed))
            label = ""
    display.table(rows)


def _show_head(report: "HeadReport") -> None:
    display.show("", f"A head step: {report.sizes}, {report.dtype} products")
    rows = [("By", "Median", "Range", "Over the products", "Host", "GPU")]
    for who, result in report.results.items():
        host = device = "-"
        if split := report.splits.get(who):
            host, device = (f"{_milliseconds(each)} ms" for each in (split.host, split.device))
        rows.append((who, _median(result), _range(result), _ratio(result), host, device))
    display.table(rows if report.splits else [row[:-2] for row in rows])


def _median(result: "Result") -> str:
    return f"{_milliseconds(result.seconds)} ms"


def _range(result: "Result") -> str:
    return f"{_milliseconds(min(result.rounds))} to {_milliseconds(max(result.rounds))}"


def _ratio(result: "Result") -> str:
    return f"{result.ratio:.2f}x"


def _milliseconds(seconds: float) -> str:
    value = seconds * 1000
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
