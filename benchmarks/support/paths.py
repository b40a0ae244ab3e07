"""The benchmarks' default files and folders."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEFAULT_TEXT = ROOT / "LICENSE"
CONVERTED_MODELS = ROOT / "build/models"
RANDOM_MODELS = ROOT / "build/shaped"
REFERENCE_LOGITS = ROOT / "build/reference-logits"
