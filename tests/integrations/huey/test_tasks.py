"""How each end of a task counts. Huey's own ``execute`` runs it, as in a consumer's worker."""

import contextlib
import datetime
import json
import pickle
import time

import huey as huey_package
import pytest
from huey import CancelExecution, Huey, MemoryHuey, RetryTask
from huey.registry import Message
from huey.serializer import Serializer, SignedSerializer

import histostore
from histostore.integrations.huey import instrument
from histostore.integrations.huey.broker import HueyBroker
from tests.integrations.figures import Figures, errors_of

only_in_huey_3 = pytest.mark.skipif(huey_package.__version__ < "3", reason="new in Huey 3")


@pytest.fixture
def huey(metrics):
    huey = MemoryHuey("shop")
    instrument(huey)
    instrument(huey)
    return huey


def work_off(huey):
    """Return each job's successes, failures, retries and skips."""
    while len(huey):
        huey.execute(huey.dequeue())
    return {n: (j.successes, j.failures, j.retries, j.skipped or 0) for n, j in jobs().items()}


def jobs():
    assert histostore.flush(60)
    return Figures(f"{__name__}.").jobs()


def raising(huey, error, **options):
    errors = [error]

    @huey.task(**options)
    def job():
        if errors:
            raise errors.pop()

    return job


@pytest.mark.parametrize(
    ("error", "options", "counts"),
    [
        (ValueError(), {}, (0, 1, 0, 0)),
        (ValueError(), {"retries": 3}, (1, 0, 1, 0)),
        (ValueError(), {"retries": 1, "retry_delay": 60}, (0, 0, 1, 0)),
        (RetryTask(), {}, (1, 0, 1, 0)),
        (CancelExecution(), {}, (0, 0, 0, 1)),
        (CancelExecution(retry=False), {"retries": 3}, (0, 0, 0, 1)),
        (CancelExecution(retry=True), {}, (1, 0, 1, 0)),
        (KeyboardInterrupt(), {"retries": 3}, (0, 1, 0, 0)),
    ],
)
def test_an_exception_counts_as_its_author_meant(huey, error, options, counts):
    raising(huey, error, **options)()
    assert work_off(huey) == {"job": counts}


@pytest.mark.parametrize(("error", "counted"), [(ValueError(), "ValueError"), (None, "OSError")])
def test_a_storage_that_is_down_fails_a_task_and_hides_no_error_of_its_own(
    huey, metrics, error, counted
):
    @huey.task()
    def job():
        huey.storage.put_data = refuse
        if error:
            raise error
        return "a result"

    def refuse(*_, **__):
        raise OSError

    job()
    with pytest.raises(OSError):
        work_off(huey)

    assert work_off(huey) == {"job": (0, 1, 0, 0)}
    assert [*errors_of(metrics)] == [("job", counted)]


def test_an_interrupted_task_that_a_handler_queues_again_is_a_retry(huey):
    huey.signal("interrupted")(lambda signal, task: huey.enqueue(task))
    raising(huey, KeyboardInterrupt())()
    assert work_off(huey) == {"job": (1, 0, 1, 0)}


@pytest.mark.parametrize("options", [{}, {"retries": 1, "retry_delay": 60}])
def test_a_task_that_is_locked_out_is_skipped(huey, options):
    huey.task(name="job", **options)(huey.lock_task("one")(jobs))()
    with huey.lock_task("one"):
        assert work_off(huey) == {"job": (0, 0, 0, 1)}


@only_in_huey_3
def test_a_task_over_its_rate_limit_is_skipped(huey):
    huey.task(name="job")(huey.rate_limit("none", limit=0, per=10**9)(jobs))()
    assert work_off(huey) == {"job": (0, 0, 0, 1)}


def test_a_task_that_is_revoked_or_that_a_hook_cancels_is_skipped(huey):
    @huey.pre_execute()
    def cancel(task):
        raise CancelExecution

    huey.task(name="revoked")(jobs)().revoke()
    huey.task(name="cancelled")(jobs)()
    assert work_off(huey) == {"revoked": (0, 0, 0, 1), "cancelled": (0, 0, 0, 1)}


def test_the_steps_behind_a_failure_are_skipped_once(huey):
    first = huey.task(name="first", retries=1)(lambda: 1 / 0)
    later = huey.task(name="later")(lambda: None)
    huey.enqueue(first.s().then(later).then(later))
    assert work_off(huey) == {"first": (0, 1, 1, 0), "later": (0, 0, 0, 2)}


