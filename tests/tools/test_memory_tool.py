import subprocess
import sys

import pytest

from tests.tiny import REPOSITORY


@pytest.mark.slow
def test_largest_models_fit_16_gigabytes_per_device_and_gather_no_weights():
    command = [sys.executable, "tools/memory.py", "11b", "xxl_1.1", "--devices=8", "--gigabytes=16", "--dtype=bfloat16"]
    process = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count("on a 1x8 mesh") == 2
