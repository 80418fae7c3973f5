import pytest


@pytest.fixture
def scalars():
    """Reads a TensorBoard folder into {tag: {step: value}}."""
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def read(folder):
        (file,) = folder.rglob("events.out.tfevents.*")
        found = events.EventAccumulator(str(file)).Reload()
        return {tag: {event.step: event.value for event in found.Scalars(tag)} for tag in found.Tags()["scalars"]}

    return read
