"""Twelve requests at once against one, for a tiny random model of each of today's families, at 4 bits.

    .venv/bin/python -m tests.benchmarks.families [FAMILY]...

Each request has its own adapter and a new prompt, and streams a fixed number of tokens through /v1. The two loads
alternate, and the median ratio of their times is reported. One by one it would be 12; the target is under 4.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.serving import TOPICS, greenroom
from tests.support.families import FAMILIES, family_adapter, family_tokenizer, make_family

TARGET = 4


def measure(name, folder, options):
    base, family = make_family(folder / "base", name), FAMILIES[name]
    adapters = {topic: family_adapter(base, folder / topic, seed, 16) for seed, topic in enumerate(TOPICS)}
    ends = family_tokenizer(family.tokens, family.template).convert_tokens_to_ids(family.tokens.stops.split())
    with greenroom(base, adapters, folder / "home", ends, options.dtype) as (server, _):
        speeds = [
            [server.speed(topics, True, number, options.tokens) for topics in (TOPICS[:1], TOPICS)]
            for number in range(options.rounds + 1)
        ]
    return sorted(len(TOPICS) * one / twelve for one, twelve in speeds[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--dtype", default="auto")
    options, medians = parser.parse_args(), []
    for name in options.families:
        with tempfile.TemporaryDirectory() as folder:
            ratios = measure(name, Path(folder), options)
        medians.append(statistics.median(ratios))
        print(f"{name}: {medians[-1]:.1f} ({ratios[0]:.1f} to {ratios[-1]:.1f})", flush=True)
    return int(max(medians) >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
