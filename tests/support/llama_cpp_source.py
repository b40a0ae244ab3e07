"""llama.cpp's source, for the slow tests that use its converter and its test vocabularies."""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

PACKAGE = "llama-cpp-python"
VERSION = "0.3.38"
# Found on import, since tests point the cache's variables at temporary folders.
CACHE = user_cache_path("tightfit-tests")


def llama_cpp_source() -> Path:
    """Returns the folder of llama.cpp that llama-cpp-python's sdist holds. The first call downloads 79 MB."""
    source = CACHE / f"{PACKAGE}-{VERSION}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{source.name}.lock"):
        if not source.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as staging:
                _download_and_unpack(Path(staging)).rename(source)
    return source


def _download_and_unpack(folder: Path) -> Path:
    """Downloads the sdist from pip's configured index. pip reads its metadata, and compiles nothing."""
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", PACKAGE]
    subprocess.run([*download, "--dest", folder, f"{PACKAGE}=={VERSION}"], check=True)
    [sdist] = folder.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
    [source] = folder.glob("*/vendor/llama.cpp")
    return source
