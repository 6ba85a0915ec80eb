"""What is recorded is what is read, in every report and in both tiers."""

import json
from datetime import datetime

import pytest

from histostore.query.timeline import timelines
from tests.query import model

TIERS = [
    pytest.param("8h", 7 * 3600, 60, id="minutes"),
    pytest.param("72h", 70 * 3600, 600, id="ten-minutes"),
]


def by_step(runs, step_seconds):
    return model.grouped(runs, lambda run: run.at // step_seconds * step_seconds)


def epoch(text):
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


def assert_ranks(entries, key, runs, insights):
    expected = model.grouped(runs, lambda run: getattr(run, key))
    assert sorted(entry[key] for entry in entries) == sorted(expected)
    totals = [entry["total_seconds"] for entry in entries]
    assert totals == sorted(totals, reverse=True)
    for entry in entries:
        model.assert_summarises(entry, expected[entry[key]], insights)


def assert_steps(document, runs, insights):
    expected = by_step(runs, document["step_seconds"])
    assert [epoch(step["at"]) for step in document["series"]] == sorted(expected)
    for step in document["series"]:
        model.assert_summarises(step, expected[epoch(step["at"])], insights)


@pytest.mark.parametrize(("period", "span_seconds", "step_seconds"), TIERS)
@pytest.mark.parametrize(
    ("seed", "count", "insights"), [(1, 2000, True), (2, 60, True), (3, 500, False)]
)
def test_every_report_agrees_with_the_model(
    metrics_with, seed, count, insights, period, span_seconds, step_seconds
):
    metrics = metrics_with(insights=insights)
    runs = model.random_runs(seed, count, span_seconds)
    model.record_all(runs)

    def read(query, **arguments):
        document = query(period=period, **arguments).to_dict()
        assert json.loads(json.dumps(document, allow_nan=False)) == document
        assert (document["step_seconds"], document["warnings"]) == (step_seconds, [])
        return document

    assert_ranks(read(metrics.queues)["queues"], "queue", runs, insights)
    for queue in (None, *model.QUEUES):
        in_queue = [run for run in runs if queue in (None, run.queue)]
        assert_ranks(read(metrics.jobs, queue=queue)["jobs"], "job_class", in_queue, insights)
        assert_steps(read(metrics.series, queue=queue), in_queue, insights)
        for job_class in model.CLASSES:
            own = [run for run in in_queue if run.job_class == job_class]
            job = read(metrics.job, job_class=job_class, queue=queue)
            model.assert_summarises(job, own, insights)
            assert_steps(job, own, insights)
            assert job["histogram"] == model.histogram(own)
            assert job["queues"] == sorted({run.queue for run in own})
            assert [step["histogram"] for step in job["series"]] == [
                model.histogram(step) for _, step in sorted(by_step(own, step_seconds).items())
            ]


@pytest.mark.parametrize(("period", "span_seconds", "step_seconds"), TIERS)
def test_a_window_holds_exactly_the_steps_from_its_start_to_its_end(
    metrics, period, span_seconds, step_seconds
):
    runs = model.random_runs(4, 400, span_seconds)
    model.record_all(runs)
    instants = sorted({run.at for run in runs})

    # Both bounds fall on recorded runs, where an error of one step would show.
    for first, last in zip(instants[:60:6], instants[-1:-60:-6], strict=True):
        report = metrics.jobs(period=last - first, end=last)
        assert report.step_seconds == step_seconds
        assert report.start.timestamp() == first // step_seconds * step_seconds
        inside = [
            run
            for at, step in by_step(runs, step_seconds).items()
            if report.start.timestamp() <= at < last
            for run in step
        ]
        assert_ranks(report.to_dict()["jobs"], "job_class", inside, insights=False)


@pytest.mark.parametrize(("period", "span_seconds", "step_seconds"), TIERS)
@pytest.mark.parametrize(
    ("by", "names", "queue"),
    [
        ("job_class", ["🚀", "never ran", "a|b"], None),
        ("job_class", ["a"], "почта"),
        ("queue", ["почта", "default"], None),
        ("queue", [], None),
    ],
)
def test_timelines_give_each_name_its_total_time_in_each_step(
    metrics, by, names, queue, period, span_seconds, step_seconds
):
    runs = model.random_runs(5, 300, span_seconds)
    model.record_all(runs, flushes=1)
    window = metrics.window(period=period)

    lines = timelines(metrics._store.snapshot(), window, by, names, queue)

    assert list(lines) == names
    timed = [run for run in runs if run.outcome == "success" and queue in (None, run.queue)]
    for name in names:
        steps = by_step([run for run in timed if getattr(run, by) == name], step_seconds)
        expected = [sum(run.seconds for run in steps[at]) for at in window.steps]
        assert lines[name] == pytest.approx(expected)
