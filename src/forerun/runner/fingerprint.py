"""A digest of all that decides the bits in a model's caches."""

import functools
import hashlib
from pathlib import Path

import numpy as np

from forerun import _native
from forerun.backends.ops import Backend
from forerun.runner.blueprint import Blueprint


@functools.cache
def _build() -> str:
    """The code itself, since two builds can have one version number. NumPy rounds the weights that we convert."""
    digest = hashlib.sha256(np.__version__.encode())
    for path in [Path(_native.__file__), *sorted(Path(__file__).parent.parent.rglob("*.py"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _identity(path: Path) -> tuple[object, ...]:
    """Hashing the weights would take longer than loading them. Unlike mtime, ctime cannot be set back."""
    status = path.stat()
    return path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def fingerprint(blueprint: Blueprint, backend: Backend, kv_type: str) -> bytes:
    files = [_identity(path) for path in sorted({tensor.path for tensor in blueprint.tensors})]
    tensors = [(tensor.name, tensor.type.name) for tensor in blueprint.tensors]
    facts = (_build(), backend.arithmetic, kv_type, blueprint.checkpoint.config, files, tensors)
    return hashlib.sha256(ascii(facts).encode()).digest()
