"""Finds the GGUF models among the files of a folder or a repo, and picks one by its type, as in `REPO:Q4_K_M`.

Only names are used here. A repo has dozens of types, and each header is megabytes long.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from tightfit.checkpoint.gguf.splits import is_gguf_name, model_stem, split_names
from tightfit.checkpoint.source import CheckpointSource
from tightfit.errors import CheckpointError
from tightfit.sizes import format_size

# A type begins after any separator. An underscore does not end one, so that Q4_K is not found in Q4_K_M.
_START = r"(?:^|(?<=[-._/ ]))"
_END = r"(?=$|[-./ ])"
_TYPE = re.compile(
    rf"{_START}(?:UD-)?(?:[IT]?Q[1-8](?:_[A-Z0-9]+)+|(?:B?F|FP)(?:16|32)|(?:MX|NV)FP4(?:_MOE)?){_END}", re.IGNORECASE
)
_SIDECAR = re.compile(r"mmproj|projector|^(mtp|eagle3|dflash|dspark|ggml-vocab)-", re.IGNORECASE)


class Variant(NamedTuple):
    """One of the GGUF models in a folder or a repo."""

    label: str
    """What names it after a colon: its type, or its file if the type is unknown or is not its alone."""
    file: str
    """Its first file."""
    bytes: int
    """The size of all its files."""


class SeveralVariantsError(CheckpointError):
    """A name fits several GGUF models. The message lists them, and so does `variants`, from the smallest."""

    def __init__(self, repo: str, variants: Sequence[Variant]) -> None:
        """`repo` is the folder or the Hub id."""
        super().__init__(repo, variants)  # both are in `args`, so that the error survives pickling
        self.repo = repo
        self.variants = variants

    def __str__(self) -> str:
        return self.describe()

    def describe(self, *, heading: str = "", remarks: Sequence[str] = ()) -> str:
        """Returns the message, with any `heading` above the list, and any remark beside each variant."""
        labels = [variant.label for variant in self.variants]
        example = "Q4_K_M" if "Q4_K_M" in labels else labels[0]
        lines = [f"{self.repo} has several GGUF models. Name one, as in {self.repo}:{example}. {heading}"]
        width = max(map(len, labels))
        for variant, remark in zip(self.variants, remarks or [""] * len(labels), strict=True):
            lines.append(f"  {variant.label:<{width}}  {format_size(variant.bytes):>7}  {remark}")
        return "\n".join(line.rstrip() for line in lines)


def choose_variant(source: CheckpointSource, tag: str | None) -> Variant:
    """Returns the model that `tag` names by its type or its file, in any letter case. Without a tag, the only model."""
    variants = _find_variants(source)
    if not variants:
        if sidecar := next(filter(is_gguf_name, source.files()), None):
            raise CheckpointError(f"{source.name} has no GGUF model, only files that go with one, such as {sidecar}.")
        raise CheckpointError(f"{source.name} has no GGUF files, so it has no types. Leave out :{tag}.")
    matches = _match(variants, tag) if tag else variants
    if not matches:
        labels = ", ".join(variant.label for variant in variants)
        raise CheckpointError(f"{source.name} has no GGUF model of the type {tag}. It has: {labels}.")
    if len(matches) > 1:
        raise SeveralVariantsError(source.name, matches)
    return matches[0]


def label_models(files: Iterable[str]) -> dict[str, list[str]]:
    """Returns the files of each GGUF model among `files`, by its label. A model's splits count as one."""
    models: dict[str, list[str]] = {}
    for file in filter(_is_model_file, files):
        models.setdefault(split_names(file)[0], []).append(file)
    types = {first: type_in_name(first) for first in models}
    type_counts = Counter(types.values())

    labelled = {}
    for first, splits in models.items():
        type_name = types[first]
        labelled[type_name if type_name and type_counts[type_name] == 1 else splits[0]] = splits
    return labelled


def _find_variants(source: CheckpointSource) -> list[Variant]:
    """Lists the models from the smallest."""
    variants = [
        Variant(label=label, file=files[0], bytes=sum(source.size(file) or 0 for file in files))
        for label, files in label_models(source.files()).items()
    ]
    return sorted(variants, key=lambda variant: variant.bytes)


def _is_model_file(file: str) -> bool:
    name = PurePosixPath(file).name
    if not is_gguf_name(name) or _SIDECAR.search(name) or not file.isprintable():
        return False
    is_imatrix = "imatrix" in name.lower() and not type_in_name(name)  # a model may say that it was made with one
    return not is_imatrix


def type_in_name(file: str) -> str | None:
    """Returns the type in a file's name, or else in the name of its folder."""
    types = _TYPE.findall(model_stem(file))
    return types[-1].upper() if types else None


def _match(variants: list[Variant], tag: str) -> list[Variant]:
    """Returns the variants that `tag` names exactly, or else those that have it as whole words of their name."""
    if by_label := [variant for variant in variants if variant.label == tag]:
        return by_label

    def is_named(variant: Variant) -> bool:
        names = (type_in_name(variant.file) or "", variant.file, PurePosixPath(variant.file).name)
        return tag.lower() in map(str.lower, names)

    words = re.compile(_START + re.escape(tag) + _END, re.IGNORECASE)
    exact = list(filter(is_named, variants))
    return exact or [variant for variant in variants if words.search(model_stem(variant.file))]
