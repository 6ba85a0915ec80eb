"""A Django project. Each test gives it a settings module of its own, built on `base`."""
