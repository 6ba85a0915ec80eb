"""What a store holds, so that readers need not be told how its workers are set up."""

from histostore.query.results import ContentsReport, optional_instant
from histostore.query.summaries import QUEUE
from histostore.query.window import Window
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema.fleet_tables import FLEET, RESTARTS
from histostore.storage.schema.job_tables import SKIPS
from histostore.storage.schema.tables import JOBS


def read_contents(snapshot: Snapshot, window: Window) -> ContentsReport:
    state = snapshot.state
    last_run_at, last_sample_at = state.written_at(JOBS, SKIPS), state.written_at(FLEET, RESTARTS)
    series = snapshot.series_names(JOBS, window.start) + snapshot.series_names(SKIPS, window.start)
    return ContentsReport(
        insights=snapshot.settings.insights,
        retention_seconds=snapshot.settings.retention,
        trend_retention_seconds=snapshot.settings.trend_retention,
        history_retention_seconds=snapshot.settings.history_retention,
        queues=tuple(sorted({names[QUEUE] for names in series})),
        last_run_at=optional_instant(last_run_at),
        last_sample_at=optional_instant(last_sample_at),
        **window.header(),
    )
