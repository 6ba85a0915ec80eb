from tests.integrations.conformance import jobs

SECRET_KEY = "for the tests"
USE_TZ = True
INSTALLED_APPS = ["django_tasks_db"] + ([] if jobs.IS_BARE else ["histostore.integrations.django"])
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": "tasks.sqlite",
        "OPTIONS": {
            "transaction_mode": "EXCLUSIVE",
            "timeout": 60,
            "init_command": "PRAGMA synchronous=OFF",
        },
    }
}
TASKS = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend", "QUEUES": []}}
HISTOSTORE_TASKS = jobs.OPTIONS
