"""The benchmark runner and the accelerator report, run small."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["benchmark.py", "exact.many", "exact.draws"], "x normal equations"),
        (["accelerator_report.py"], "| batches | 64 of 21 x 2 |"),
    ],
)
@pytest.mark.thorough
def test_scripts_run_and_their_peers_agree(command, expected):
    script = Path(__file__).parents[1] / "scripts" / command[0]
    finished = subprocess.run(
        [sys.executable, script, *command[1:], "--small"], capture_output=True, text=True
    )
    assert finished.returncode == 0 and expected in finished.stdout, finished.stderr
