"""A period beside the one before it."""

from flask import request

from histostore.query import formats
from webui.view import Site, render, without_start

_PERIODS = ("24h", "3d", "7d")
_LISTED, _ALL = 10, 10**6


def report_page(site: Site) -> str:
    without_start(site)
    period, end = request.args.get("period", "").strip() or None, request.args.get("end")
    report = site.cached(
        ("report", period, end), lambda: site.metrics.report(period=period, end=end)
    )
    seconds = (report.start - report.before_start).total_seconds()
    return render(
        site,
        "report",
        report=report,
        warnings=report.warnings,
        sections=report.sections(_ALL if request.args.get("rows") == "all" else _LISTED),
        periods=_PERIODS,
        chosen=period or formats.period(seconds),
    )
