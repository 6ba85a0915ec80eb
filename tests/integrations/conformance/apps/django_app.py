import datetime

import django
from django.apps import apps
from django.core.management import call_command
from django.utils import timezone

from tests.integrations.conformance import jobs

if django.VERSION >= (6,):
    from django.tasks import task
else:
    from django_tasks import task

if jobs.IS_BARE:
    django.setup()
    call_command("migrate", verbosity=0)

for name, job in jobs.plain_jobs().items():
    job.__module__ = __name__  # where the worker looks for the task
    globals()[name] = task(job, queue_name=jobs.QUEUE)


def instrument_app():
    """Django's producers need nothing."""


def send(name, *args, **options):
    return globals()[name].using(**options).enqueue(*args).id


def send_unstorable():
    send("unstorable")
    return "TypeError"


def send_unregistered():
    rows = apps.get_model("django_tasks_database.DBTaskResult").objects
    rows.filter(id=send("succeed")).update(task_path=f"{__name__}.removed")


def send_later():
    send("succeed", run_after=timezone.now() + datetime.timedelta(seconds=jobs.HOUR_SECONDS))
