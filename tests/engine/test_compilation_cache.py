import os
import subprocess
import sys

import pytest

PROGRAM = """
import jax, numpy
from t5peek.engine.compilation_cache import enable_compilation_cache
enable_compilation_cache()
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
print(jax.jit(lambda x: x * 3)(numpy.float32(2)), "/jax/compilation_cache/cache_hits" in events)
"""


@pytest.mark.slow
def test_corrupt_entry_is_replaced_silently(tmp_path, pytestconfig):
    def run_program():
        variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", PROGRAM]
        process = subprocess.run(command, cwd=pytestconfig.rootpath, env=variables, capture_output=True, text=True)
        return process.stdout.strip(), process.stderr

    assert run_program() == ("6.0 False", "")
    (entry,) = tmp_path.iterdir()
    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 1
    entry.write_bytes(content)
    assert run_program() == ("6.0 False", "")
    assert run_program() == ("6.0 True", "")
