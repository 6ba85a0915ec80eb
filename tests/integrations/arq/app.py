from arq import create_pool, cron, func
from arq.connections import RedisSettings

from histostore.integrations.arq import instrument
from tests.integrations import other_tools
from tests.integrations.conformance import jobs

bodies = jobs.async_jobs(leading_arguments=1)


async def block(ctx, name):
    jobs.hold(name)


class WorkerSettings:
    functions = (block, func(bodies["hold"], name="hold"), bodies["fail"])
    cron_jobs = (cron(bodies["succeed"], run_at_startup=True, month=2, day=29, hour=3, minute=7),)
    redis_settings = RedisSettings.from_dsn(jobs.BROKER_URL)
    max_jobs = 260
    poll_delay = 0.2


other_tools.around(lambda: instrument(WorkerSettings))


async def send(name, *args, times=1):
    async with await create_pool(WorkerSettings.redis_settings) as redis:
        for _ in range(times):
            await redis.enqueue_job(name, *args)
