"""TensorBoard, through the job's own `SummaryWriter`, since it may follow only the newest file of a folder."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePath
from types import ModuleType
from typing import Any

from ..._log import Contained
from ..._patches import Patches
from .figures import Point
from .job_run import Activity, Ending, JobRun, JobRuns

_NOT_FOR_TRAINING = re.compile(r"(?:.*[-_.])?(?:val|valid|validation|eval|evaluation|test|dev)", re.IGNORECASE)

_following = Contained("following TensorBoard")


class _Run(JobRun):
    """A writer, which stands for the run in its folder."""

    def __init__(self, writer: Any) -> None:
        self.writer = writer
        self.is_for_training = not _NOT_FOR_TRAINING.fullmatch(PurePath(writer.file_writer.get_logdir()).name)

    def write(self, points: Sequence[Point]) -> None:
        for point in points:
            for name, value in point.values.items():
                if self.writer.file_writer is None:  # it would start a new file
                    raise OSError("the writer is closed")
                self.writer.add_scalar(name, value, point.step, point.time_s)

    def end(self, totals: Point, ending: Ending) -> None:
        self.write([totals])
        # tensorboardX's flush leaves out what is queued. PyTorch's writer would raise in a job that logs as it closes.
        if ending is Ending.INTERRUPTED and type(self.writer.file_writer).__module__.startswith("tensorboardX"):
            self.writer.close()
        else:  # nothing flushes PyTorch's at the exit
            self.writer.flush()


def _choose(writers: Sequence[Activity], current: Activity | None) -> Activity | None:
    """Pick the writer for training: the one that the job uses most, until it leaves that for a newer one."""
    if len(writers) > 1 or not writers[0].logs:
        writers = [each for each in writers if isinstance(each.run, _Run) and each.run.is_for_training]
    if current and current in writers:
        writers = [each for each in writers if each.opened_at >= current.used_at] or [current]
    return max(writers, key=lambda each: each.logs, default=None)


def watch(runs: JobRuns, patches: Patches) -> None:
    """Follow the writers of PyTorch and tensorboardX, which are also those of Hugging Face and Lightning."""
    runs.choose = _choose

    def hook_writers(module: ModuleType) -> None:
        with _following:
            _watch_writers(module.SummaryWriter, runs, patches)

    def hook_exit(module: ModuleType) -> None:
        """tensorboardX's exit handler closes the file beneath each writer."""
        with _following:
            close = module.EventFileWriter.close

            @patches.wrap(module.EventFileWriter, "close")
            def followed_close(file: object) -> None:
                with _following:
                    for writer in runs.keys():  # noqa: SIM118
                        if getattr(getattr(writer, "file_writer", None), "event_writer", None) is file:
                            runs.closing(writer)
                close(file)

    patches.when_imported("torch.utils.tensorboard.writer", hook_writers)
    patches.when_imported("tensorboardX.writer", hook_writers)
    patches.when_imported("tensorboardX.event_file_writer", hook_exit)


def _watch_writers(writer_class: Any, runs: JobRuns, patches: Patches) -> None:
    init, add_scalar, close = writer_class.__init__, writer_class.add_scalar, writer_class.close

    @patches.wrap(writer_class, "__init__")
    def followed_init(writer: object, *args: object, **kwargs: object) -> None:
        init(writer, *args, **kwargs)
        with _following:
            runs.opened(writer, _Run(writer))

    @patches.wrap(writer_class, "add_scalar")
    def followed_add(writer: object, tag: str, scalar_value: Any, global_step: Any = None, *a: Any, **k: Any) -> None:
        add_scalar(writer, tag, scalar_value, global_step, *a, **k)
        with _following:
            if not runs.is_own_call():
                if not runs.find(writer):  # it was made before we began, or is used again after `close`
                    runs.opened(writer, _Run(writer))
                runs.logged(writer, [tag], global_step)

    @patches.wrap(writer_class, "close")
    def followed_close(writer: object) -> None:
        with _following:
            runs.closing(writer)
        close(writer)
