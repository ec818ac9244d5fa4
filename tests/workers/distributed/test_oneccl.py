"""Real oneCCL, with three ranks on one core."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import torch

from tests.support.ranks import needs_oneccl

pytestmark = needs_oneccl

WORLD_SIZE = 3
PROGRAM = """
import json, sys, torch
from xpuray_worker.distributed.check import check_collective
from xpuray_worker.distributed.rendezvous import join_store
from xpuray_worker.distributed.selection import choose_collective, open_collective
from xpuray_worker.device import Device
from xpuray_worker.protocol.progress import ProgressPage
from xpuray_worker.protocol.messages import Wiring

rank, size, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
name, _ = choose_collective("auto", "cpu", 1)
wiring = Wiring(rank=rank, world_size=size, supervisor_address="", secret=b"", folder=folder)
collective = open_collective(name, join_store(f"file:{folder}/store", size), wiring, ProgressPage())
check_collective(collective, Device(), (512, 1024), torch.float16)
before = collective.progress.collectives_entered
own = torch.load(f"{folder}/inputs")[rank]
results = [collective.all_reduce(own.clone()), collective.all_gather(own.T), collective.all_reduce(own.int() << 20)]
torch.save(results, f"{folder}/results-{rank}")
print(json.dumps([name, collective.progress.collectives_entered - before]), flush=True)
sys.stdin.read()
"""


def report_of(process):
    for line in process.stdout:
        if line.startswith(b"["):
            return json.loads(line)
        print(line)  # oneCCL's own
    raise AssertionError("a rank ended without a report")


def test_ranks_that_outnumber_cores_round_sums_once_stay_on_loopback_and_leave_nothing_when_killed(tmp_path):
    inputs = (torch.randn(WORLD_SIZE, 7, 100, generator=torch.Generator().manual_seed(0)) * 9).bfloat16()
    torch.save(inputs, tmp_path / "inputs")
    core = min(os.sched_getaffinity(0))
    ranks = [
        psutil.Popen(
            [sys.executable, "-c", PROGRAM, str(rank), str(WORLD_SIZE), tmp_path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        for rank in range(WORLD_SIZE)
    ]
    try:
        for process in ranks:
            process.cpu_affinity([core])
        assert [report_of(process) for process in ranks] == [["oneccl", 3]] * WORLD_SIZE
        addresses = {each.laddr.ip for process in ranks for each in process.net_connections()}
        mapped = [each.path for process in ranks for each in process.memory_maps() if each.path.startswith("/dev/shm")]
    finally:
        for process in ranks:
            process.kill()
            process.communicate()
    assert addresses and addresses <= {"127.0.0.1", "::1"}
    assert not [path for path in mapped if Path(path).exists()]
    for rank in range(WORLD_SIZE):
        total, gathered, words = torch.load(tmp_path / f"results-{rank}")
        torch.testing.assert_close(total, inputs.double().sum(0).bfloat16(), rtol=0, atol=0)
        assert torch.equal(gathered, inputs.transpose(1, 2)) and torch.equal(words, (inputs.int() << 20).sum(0).int())
