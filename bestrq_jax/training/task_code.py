"""Finding the task that a config names, in the package or in a user's file. Imports no JAX."""

import ast
import importlib
import re
import sys
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from bestrq_jax.console import warn
from bestrq_jax.errors import UserError

if TYPE_CHECKING:
    from bestrq_jax.tasks.protocol import Preparation, Task

KEPT_AS = "task.py"
"""The name of a user's file among a run's assets."""

_BUILT_IN = re.compile(r"bestrq_jax\.tasks\.[a-z][a-z0-9_]*:[A-Za-z][A-Za-z0-9]*")


def file_of(name: str | None) -> Path | None:
    """The file in `file.py:Class`. None for `module:Class`."""
    place = str(name).rpartition(":")[0]
    return Path(place) if place.endswith(".py") else None


def in_file(name: str, file: Path) -> str:
    """The task of the same class in another file."""
    return f"{file}:{name.rpartition(':')[2]}"


def stable_name(name: str) -> str:
    """What a run calls its task, wherever the file is."""
    return in_file(name, Path(KEPT_AS)) if file_of(name) else name


def task_class(name: str, *, trust_code: bool) -> "type[Task]":
    """Finds `module:Class` or `file.py:Class`. Without `trust_code`, only a built-in one."""
    if not isinstance(name, str) or ":" not in name:
        raise UserError(f'the task is {name!r}. Name it as "file.py:Class" or "module:Class".')
    file, (place, _, attribute) = file_of(name), name.rpartition(":")
    if not trust_code and (file or not _BUILT_IN.fullmatch(name)):
        raise UserError(
            f"the task {name} is not built in. Pass --trust-code (in Python, trust_code=True) to"
            " run its code."
        )
    if preparation_class(name):
        raise UserError("a tokenizer has no model. Give its run as --config.tokenizer to another.")
    from bestrq_jax.tasks.protocol import Task

    module = _execute(file) if file else _import(place)
    found = getattr(module, attribute, None)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UserError(f'{place} has no task "{attribute}". Name a subclass of Task.')
    # A class that the file only imports must lead `source_of` to the file too.
    return type(attribute, (found,), {"__module__": module.__name__}) if file else found


def preparation_class(name: str) -> "type[Preparation] | None":
    """The built-in stage without weights that `name` stands for, if it does."""
    from bestrq_jax.tasks.protocol import Preparation

    place, _, attribute = str(name).rpartition(":")
    found = getattr(_import(place), attribute, None) if _BUILT_IN.fullmatch(str(name)) else None
    return found if isinstance(found, type) and issubclass(found, Preparation) else None


def source_of(kind: type) -> bytes | None:
    """The text that a user's class was made from, whatever its file holds by now."""
    return getattr(sys.modules.get(kind.__module__), "_task_source", None)


def read_source(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read the task file {file}: {error.strerror}.") from None


def same_code(source: bytes, kept: Path) -> bool:
    """Whether `kept` differs from `source` in comments and layout at most."""
    try:
        return ast.dump(ast.parse(source)) == ast.dump(ast.parse(kept.read_bytes()))
    except (FileNotFoundError, SyntaxError):
        return False


@contextmanager
def own_lines(file: Path | None) -> Iterator[None]:
    """An error that passed through `file` is shown by its lines there, without the libraries'."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename == str(file)]
        if not (own or (isinstance(error, SyntaxError) and error.filename == str(file))):
            raise
        lines = traceback.format_list(own) + traceback.format_exception_only(error)
        raise UserError(f"in {file}:\n{''.join(lines).rstrip()}") from error


def _import(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise UserError(f"cannot find the task's module: {error}.") from None


def _execute(file: Path) -> ModuleType:
    """Unlike an import, it never takes an older version from a cache, nor writes one."""
    source, module = read_source(file), ModuleType(f"task_{uuid.uuid4().hex}")
    vars(module).update(__file__=str(file), _task_source=source)
    # Dataclasses and type hints look a class's module up by name.
    sys.modules[module.__name__] = module
    with own_lines(file):
        tree = ast.parse(source, str(file))
        _warn_of_neighbours(tree, file)
        exec(compile(tree, str(file), "exec"), vars(module))
    return module


def _warn_of_neighbours(tree: ast.Module, file: Path) -> None:
    nodes = list(ast.walk(tree))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    for name in sorted({name.partition(".")[0] for name in names} - {"bestrq_jax"}):
        if file.with_name(f"{name}.py").exists() or (file.parent / name / "__init__.py").exists():
            warn(
                f"{file.name} imports {name} from beside it, which a run neither keeps nor checks"
                f" for changes. Move that code into {file.name}, or install it as a package."
            )
