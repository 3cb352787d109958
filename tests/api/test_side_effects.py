"""What raysim's libraries would do to the user's process and terminal."""

import signal
import subprocess
import sys

import pytest

_PRIVATE_RUN = """
import logging, sys, raysim
settings = {"rounds": 1, "resources.workers": 0, "privacy": {"clip": 1, "noise_multiplier": 1}}
raysim.run("quickstart", settings, out=sys.argv[1], progress=False, report=False)
print("opacus" in sys.modules, logging.root.handlers, logging.root.level)
"""
# On a cluster the signal meets a finaliser only now and then. Here it always does.
_SIGNALLED_TRIAL = """
import signal, sys
from raysim.tuning.trainables import TrialCoordinator
signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # as in each of Ray's workers
trial = object.__new__(TrialCoordinator)
trial._work_reports, trial._backend = (news for news in ()), None
trial.cleanup()
class Finalised:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)
Finalised()
"""


@pytest.mark.slow
def test_the_accountant_leaves_the_root_logger_alone(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", _PRIVATE_RUN, tmp_path / "run"], text=True)
    assert printed == "True [] 30\n"


@pytest.mark.slow
def test_a_trials_process_ends_without_a_traceback_wherever_the_signal_finds_it():
    done = subprocess.run([sys.executable, "-c", _SIGNALLED_TRIAL], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (-signal.SIGTERM, "")
