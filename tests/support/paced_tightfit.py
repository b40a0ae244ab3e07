"""Runs tightfit with a slow engine, so that a test has time to act during a tiny model's answer.

    python paced_tightfit.py FILE python -m tightfit ARGUMENTS

Each step of the engine is delayed for as long as FILE exists.
"""

import sys
import time
from pathlib import Path

from tightfit.cli.main import main
from tightfit.engine.engine import Engine

STEP_SECONDS = 0.04

if __name__ == "__main__":
    brake, step = Path(sys.argv[1]), Engine.step

    def paced_step(engine):
        if brake.exists():
            time.sleep(STEP_SECONDS)
        return step(engine)

    Engine.step = paced_step
    sys.argv[1:] = sys.argv[5:]
    main()
