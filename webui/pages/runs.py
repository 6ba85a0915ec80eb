"""What happened to one job, or the runs that are kept of a class."""

from flask import request

from webui.view import Period, Site, optional_name, render

_ROWS_AT_FIRST = 100


def runs_page(site: Site) -> str:
    job_class, queue, job_id = map(optional_name, ("job_class", "queue", "job_id"))
    period = None if job_id else Period.requested(site)
    query = period.query if period else {}
    report = site.metrics.runs(job_class, job_id=job_id, queue=queue, **query)
    return render(
        site,
        "runs",
        period=period,
        report=report,
        warnings=report.warnings,
        job_class=job_class,
        job_id=job_id and job_id.strip(),
        limit=None if request.args.get("rows") == "all" else _ROWS_AT_FIRST,
    )
