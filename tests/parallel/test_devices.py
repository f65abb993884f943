"""Virtual devices and real processes give the one-device results."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run(*argument_lists):
    worker = [sys.executable, str(Path(__file__).with_name("worker.py"))]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([*worker, *arguments], **options) for arguments in argument_lists]
    try:
        return [(process.communicate(timeout=150)[0], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_eight_devices_agree_and_do_not_communicate():
    [(output, code)] = run([])
    assert code == 0 and "agreed" in output, output


def test_two_processes_agree(port):
    for output, code in run([port, "0"], [port, "1"]):
        assert code == 0 and "agreed" in output, output


@pytest.mark.thorough
def test_a_dead_process_ends_the_other_with_an_error(port):
    (output, code), _ = run([port, "0", "die"], [port, "1", "die"])
    assert code != 0 and "agreed" not in output and "heartbeat" in output.lower(), output
