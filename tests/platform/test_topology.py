"""Cores and NUMA nodes, on simulated trees of /sys."""

import os
import sys
from pathlib import Path

import pytest

from tightfit.platform import process, topology
from tightfit.platform.arena import Arena

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's CPU topology")


def by_cpu(name, values):
    return {f"sys/devices/system/cpu/cpu{cpu}/{name}": f"{value}\n" for cpu, value in enumerate(values)}


def siblings(lists):
    return by_cpu("topology/thread_siblings_list", lists)


HYPERTHREADS = siblings(f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8))
INTEL_HYBRID = {
    **siblings([f"{cpu // 2 * 2}-{cpu // 2 * 2 + 1}" for cpu in range(12)] + list(range(12, 20))),
    "sys/devices/cpu_atom/cpus": "12-19\n",
}
INTEL_LAPTOP = siblings(["0-1", "0-1", "2-3", "2-3", *range(4, 12)]) | {"sys/devices/cpu_atom/cpus": "4-11\n"}
ARM_THREE_SIZES = siblings(range(8)) | by_cpu("cpu_capacity", [325] * 4 + [828] * 3 + [1024])
TWO_SOCKETS = {
    "proc/self/numa_maps": "55d0c0a00000 default file=/usr/bin/python3 mapped=3 N0=3\n",
    "sys/devices/system/node/has_memory": "0-1,3\n",
    "sys/devices/system/node/node0/cpulist": "0-3,12-15\n",
    "sys/devices/system/node/node1/cpulist": "4-7,16-19\n",
    "sys/devices/system/node/node2/cpulist": "8-11\n",  # with no memory
    "sys/devices/system/node/node3/cpulist": "\n",  # with no CPUs, as CXL memory has
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(files, allowed):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("files", "allowed", "cores"),
    [
        (HYPERTHREADS, range(8), 4),
        (HYPERTHREADS, [0, 1, 4, 5], 2),
        (HYPERTHREADS, [0, 1, 6], 3),
        (INTEL_HYBRID, range(16), 6),
        (INTEL_HYBRID, range(18), 6),
        (INTEL_HYBRID, range(20), 14),
        (INTEL_LAPTOP, range(12), 10),
        (INTEL_LAPTOP, range(6), 2),
        (INTEL_HYBRID, range(12, 20), 8),
        (ARM_THREE_SIZES, range(8), 4),
        (ARM_THREE_SIZES, range(3), 3),
        ({}, range(5), 5),
    ],
)
def test_hyperthreads_do_not_count_and_efficiency_cores_only_if_they_are_the_most(machine, files, allowed, cores):
    assert process.usable_cores(machine(files, allowed)) == cores


@pytest.mark.parametrize(
    ("files", "allowed", "nodes"),
    [
        (TWO_SOCKETS, range(20), {0, 1}),
        (TWO_SOCKETS, [3, 16], {0, 1}),
        (TWO_SOCKETS, range(4, 12), set()),
        (TWO_SOCKETS | {"proc/self/numa_maps": "55d0c0a00000 bind:1 file=/usr/bin/python3\n"}, range(20), set()),
        ({}, range(20), set()),
    ],
)
def test_memory_is_spread_over_the_nodes_in_use_unless_the_user_has_a_policy(machine, files, allowed, nodes):
    assert topology.interleaved_nodes(machine(files, allowed)) == nodes


def test_the_kernel_interleaves_the_arena(monkeypatch):
    """Linux drops the nodes that this machine lacks, and keeps the policy."""
    maps = Path("/proc/self/numa_maps")
    status = Path("/proc/self/status").read_text()
    if not maps.exists() or "Seccomp:\t0" not in status:
        pytest.skip("this kernel has no NUMA, or a container may forbid mbind")
    before = maps.read_text().count(" interleave:0")
    monkeypatch.setattr(topology, "interleaved_nodes", lambda root: {0, 70})
    arena = Arena(1 << 20)
    arena.bytes[:] = 1
    assert maps.read_text().count(" interleave:0") > before
