"""Every way to run a worker that the table in docs/frameworks.rst has a row for."""

from dataclasses import dataclass, field

APPS = "tests.integrations.conformance.apps"


@dataclass(frozen=True)
class Pool:
    """With two ``slots``, the suite can make jobs overlap."""

    framework: str
    command: str
    slots: int = 2
    env: dict = field(default_factory=dict)

    @property
    def app(self):
        return f"{APPS}.{self.framework}_app"


def celery(pool, slots=2):
    quiet = "--without-mingle --without-gossip --without-heartbeat"
    command = f"-m celery -A {APPS}.celery_app worker -P {pool} -c 2 {quiet}"
    return Pool("celery", command, slots, env={"C_FORCE_ROOT": "true"})  # it accepts pickles


def rq(worker_class):
    return Pool("rq", f"-m rq.cli worker shop -w {APPS}.rq_app.{worker_class}", slots=1)


def dramatiq(threads):
    return Pool("dramatiq", f"-m dramatiq {APPS}.dramatiq_app -p 1 -t {threads}", slots=threads)


def huey(kind, launcher=""):
    consumer = f"huey.bin.huey_consumer {APPS}.huey_app.huey"
    return Pool("huey", f"-m {launcher} {consumer} -k {kind} -w 2 -c 1")


def taskiq(**env):
    options = "--workers 1 --max-async-tasks 2"
    return Pool("taskiq", f"-m taskiq worker {APPS}.taskiq_app:broker {options}", env=env)


POOLS = {
    "Celery prefork": celery("prefork"),
    "Celery solo": celery("solo", slots=1),
    "Celery threads": celery("threads"),
    "Celery gevent": celery("gevent"),
    "RQ Worker": rq("Worker"),
    "RQ SpawnWorker": rq("SpawnWorker"),
    "RQ SimpleWorker": rq("SimpleWorker"),
    "Dramatiq, one thread": dramatiq(threads=1),
    "Dramatiq, several": dramatiq(threads=2),
    "Huey process": huey("process"),
    "Huey thread": huey("thread"),
    "Huey greenlet": huey("greenlet", launcher="gevent.monkey --module"),
    "arq": Pool("arq", f"-m arq {APPS}.arq_app.WorkerSettings"),
    "taskiq, async tasks": taskiq(IS_ASYNC="true"),
    "taskiq, plain functions": taskiq(),
    "Django db_worker": Pool(
        "django",
        "-m django db_worker --queue-name shop --interval 0.05 --no-startup-delay --no-reload",
        slots=1,
        env={"DJANGO_SETTINGS_MODULE": f"{APPS}.django_settings"},
    ),
}
