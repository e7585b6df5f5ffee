"""Hashes of a script and of the local modules that it imports. Comments, docstrings and layout do not count."""

import ast
from collections.abc import Collection
from functools import cache
from hashlib import sha256
from itertools import groupby
from pathlib import Path

SourceHashes = dict[str, str]  # SCRIPT, or the file name of a module's snapshot -> its hash
SourceHistory = list[tuple[SourceHashes, int]]  # each version with the step at which it started, oldest first

SCRIPT = "__main__"
UNKNOWN = "unknown"  # in place of the hash of a missing or corrupt file


class DocstringRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) and isinstance(node.value.value, str) else node


def hash_bytes(data: bytes) -> str:
    return sha256(data).hexdigest()[:6]


@cache
def hash_source(source: bytes) -> str:
    return hash_bytes(ast.unparse(DocstringRemover().visit(ast.parse(source))).encode())


def hash_module(path: Path) -> str:
    try:
        return hash_source(path.read_bytes())
    except FileNotFoundError, SyntaxError, ValueError:
        return UNKNOWN


def hash_script(path: Path) -> str:
    """Unlike a module, a script is never empty, so an empty snapshot is corrupt."""
    return UNKNOWN if (source_hash := hash_module(path)) == hash_source(b"") else source_hash


def combine_hashes(hashes: SourceHashes) -> str:
    if UNKNOWN in hashes.values():
        return UNKNOWN
    return hashes[SCRIPT] if hashes.keys() == {SCRIPT} else hash_bytes(repr(sorted(hashes.items())).encode())


def format_history(history: SourceHistory, excluded_modules: Collection[str] = ()) -> str:
    """One hash, or for several source versions, for example, "3fa2c1 then 9be0d4 from step 500"."""
    versions = [
        (combine_hashes({name: value for name, value in hashes.items() if name not in excluded_modules}), step)
        for hashes, step in history
    ]
    (first, _), *later = (next(group) for _, group in groupby(versions, key=lambda version: version[0]))
    return first + "".join(f" then {source_hash} from step {step}" for source_hash, step in later)
