"""A known power curve, and the files through which a kernel would show it."""

import os
from bisect import bisect_right


class Load:
    def __init__(self, now, watts):
        self._now = now
        self._edges = [(now(), watts, 0.0)]  # time, watts from then on, joules until then

    def draw(self, watts):
        now = self._now()
        self._edges.append((now, watts, self.joules_at(now)))

    def joules_at(self, when):
        since, watts, joules = self._edges[max(bisect_right(self._edges, when, key=lambda edge: edge[0]) - 1, 0)]
        return joules + (when - since) * watts

    def joules_between(self, start, end):
        return self.joules_at(end) - self.joules_at(start)


class Time:
    """A clock for `now`."""

    def __init__(self):
        self.seconds = 1000.0

    def __call__(self):
        return self.seconds

    def run(self, host, devices, seconds, every=1.0):
        """Each device's counter at the start and after every interval."""
        readings = [[device.read_energy_j()] for device in devices]
        for _ in range(round(seconds / every)):
            self.seconds += every
            host.sync()
            for device, series in zip(devices, readings, strict=True):
                series.append(device.read_energy_j())
        return readings

    def used(self, host, devices, seconds, every=1.0):
        return [series[-1] - series[0] for series in self.run(host, devices, seconds, every)]


def write(path, value):
    """All at once, as sysfs appears to."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}")
    unfinished.write_text(f"{value}\n")
    unfinished.replace(path)


def update(path, count):
    """Write a counter in place and at one length, which is much quicker than `write` and never seen empty either."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
    os.write(descriptor, b"%-20d\n" % count)
    os.close(descriptor)
