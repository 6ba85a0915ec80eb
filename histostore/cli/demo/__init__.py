"""``histostore demo``: a private Redis, real workers, sample history and the UI."""
