"""Stands in for a training job that only prints its progress. It sleeps through each step, and needs no framework.

matcha wrap python examples/log_lines.py
"""

import argparse
import time


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--step-ms", type=float, default=30)
    arguments = parser.parse_args()
    for step in range(1, arguments.steps + 1):
        time.sleep(arguments.step_ms / 1000)
        print(f"step {step} loss {2 + 4 / step:.2f}")


if __name__ == "__main__":
    main()
