"""The CPU backend after a fork, and its thread count limit."""

import os
import subprocess
import sys

import pytest

import edgekit
from edgekit import EdgekitError

FORK_SCRIPT = """
import os, signal, sys, edgekit
model = edgekit.load("edgetrack", "onnxruntime", threads=4)
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
signal.alarm(20)
model.close()
del model
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
def test_a_forked_child_can_close_a_model_and_exit():
    subprocess.run([sys.executable, "-c", FORK_SCRIPT], check=True)


def test_an_excessive_thread_count_is_rejected():
    with pytest.raises(EdgekitError, match="from 1 to 256"):
        edgekit.load("edgetrack", threads=100_000)
