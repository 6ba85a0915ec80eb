import os

from huey import RedisHuey, SqliteHuey

from histostore.integrations.huey import instrument
from tests.integrations import other_tools
from tests.integrations.conformance import jobs

if "ON_SQLITE" in os.environ:
    huey = SqliteHuey("shop", filename="huey.sqlite", timeout=60)
else:
    huey = RedisHuey("shop", url=jobs.BROKER_URL)
other_tools.around(lambda: instrument(huey))

succeed, hold, die = (huey.task()(job) for job in (jobs.succeed, jobs.hold, jobs.die))
flaky = huey.task(retries=1)(jobs.flaky)
