"""A tree of draft tokens, and its layout in a batch.

Matmuls take all of a tree's tokens at once. Attention takes it one branch after another: each goes back to where it
leaves the branch before it, and overwrites that one's keys and values. So every token attends from its own position to
exactly its ancestors, and gets the bits that it would get alone.
"""

from collections.abc import Iterable, Mapping

from tightfit.runtime.batch import Segment

TokenPath = tuple[int, ...]
"""The draft tokens that lead from the end of a request's text to one node of its tree. The root's path is empty."""


class TreeLayout:
    """The rows of a batch that compute some nodes of a tree, with the ancestors that they need."""

    def __init__(self, paths: Iterable[TokenPath], *, stored: TokenPath = ()) -> None:
        """The nodes are computed in the order of `paths`. `stored` is the path that the sequence holds beforehand."""
        self.token_ids: list[int] = []
        self.rows: dict[TokenPath, int] = {}
        """The index in `token_ids` of each node."""
        self.branches: list[range] = []
        """For each run of tokens that follow one another, their positions after the end of the text."""
        for path in paths:
            start = min(shared_depth(stored, path), len(path) - 1)
            for depth in range(start, len(path)):
                self.rows[path[: depth + 1]] = len(self.token_ids)
                self.token_ids.append(path[depth])
            if self.branches and self.branches[-1].stop == start:
                start = self.branches.pop().start
            self.branches.append(range(start, len(path)))
            stored = path
        self.last_path = stored
        """The path that the sequence holds afterwards."""

    @classmethod
    def likeliest_last(cls, chances: Mapping[TokenPath, float]) -> "TreeLayout":
        """Lays out a whole tree depth first, so that each node has one row and the sequence keeps the best branch."""

        def depth_first(path: TokenPath) -> list[tuple[float, int]]:
            return [(chances[path[: depth + 1]], token) for depth, token in enumerate(path)]

        return cls(sorted(chances, key=depth_first))

    def __len__(self) -> int:
        return len(self.token_ids)

    def segments(self, text: Segment) -> list[Segment]:
        """Returns the segments that compute `text`, which may have no tokens, and then the tree that follows it."""
        end = text.position + text.tokens
        segments = [text._replace(position=end + branch.start, tokens=len(branch)) for branch in self.branches]
        if text.tokens:
            segments[:1] = [text._replace(tokens=text.tokens + sum(first.tokens for first in segments[:1]))]
        return segments

    def tentative(self) -> list[int]:
        """Returns `Batch.tentative` for those segments, if the sequence is to keep none of the tree."""
        return [0] * (len(self.branches) - 1) + [len(self.last_path)]


NO_DRAFT = TreeLayout([])


def shared_depth(one: TokenPath, other: TokenPath) -> int:
    """Returns how many first tokens two paths have in common."""
    for depth, (token, other_token) in enumerate(zip(one, other, strict=False)):
        if token != other_token:
            return depth
    return min(len(one), len(other))
