import subprocess
import sys
from unittest.mock import Mock

import psutil
import pytest

from tests.support.server import wait_until
from xpuray.cli.serve import _with_absolute_paths
from xpuray.cli.serve.following import follow_start_up
from xpuray.config.settings import Settings
from xpuray.serve.replicas.messages import StartUp
from xpuray_worker.protocol.messages import Loading


@pytest.mark.parametrize(("answers", "is_drained"), [([], False), ([StartUp(Loading("weights"))], True)])
def test_an_interrupted_start_drains_the_replicas_once_one_has_answered(answers, is_drained):
    replica = Mock()
    replica.start_up.remote().result.side_effect = [*answers, KeyboardInterrupt]
    with pytest.raises(KeyboardInterrupt):
        follow_start_up({"": replica}, Mock(), 20)
    assert replica.drain.remote.called == is_drained


def test_an_incident_log_that_does_not_exist_yet_is_relative_to_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert _with_absolute_paths(Settings(model="m", incident_log="log")).incident_log == str(tmp_path / "log")
    assert _with_absolute_paths(Settings(model="m")).incident_log is None


def test_sigterm_ends_the_command_while_its_main_thread_is_stuck_in_native_code():
    code = """
import ctypes, signal
from xpuray.cli.serve.exits import limit_stop
signal.signal(signal.SIGTERM, signal.default_int_handler)
limit_stop(0.1)
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
libc.pthread_mutex_lock(mutex)
print(flush=True)
libc.pthread_mutex_lock(mutex)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as command:
        try:
            command.stdout.readline()
            wait_until(lambda: psutil.Process(command.pid).status() == psutil.STATUS_SLEEPING, 30, str)
            command.terminate()
            assert b"ended by force" in command.communicate(timeout=30)[1]
            assert command.returncode == 1
        finally:
            command.kill()
