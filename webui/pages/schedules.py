"""The schedules, each with a strip of its latest due times."""

from webui.context import metrics
from webui.links import parameter
from webui.rendering import render


def schedules_page() -> str:
    report, search = metrics.schedules(), (parameter("q") or "").casefold()
    matching = [s for s in report.schedules if search in f"{s.name}\n{s.job_class}".casefold()]
    return render("schedules", report=report, matching=matching)
