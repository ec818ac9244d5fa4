import psutil
import pytest

from xpuray_worker.host_memory import HostMemory, read_host_memory

MIB = 2**20
V2_STAT = f"anon 1\nfile {50 * MIB}\nshmem {20 * MIB}\nactive_file {10 * MIB}\ninactive_file {20 * MIB}\n"
V1_STAT = f"active_file 0\ntotal_active_file {10 * MIB}\ntotal_inactive_file {20 * MIB}\n"
V2 = {"memory.max": 100 * MIB, "memory.high": "max", "memory.current": 70 * MIB, "memory.stat": V2_STAT}
V1 = {"memory.limit_in_bytes": 100 * MIB, "memory.usage_in_bytes": 70 * MIB, "memory.stat": V1_STAT}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(f"{content}\n".replace("\n\n", "\n"))


@pytest.mark.parametrize(
    ("entry", "folder", "files"),
    [
        ("0::/", "", V2),
        ("0::/system.slice/xpuray.service", "system.slice", V2),
        ("0::/unit", "unit", V2 | {"memory.max": "max", "memory.high": 100 * MIB}),
        ("4:memory:/docker/abc\n0::/", "memory", V1),
        ("4:cpu,memory:/job\n0::/", "memory/job", V1),
    ],
)
def test_a_limit_of_this_cgroup_or_one_above_holds_and_the_file_cache_is_free(tmp_path, entry, folder, files):
    write(tmp_path / "proc/self", {"cgroup": entry})
    write(tmp_path / "sys/fs/cgroup" / folder, files)
    assert read_host_memory(tmp_path) == HostMemory(100 * MIB, 60 * MIB)


def test_without_a_limit_the_machine_is_the_limit(tmp_path):
    write(tmp_path / "sys/fs/cgroup", V2 | {"memory.max": "max"})
    write(tmp_path / "sys/fs/cgroup/memory", V1 | {"memory.limit_in_bytes": 2**63 - 4096})
    assert read_host_memory(tmp_path).total_bytes == psutil.virtual_memory().total
