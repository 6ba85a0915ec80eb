from arq import Retry, create_pool, func
from arq.connections import RedisSettings
from arq.constants import abort_jobs_ss

from histostore.integrations.arq import instrument
from tests.integrations.conformance import jobs


async def flaky(ctx):
    try:
        jobs.flaky()
    except KeyError:
        raise Retry(defer=0.01) from None


class WorkerSettings:
    functions = tuple(
        func(job, name=name, max_tries=2)
        for name, job in (jobs.async_jobs(leading_arguments=1) | {"flaky": flaky}).items()
    )
    redis_settings = RedisSettings.from_dsn(jobs.BROKER_URL)
    queue_name = jobs.QUEUE
    max_jobs = 2
    poll_delay = 0.02
    allow_abort_jobs = True


def instrument_app():
    instrument(WorkerSettings, **jobs.OPTIONS)


async def send(name, *args, **options):
    async with await create_pool(WorkerSettings.redis_settings) as redis:
        return (await redis.enqueue_job(name, *args, _queue_name=jobs.QUEUE, **options)).job_id


async def send_unreadable():
    await send("unreadable", jobs.Renamed())
    return "ModuleNotFoundError"


async def send_unstorable():
    await send("unstorable")
    return "TypeError"


async def send_unregistered():
    await send("removed")


async def send_later():
    await send("succeed", _defer_by=jobs.HOUR_SECONDS)


async def send_retried():
    await send("flaky")


async def send_dropped():
    async with await create_pool(WorkerSettings.redis_settings) as redis:
        await redis.zadd(abort_jobs_ss, {await send("dropped"): 0})  # Job.abort(), without its wait


if not jobs.IS_BARE:
    instrument_app()