@pytest.mark.parametrize(
    ("body", "error"), [(lambda: (n for n in ()), TypeError), (lambda: exit(3), SystemExit)]
)
def test_an_error_outside_the_task_is_a_failure_and_ends_the_run(huey, metrics, body, error):
    huey.task(name="job")(body)()
    # Up to 3.6.0, Huey also lets out the error of a result that cannot be pickled.
    with contextlib.suppress(error):
        work_off(huey)
    assert histostore.current() is None
    assert work_off(huey) == {"job": (0, 1, 0, 0)}
    assert [each.error_type for each in metrics.errors().errors] == [error.__name__]


def test_a_message_without_a_task_fails_when_it_is_taken_and_not_when_it_is_listed(huey, metrics):
    removed = huey.task(name="removed")(jobs)
    huey.add_schedule(task := removed.s())
    removed.unregister()
    huey.storage.enqueue(b"no pickle")
    for read in (huey.scheduled, huey.pending, huey.read_schedule, huey.dequeue):
        try:
            assert read() == []
        except Exception as error:  # Huey 2 raises from all four
            assert isinstance(error, pickle.UnpicklingError | huey_package.exceptions.HueyException)
    assert work_off(huey) == {"removed": (0, 1, 0, 0), "(unknown)": (0, 1, 0, 0)}
    assert errors_of(metrics)["removed", "histostore.errors.NotRegistered"] == (1, None, task.id)


def test_immediate_mode_records_nothing(huey):
    huey.immediate = True
    assert huey.task()(lambda: 7)().get() == 7
    assert jobs() == {}


def test_a_track_on_the_task_is_its_run_and_any_other_is_a_step(huey):
    @huey.task(name="job")
    @histostore.track("my own name", queue="elsewhere")
    def tracked():
        with histostore.track("step"):
            pass

    tracked()
    assert work_off(huey) == {"job": (1, 0, 0, 0), "step": (1, 0, 0, 0)}


def at(monkeypatch, seconds_ago, send):
    now = time.time()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now - seconds_ago)
        return send()


def test_wait_begins_when_a_task_is_due(huey, monkeypatch):
    def eta(seconds_ago):
        return datetime.datetime.now(datetime.timezone.utc) - datetime.timedelta(0, seconds_ago)

    def task(name):
        return huey.task(name=name)(lambda: None)

    at(monkeypatch, 5000, task("plain"))
    at(monkeypatch, 5000, lambda: task("delayed").schedule(eta=eta(3000)))
    at(monkeypatch, 1000, lambda: task("backdated").schedule(eta=eta(3000)))
    at(monkeypatch, 5000, raising(huey, ValueError(), name="retried", retries=1))
    at(monkeypatch, 400 * 86_400, task("absurd"))
    huey.add_schedule(task("overdue").s(eta=eta(2000)))
    assert HueyBroker(huey).measure(["shop"])["shop"][:2] == (6, 0)
    for due in huey.read_schedule():
        huey.enqueue(due)
    work_off(huey)
    assert {name: job.mean_wait_seconds for name, job in jobs().items()} == pytest.approx(
        {"plain": 5000, "delayed": 3000, "backdated": 1000, "retried": 2500}
        | {"absurd": None, "overdue": 2000},
        abs=200,
    )


def test_equal_tasks_are_still_equal_in_the_schedule(huey):
    task = huey.task()(jobs).s(delay=60)
    huey.add_schedule(task)
    huey.add_schedule(task)
    assert len(set(huey.storage.scheduled_items())) == 1


class Json(Serializer):
    def _serialize(self, data):
        return json.dumps(data).encode()

    def _deserialize(self, data):
        return Message(*json.loads(data))


@pytest.mark.parametrize(
    ("make_serializer", "has_wait"),
    [
        (Serializer, True),
        (lambda: Serializer(compression=True), True),
        (lambda: SignedSerializer("secret", compression=True, use_zlib=True), True),
        (Json, False),
    ],
)
def test_a_consumer_without_histostore_reads_the_same_message(metrics, make_serializer, has_wait):
    ours, bare = (MemoryHuey("shop", serializer=make_serializer()) for _ in range(2))
    instrument(ours)
    task = ours.task(name="job")(lambda *args, **kwargs: None).s(7, to="a")
    bare.task(name="job")(lambda: None)

    ours.enqueue(task)
    [sent], read = ours.storage.enqueued_items(), bare.serializer.deserialize
    assert repr(read(sent)) == repr(read(bare.serialize_task(task)))
    assert ours.serializer.serialize("a result")[10:] == bare.serializer.serialize("a result")[10:]
    assert work_off(ours) == {"job": (1, 0, 0, 0)}
    assert (jobs()["job"].mean_wait_seconds is not None) == has_wait


def test_anything_but_an_instance_is_refused():
    with pytest.raises(TypeError, match="takes a Huey instance, not type"):
        instrument(Huey)
