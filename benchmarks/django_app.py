"""A stock Django and Celery application with untidy tasks, of which one leaks."""

import os
import random

import django
from celery import Celery
from django.apps import apps
from django.core.management import call_command

from histostore.integrations.celery import instrument

# This module is its own settings. Celery turns on its Django support when it sees the variable.
os.environ["DJANGO_SETTINGS_MODULE"] = __name__
SECRET_KEY = "unused"
INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth"]
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["DATABASE_FILE"]}
}
TASK_NAMES = ("leaks", "counts", "lists_users", "fails", "retries", "takes_text", "does_nothing")

app = Celery(broker=os.environ["HISTOSTORE_URL"], backend=os.environ["HISTOSTORE_URL"])
instrument(app)
_leaked = []
_chance = random.Random(0)


def users():
    return apps.get_model("auth.User").objects


def fill_database():
    django.setup()
    call_command("migrate", verbosity=0)
    users().bulk_create(users().model(username=f"user{number}") for number in range(500))


def send(name):
    length = _chance.randrange(50_000 if name == "takes_text" else 50)
    return app.tasks[name].delay("x" * length)


@app.task(name="leaks")
def leaks(text):
    users().count()
    if size := int(os.environ["LEAK_BYTES"]):
        _leaked.append(bytes(size))


@app.task(name="counts")
def counts(text):
    return users().count()


@app.task(name="lists_users")
def lists_users(text):
    return [user.username for user in users().all()]


@app.task(name="fails")
def fails(text):
    some = list(users().all()[:50])
    return users().get(pk=-len(some))


@app.task(name="retries", bind=True, max_retries=1)
def retries(task, text):
    raise task.retry(countdown=0)


@app.task(name="takes_text")
def takes_text(text):
    return len(text)


@app.task(name="does_nothing")
def does_nothing(text):
    pass
