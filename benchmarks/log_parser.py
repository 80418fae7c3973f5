"""How fast `matcha wrap` reads output, and whether its time is linear in the length of a line."""

import random
import time

from harness import header, row
from opentelemetry_instrumentation_matcha._wrapper.logs.parser import LogParser, LogStream

CHUNK = 64 * 1024
SIZE = 16_000_000
WORDS = "the step loss of iteration batch epoch model data steps a to is lossless train value".split()  # noqa: SIM905
rng = random.Random(0)


def ordinary(n):
    return f"2026/03/09 10:11:{n % 60:02} INFO worker {n % 8} read /data/shard-{n}.tar, id {rng.getrandbits(64):x}\n"


def step(n):
    return f"step {n} | loss {rng.uniform(2, 9):.4f} | lr 3.0e-04 | {rng.uniform(90, 110):.2f} ms | 52000 tok/s\n"


OUTPUTS = {
    "Ordinary log lines": ordinary,
    "The same, with a step every 1,000 lines": lambda n: ordinary(n) if n % 1000 else step(n // 1000),
    "The same, with a step every 100 lines": lambda n: ordinary(n) if n % 100 else step(n // 100),
    "The same, with a step every 10 lines": lambda n: ordinary(n) if n % 10 else step(n // 10),
    "Prose full of `step` and `loss`": lambda n: " ".join(rng.choices(WORDS, k=14)) + "\n",
    "The same, with numbers": lambda n: " ".join(rng.choices([*WORDS, str(n)], k=14)) + "\n",
    "Lines that only look like steps": lambda n: f"Saving checkpoint at step {n} to /runs/a, best loss 2.5\n",
    "Only step lines": step,
    "Only bare step lines": lambda n: f"step {n}\n",
    "Only progress bars": lambda n: f"\r 10%|█         | {n}/9000000 [00:04<03:25,  2.39it/s, loss=2.5]",
    "Random bytes": lambda n: rng.randbytes(1000).decode("latin-1"),
    "No line ends": lambda n: "step 1 loss 2.5 " * 50,
}
RUNS = ["1", " ", "a", "[", "(", "\x1b", "\x1b[", "\x1b]", "1/", "1,", "a=1 ", "step ", "step 1", "loss", "━", "val"]


def output(line):
    data, n = bytearray(), 0
    while len(data) < SIZE:
        data += line(n).encode()
        n += 1
    return bytes(data)


def seconds(data, pattern=None):
    """The best of three, in CPU time."""
    chunks, times = [data[start : start + CHUNK] for start in range(0, len(data), CHUNK)], []
    for _ in range(3):
        stream, start = LogStream(LogParser(pattern)), time.process_time()
        for chunk in chunks:
            stream.feed(chunk)
        times.append(time.process_time() - start)
    return min(times)


def main():
    header("Output, in chunks of 64 KiB", "MB/s", "With `--step-pattern`")
    for name, line in OUTPUTS.items():
        data = output(line)
        row(name, *(f"{len(data) / seconds(data, pattern) / 1e6:.0f}" for pattern in (None, r"step (\d+)")))

    header("One hostile line of", "Slowest, ms", "Made of")
    for size in (1_000, 10_000, 100_000, 1_000_000):
        worst, run = max(
            (seconds(f"{start}{run * (size // len(run.encode()))} step 1 loss 2.5\n".encode()), run)
            for run in RUNS
            for start in ("", "step 1 loss ", "1/2 [00:01<00:01, 1.0it/s")
        )
        row(f"{size:,} bytes", f"{worst * 1e3:.1f}", f"`{run!r}`")


if __name__ == "__main__":
    main()
