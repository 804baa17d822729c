import concurrent.futures
import subprocess
import sys

import pytest

from t5peek.common.errors import UserError
from t5peek.common.storage import write_atomically
from t5peek.runs import locks
from t5peek.runs.run_directory import RunDirectory

LOCKING_PROGRAM = """
import pathlib, sys
from t5peek.runs.locks import hold_lock
with hold_lock(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


def test_file_lock_is_exclusive_until_its_process_is_killed(tmp_path, pytestconfig):
    directory = RunDirectory(str(tmp_path))
    command = [sys.executable, "-c", LOCKING_PROGRAM, tmp_path]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        with pytest.raises(UserError, match="Another run is using"), directory.lock():
            pass
        process.kill()
    with directory.lock():
        directory.begin_run({"command": "answer"})


def test_heartbeat_lock_is_exclusive_unless_stale(bucket, emulator, monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.3)
    write_atomically(bucket / f"{locks.LOCK_FILE}-killed-7", b"")
    with locks.hold_lock(bucket), pytest.raises(UserError, match="Another run is using"), locks.hold_lock(bucket):
        pass
    assert not bucket.exists()
    upload_counts = [count for name, count in emulator.items() if name.startswith(bucket.name)]
    assert len(upload_counts) > 2 and set(upload_counts) == {1}


def test_simultaneous_heartbeat_locks_never_both_succeed(bucket, monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 1)
    contexts = [locks.hold_lock(bucket) for _ in range(2)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        futures = [pool.submit(context.__enter__) for context in contexts]
    assert any(isinstance(future.exception(), UserError) for future in futures)
    for context, future in zip(contexts, futures, strict=True):
        if future.exception() is None:
            context.__exit__(None, None, None)
