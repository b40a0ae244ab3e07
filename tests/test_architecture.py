"""Rules of the source's shape that import-linter cannot state."""

import ast
import dataclasses
import inspect
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest
from commands import forked

import tightfit
from tightfit.config import EngineConfig

SOURCE = Path(tightfit.__file__).parent
TREES = {path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}


def test_no_module_is_in_an_import_cycle():
    graph = grimp.build_graph("tightfit", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_no_class_name_is_defined_twice():
    names = Counter(node.name for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_public_class_has_a_docstring():
    classes = [(file, node) for file, tree in TREES.items() for node in tree.body if isinstance(node, ast.ClassDef)]
    bare = [f"{file}: {node.name}" for file, node in classes if node.name[0] != "_" and not ast.get_docstring(node)]
    assert bare == []


# These compare the layers that two configs give. They open no file, and run nothing.
COMPARE_CONFIGS = ["jobs/quantize/gguf/round_trip.py", "jobs/quantize/gguf/source_settings.py"]


@pytest.mark.parametrize(("name", "others"), [("build_decoder", COMPARE_CONFIGS), ("ModelSpec", [])])
def test_one_module_opens_a_model(name, others):
    def calls_it(tree):
        return any(isinstance(node, ast.Call) and getattr(node.func, "id", None) == name for node in ast.walk(tree))

    assert {file for file, tree in TREES.items() if calls_it(tree)} == {"runtime/model_loader.py", *others}


def test_each_field_of_the_config_is_a_keyword_of_load_and_a_flag():
    names = [field.name for field in dataclasses.fields(EngineConfig)][1:]
    assert list(inspect.signature(tightfit.load).parameters)[1:] == names
    for command in ("run", "serve", "plan"):
        help_text = forked(command, "--help").out
        assert all(f"--{name.replace('_', '-')} " in help_text for name in names)
        assert "\nKV cache:\n" in help_text and f"\n    tightfit {command} " in help_text
