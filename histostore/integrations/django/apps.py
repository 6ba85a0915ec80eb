"""The app, which reads the project's settings and follows its tasks."""

import functools

from django.apps import AppConfig, apps
from django.core import checks
from django.core.signals import setting_changed

from histostore.integrations.common import if_supported
from histostore.integrations.django import project
from histostore.integrations.django.tasks import TaskHooks


class HistostoreConfig(AppConfig):  # type: ignore[misc]
    name = "histostore.integrations.django"
    label = verbose_name = "histostore"

    def ready(self) -> None:
        project.apply_settings()
        setting_changed.connect(project.follow_change)
        checks.register(project.check_names)
        _follow_tasks()


@functools.cache  # a test that changes INSTALLED_APPS makes every app ready again
def _follow_tasks() -> None:
    hooks = TaskHooks(project.task_options())

    @if_supported("django-tasks-db")
    def follow_db_workers() -> None:
        # Imported here, since it needs that package and its models.
        from histostore.integrations.django.db_worker import follow_workers

        follow_workers(hooks)

    if apps.is_installed("django_tasks_db"):
        follow_db_workers()
