import pytest


@pytest.fixture
def jobs(jobs):
    """Jobs that export only when a test asks, since loading an exporter is much of what a brief job costs."""
    del jobs.env["OTEL_EXPORTER_OTLP_ENDPOINT"]
    return jobs
