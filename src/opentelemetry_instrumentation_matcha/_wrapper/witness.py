"""A small process beside the job, which gets whatever is sent to all of the job's processes and nothing else."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import struct
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence

_ANSWER = struct.Struct("qd")
_ANSWER_WAIT_S = 2.0
# Asked for a signal's number, it answers with how many it has had, and when the last came.
_PROGRAM = """
import _signal, os, struct, sys, time
got = {}
for n in sys.argv[1].split():
    _signal.signal(int(n), lambda n, _: got.update({n: (got.get(n, [0])[0] + 1, time.monotonic())}))
_signal.pthread_sigmask(_signal.SIG_SETMASK, [])
while asked := os.read(0, 1):
    os.write(1, struct.pack("qd", *got.get(asked[0], (0, 0))))
"""


class Witness:
    def __init__(self, numbers: Sequence[int], command: Sequence[str]) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._accounted: Counter[int] = Counter()
        # With the job's command line and not the venv's path, `pkill -f` matches it when it matches the job.
        argv = [os.path.realpath(sys.executable), "-I", "-S", "-c", _PROGRAM, " ".join(map("{:d}".format, numbers))]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # inherited, so that none is missed while it starts
        with contextlib.suppress(OSError):
            pipe = subprocess.PIPE
            self._process = subprocess.Popen([*argv, *command], 0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def saw(self, number: int, ours: int, since: float) -> bool:
        """Whether it has lately had a signal, of which we have had `ours`. None of its own answers for two of ours."""
        count, last = self._ask(number)
        news = count - self._accounted[number] if last > since else 0
        self._accounted[number] = count - max(0, news - ours)
        return news > 0

    def dismiss(self) -> None:
        if process := self._process:
            self._process = None
            with process:
                process.kill()

    def _ask(self, number: int) -> tuple[int, float]:
        if (process := self._process) and process.stdin and process.stdout:
            with contextlib.suppress(OSError, struct.error):
                process.stdin.write(bytes([number]))
                if select.select([process.stdout], [], [], _ANSWER_WAIT_S)[0]:
                    return _ANSWER.unpack(process.stdout.read(_ANSWER.size))
        self.dismiss()  # from now on a signal may arrive twice, which is better than never
        return 0, 0.0
