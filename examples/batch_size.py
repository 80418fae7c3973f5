"""Stands in for a fine-tune whose batch size you choose. It sleeps through each step, and needs no framework.

python examples/batch_size.py 8 small.jsonl
"""

import argparse
import random
import time

import opentelemetry_instrumentation_matcha as matcha


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("batch_size", type=int)
    parser.add_argument("output")
    arguments = parser.parse_args()
    lengths, seen = random.Random(0), 0
    with matcha.session(output=arguments.output) as session:
        for step in range(1, 61):
            with session.step(step):
                tokens = sum(lengths.randint(20, 100) for _ in range(arguments.batch_size))
                time.sleep(0.02 + tokens / 100_000)
                seen += tokens
                matcha.record(tokens=tokens, samples=arguments.batch_size, loss=1.5 + 10_000 / seen)


if __name__ == "__main__":
    main()
