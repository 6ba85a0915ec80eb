from celery import Celery

from histostore.integrations.celery import instrument

app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
instrument(app)


@app.task(name="count_users")
def count_users():
    from django.contrib.auth.models import User

    return User.objects.count()
