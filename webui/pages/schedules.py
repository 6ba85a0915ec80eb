"""The schedules, each with a strip of its latest due times."""

from flask import request

from webui.view import Site, optional_name, render

_ROWS_AT_FIRST = 100


def schedules_page(site: Site) -> str:
    report, wanted = site.metrics.schedules(), (optional_name("q") or "").strip().casefold()
    matching = [
        each for each in report.schedules if wanted in f"{each.name}\n{each.job_class}".casefold()
    ]
    listed = matching if request.args.get("rows") == "all" else matching[:_ROWS_AT_FIRST]
    return render(
        site,
        "schedules",
        report=report,
        warnings=report.warnings,
        listed=listed,
        count=len(matching),
    )
