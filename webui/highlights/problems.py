"""What is wrong right now: listed on the home page, and counted on every page."""

from typing import TYPE_CHECKING

from histostore import StoreError
from histostore.analysis.problems.results import ProblemsReport

if TYPE_CHECKING:
    from webui.view import Site


def current(site: "Site") -> ProblemsReport | None:
    try:
        return site.cached("problems", site.metrics.problems)
    except StoreError:
        return None
