"""What measuring queues costs a broker, and how near `slots_needed` comes to the truth."""

import os
import random
import time
from contextlib import ExitStack, redirect_stdout

import dramatiq
import rq
from celery import Celery
from dramatiq.brokers.redis import RedisBroker

import histostore
from benchmarks.measuring import Figure
from histostore.integrations.celery.broker import CeleryBroker
from histostore.integrations.dramatiq.broker import DramatiqBroker
from histostore.integrations.rq.broker import RqBroker
from histostore.settings import Settings
from tests.integrations.harness import WorkerCommand
from tests.support.servers import RedisServer

_QUEUES, _JOBS_EACH, _OTHER_KEYS, _ROUNDS = 1000, 3, 1_000_000, 5
_FILL = "for n = ARGV[1], ARGV[1] + 99999 do redis.call('SET', 'cache:' .. n, '') end"
# Jobs a second, and jobs that wait at the start. Each queue has 8 slots, and a job takes 0.5 s.
_LOADS = {"calm": (6, 0), "overloaded": (24, 0), "draining": (10, 800)}


def _brokers(server):
    app, broker = Celery(broker=server.url), RedisBroker(url=server.url, middleware=[])
    for name in [f"queue{n}" for n in range(_QUEUES)] * _JOBS_EACH:
        app.send_task("send", [7], queue=name)
        broker.enqueue(dramatiq.Message(name, "send", (7,), {}, {}))
        rq.Queue(name, connection=server.client).enqueue("shop.send", 7)
    return {
        "Celery": CeleryBroker(Celery(broker=server.url)),
        "Dramatiq": DramatiqBroker(broker),
        "RQ": RqBroker(server.client),
    }


def a_thousand(server):
    """All have jobs, and none is in the configuration. The figures go to another server."""

    def cpu_seconds():
        used = server.client.info("cpu")
        return used["used_cpu_sys"] + used["used_cpu_user"]

    brokers = _brokers(server)
    for start in range(0, _OTHER_KEYS, 100_000):
        server.client.eval(_FILL, 0, start)
    for name, broker in brokers.items():
        while len(list(broker.find_queues())) < _QUEUES:
            pass
        before, own_before = cpu_seconds(), time.process_time()
        for _ in range(_ROUNDS):
            measured = broker.measure(list(broker.find_queues()))
        assert sum(each.depth for each in measured.values()) == _QUEUES * _JOBS_EACH
        to_percent = 100 / _ROUNDS / Settings().sample_interval
        work = f"finding and measuring 1,000 {name} queues among a million keys"
        yield Figure(f"{work}, broker", (cpu_seconds() - before) * to_percent, "%", at_most=1)
        yield Figure(f"{work}, worker", (time.process_time() - own_before) * to_percent, "%")


def slots_needed(server):
    """Random arrivals at three real Celery workers, for one whole minute, at default settings."""
    histostore.configure(url=server.url)
    with RedisServer() as broker, ExitStack() as workers:
        env = {**os.environ, "HISTOSTORE_URL": server.url, "BROKER_URL": broker.url}
        env |= {"EVENTS_URL": broker.url, "INSTRUMENT_CALLS": "[{}]"}
        command = "-m celery -A tests.integrations.celery.app worker -c 8 -l INFO --without-mingle"
        # Each worker's log is printed when it stops, which only a failing test needs.
        workers.enter_context(redirect_stdout(None))
        started = [
            workers.enter_context(WorkerCommand(f"{command} -Q {q} -n {q}".split(), env))
            for q in _LOADS
        ]
        app, chance = Celery(broker=broker.url), random.Random()
        for worker in started:
            worker.wait_for_log(" ready.")

        def send(queue):
            seconds = chance.gammavariate(2, 0.25)
            app.send_task("nap", [seconds], queue=queue)
            return seconds

        minute = (time.time() + 20) // 60 * 60 + 60
        time.sleep(max(minute - 20 - time.time(), 0))
        for queue, (_, waiting) in _LOADS.items():
            for _ in range(waiting):
                send(queue)
        rates, truth, at = [r for r, _ in _LOADS.values()], dict.fromkeys(_LOADS, 0), time.time()
        while (at := at + chance.expovariate(sum(rates))) < minute + 66:
            time.sleep(max(at - time.time(), 0))
            [queue] = chance.choices([*_LOADS], rates)
            truth[queue] += send(queue) / 60 * (minute <= time.time() < minute + 60)
        for queue, slots in truth.items():
            [backlog] = histostore.Metrics().backlog(queue=queue, period="5m").queues
            [found] = [p.slots_needed for p in backlog.points if p.at.timestamp() == minute]
            work = f"error of slots_needed, {queue}: {found:.2f} against {slots:.2f}"
            yield Figure(work, abs(found / slots - 1) * 100, "%", at_most=15)
