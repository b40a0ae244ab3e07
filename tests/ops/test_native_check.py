"""Builds and runs the C++ checks in tests/native.

check.cpp runs under AddressSanitizer, and for Arm under qemu. thread_pool_check.cpp runs under ThreadSanitizer.
"""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tightfit.ops import _native

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
CROSS_COMPILER = "aarch64-linux-gnu-g++"
EMULATOR = "qemu-aarch64"
X86_EMULATOR = "qemu-x86_64"
# Compiling is nearly all of the time. So the standard headers are parsed once, and an instruction set that is not going
# to run gets an empty table.
SHORTCUTS = """
function(shorten)
  target_precompile_headers(operations PRIVATE <algorithm> <cmath> <condition_variable> <span> <thread> <vector>)
  get_directory_property(targets BUILDSYSTEM_TARGETS)
  list(REMOVE_ITEM targets operations check ${RUNNING})
  foreach(isa IN LISTS targets)
    set(empty ${CMAKE_BINARY_DIR}/${isa}.cpp)
    file(WRITE ${empty} "namespace tightfit { char kernels_${isa}; }")
    set_target_properties(${isa} PROPERTIES SOURCES ${empty})
  endforeach()
endfunction()
cmake_language(DEFER CALL shorten)
"""


def build(folder, running, options):
    """Builds check.cpp for the instruction sets in `running`."""
    shortcuts = folder / "shortcuts.cmake"
    shortcuts.write_text(SHORTCUTS)
    options = [*options, f"-DCMAKE_PROJECT_INCLUDE={shortcuts}", f"-DRUNNING={';'.join(running)}"]
    cmake = shutil.which("cmake", path=sysconfig.get_path("scripts")) or "cmake"
    subprocess.run([cmake, "-S", ROOT, "-B", folder, "-DTIGHTFIT_CHECK=ON", *options], check=True)
    subprocess.run([cmake, "--build", folder, "--parallel", str(os.cpu_count())], check=True)


def run(folder, running, launcher=()):
    """Checks that check.cpp finds just the instruction sets in `running`, and passes on each."""
    result = subprocess.run([*launcher, folder / "check"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [line.split(":")[0] for line in result.stdout.splitlines()] == running


def test_kernels_under_address_sanitizer(tmp_path):
    calls = "--param asan-instrumentation-with-call-threshold=0"  # the same checks, in far less code to compile
    build(tmp_path, _native.instruction_sets(), [f"-DCMAKE_CXX_FLAGS=-O0 -fsanitize=address {calls}"])
    run(tmp_path, _native.instruction_sets())


def without_address_randomization():
    """Returns a launcher for that, where one works. Older ThreadSanitizers cannot map their memory otherwise."""
    launcher = ["setarch", platform.machine(), "-R"]
    if shutil.which("setarch") and subprocess.run([*launcher, "true"], capture_output=True).returncode == 0:
        return launcher
    return []


@pytest.mark.threads
def test_thread_pool_under_thread_sanitizer(tmp_path):
    program = tmp_path / "thread_pool_check"
    sources = [ROOT / "csrc/thread_pool.cpp", ROOT / "tests/native/thread_pool_check.cpp"]
    flags = ["-std=c++20", "-O1", "-g1", "-fsanitize=thread", "-pthread", f"-I{ROOT / 'csrc'}"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources, "-o", program], check=True)
    command = [*without_address_randomization(), program]

    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "ok\n"), result.stdout + result.stderr

    # Silence means something only if the sanitizer does report a race between the pool's threads.
    racy = subprocess.run([*command, "race"], capture_output=True, text=True, timeout=120)
    assert "ThreadSanitizer: data race" in racy.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Arm is tested directly")
def test_arm_under_qemu(tmp_path):
    if not os.environ.get("CI") and not (shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR)):
        pytest.skip(f"needs {CROSS_COMPILER} and {EMULATOR}")
    options = [
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_CXX_COMPILER={CROSS_COMPILER}",
        "-DCMAKE_CXX_FLAGS=-Og",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    ]
    build(tmp_path, ["i8mm", "neon", "portable"], options)
    run(tmp_path, ["i8mm", "neon", "portable"], launcher=[EMULATOR, "-cpu", "max"])
    run(tmp_path, ["neon", "portable"], launcher=[EMULATOR, "-cpu", "neoverse-n1"])  # which lacks i8mm


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates older CPUs of this kind")
@pytest.mark.parametrize(("cpu", "expected"), [("Haswell", "avx2 portable"), ("Nehalem", "portable")])
def test_an_older_x86_is_offered_only_what_it_runs(cpu, expected):
    if not os.environ.get("CI") and not shutil.which(X86_EMULATOR):
        pytest.skip(f"needs {X86_EMULATOR}")
    program = "import _native; print(*_native.instruction_sets())"
    command = [X86_EMULATOR, "-cpu", cpu, os.path.realpath(sys.executable), "-S", "-c", program]
    result = subprocess.run(command, cwd=Path(_native.__file__).parent, capture_output=True, text=True)
    assert result.stdout.strip() == expected, result.stderr
