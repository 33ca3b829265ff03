"""The explorer beside the trainer, against the two taking turns, in an environment as slow as a training step.

    .venv/bin/python -m tests.benchmarks.overlap

A first run with an instant environment measures a step. The environment then waits that long in each episode.
"""

import argparse
import tempfile
from pathlib import Path

from greenroom.core.app import Engine
from greenroom.core.common.home import Home
from tests.support.driver import EngineDriver
from tests.support.models import SMOLLM
from tests.support.runs import play

TARGET = 1.5


def step_seconds(driver, steps, wait, offset):
    options = {"turns": 1, "seconds": wait}
    run = play(driver, environment_options=options, sync_offset=offset, max_steps=steps, learning_rate=1e-6)
    assert run.error is None, run.error
    # After the two steps that fill the buffer. A mean, since overlapped steps come in a long and a short one.
    return (run.metrics[-1].time - run.metrics[1].time) / (steps - 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(Home.find(Path(folder) / "home"))
        try:
            driver = EngineDriver(engine, options.model)
            driver.add("a")
            alone = step_seconds(driver, options.steps, 0.0, 0)
            turns, together = (step_seconds(driver, options.steps, alone, offset) for offset in (0, 1))
        finally:
            engine.close()
    print(f"A step takes {alone:.2f} s, and so does the environment.")
    print(f"Taking turns {turns:.2f} s, overlapped {together:.2f} s: {turns / together:.2f} times (target {TARGET})")
    raise SystemExit(turns / together < TARGET)


if __name__ == "__main__":
    main()
