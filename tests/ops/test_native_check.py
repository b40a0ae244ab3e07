"""Builds native/check.cpp under AddressSanitizer, and for NEON under qemu."""

import os
import platform
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tightfit.ops import _native

ROOT = Path(__file__).parents[2]
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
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


def build_and_run(folder, running, options, launcher=()):
    (shortcuts := folder / "shortcuts.cmake").write_text(SHORTCUTS)
    options = [*options, f"-DCMAKE_PROJECT_INCLUDE={shortcuts}", f"-DRUNNING={';'.join(running)}"]
    cmake = shutil.which("cmake", path=sysconfig.get_path("scripts")) or "cmake"
    subprocess.run([cmake, "-S", ROOT, "-B", folder, "-DTIGHTFIT_CHECK=ON", *options], check=True)
    subprocess.run([cmake, "--build", folder, "--parallel", str(os.cpu_count())], check=True)
    result = subprocess.run([*launcher, folder / "check"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [line.split(":")[0] for line in result.stdout.splitlines()] == running


def test_kernels_under_address_sanitizer(tmp_path):
    calls = "--param asan-instrumentation-with-call-threshold=0"  # the same checks, in far less code to compile
    build_and_run(tmp_path, _native.instruction_sets(), [f"-DCMAKE_CXX_FLAGS=-O0 -fsanitize=address {calls}"])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="NEON is tested directly")
def test_neon_under_qemu(tmp_path):
    if not os.environ.get("CI") and not (shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR)):
        pytest.skip(f"needs {CROSS_COMPILER} and {EMULATOR}")
    options = ["SYSTEM_NAME=Linux", "SYSTEM_PROCESSOR=aarch64", f"CXX_COMPILER={CROSS_COMPILER}", "CXX_FLAGS=-Og"]
    options = [f"-DCMAKE_{option}" for option in (*options, "EXE_LINKER_FLAGS=-static")]
    build_and_run(tmp_path, ["neon", "portable"], options, [EMULATOR, "-cpu", "max"])
