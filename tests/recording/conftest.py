import pytest

import histostore


@pytest.fixture(params=[False, True], ids=["insights off", "insights on"])
def recorded(request, configure):
    configure(insights=request.param, skip_first_job=False)

    def flush_and_read(**filters):
        assert histostore.flush(30)
        return {job.job_class: job for job in histostore.Metrics().jobs(**filters).jobs}

    return flush_and_read
