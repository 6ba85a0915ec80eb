"""Django: add ``"histostore.integrations.django"`` to ``INSTALLED_APPS``."""
