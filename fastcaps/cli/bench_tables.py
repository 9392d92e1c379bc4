"""A benchmark's results as tables."""

import statistics

from fastcaps.benchmark.results import Comparison, Measurement, Report
from fastcaps.cli.common import make_console, make_table, say


def _number(value: float | None) -> str:
    """At least three significant digits, and no exponent."""
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{float(f'{value:.3g}'):g}"


def _megabytes(size: int | None) -> str:
    return _number(None if size is None else size / 1e6)


def _errors(measurement: Measurement) -> str:
    errors = (measurement.output_error, measurement.gradient_error)
    return " / ".join(f"{error:.0e}" for error in errors if error is not None)


def print_comparison(comparison: Comparison) -> None:
    described = "" if comparison.description in comparison.case else f" ({comparison.description})"
    say(f"\n{comparison.case}{described}: {comparison.setting}", style="bold")
    error = "error / grad" if comparison.mode == "training" else "error"
    table = make_table("", "ms", "spread", "samples/s", "time", "peak MB", error)
    ours = comparison.fastest("fastcaps")
    for each in comparison.measurements:
        if each.seconds:
            table.add_row(
                each.name,
                _number(each.median * 1e3),
                f"±{each.spread:.0%}",
                _number(comparison.samples / each.median),
                f"{each.median / ours.median:.2f}×" if ours else "",
                _megabytes(each.peak_bytes),
                _errors(each),
                style={"fastcaps": "bold", "baseline": None, "aside": "dim"}[each.role],
            )
    if table.rows:
        make_console().print(table)
    for each in comparison.measurements:
        if each.failure:
            say(f"{each.name}: {each.failure}", style="yellow")
    if ours and (rival := comparison.fastest("baseline")):
        say(f"speed-up {comparison.speed_up:.2f}× over the fastest baseline ({rival.name})")


def print_summary(report: Report) -> None:
    """One row a case, with the worst speed-up and the geometric mean, for each setting."""
    for setting, comparisons in report.by_setting().items():
        if len(comparisons) < 2:
            continue
        say(f"\nSummary: {setting}", style="bold")
        table = make_table("case", "fastcaps ms", "baseline ms", "fastest", "speed-up")
        ratios = {}
        for each in comparisons:
            ours, rival = each.fastest("fastcaps"), each.fastest("baseline")
            times = [_number(one.median * 1e3) if one else "failed" for one in (ours, rival)]
            ratio = each.speed_up
            table.add_row(
                each.case, *times, rival.name if rival else "", f"{ratio:.2f}×" if ratio else ""
            )
            if ratio:
                ratios[each.case] = ratio
        make_console().print(table)
        if ratios:
            worst = min(ratios, key=ratios.__getitem__)
            mean = statistics.geometric_mean(ratios.values())
            say(
                f"geometric mean {mean:.2f}× of {len(ratios)}; worst {ratios[worst]:.2f}× ({worst})"
            )
