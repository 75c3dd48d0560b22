"""Collecting the source of a user's recipe, without its secrets, for the run to keep."""

import ast
import inspect
import linecache
import re
import sys
import textwrap
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from types import FunctionType
from typing import Any

from torch import nn

from anyrank.trainers import Recipe
from anyrank.trainers.locations import is_user_class, is_user_code
from anyrank.trainers.privacy import HIDDEN, hide_secrets, is_secret_name
from anyrank.trainers.recipe import Source, all_phases, learning_functions

CELLS = "notebook_cells.py"
MAX_FILES = 200
ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def source_of(function: Any, recipe: Recipe, secrets: Collection[str]) -> Source:
    """Return the files that define the recipe's function, losses and classes, and the user's that they import."""
    classes = dict.fromkeys(type(each) for each in (*recipe.model.modules(), recipe.train))
    user_classes = [base for cls in classes for base in cls.__mro__ if is_user_class(base)]
    functions = [function, *(each for phase in all_phases(recipe) for each in learning_functions(phase))]
    functions += [member for cls in user_classes for member in vars(cls).values()]
    functions = [inspect.unwrap(getattr(each, "func", each)) for each in functions if callable(each)]
    pending = [(each.__code__.co_filename, each.__globals__) for each in functions if isinstance(each, FunctionType)]

    files: dict[str, str] = {}
    visited: set[str] = set()
    while pending and len(visited) < MAX_FILES:
        path, variables = pending.pop(0)
        if path in visited or not is_user_code(variables.get("__name__", ""), path):
            continue
        visited.add(path)
        linecache.checkcache(path)
        text = "".join(linecache.getlines(path))
        try:
            tree = ast.parse(text)
        except SyntaxError:  # The file has been edited since it was imported.
            continue
        name = _name_in_copy(path, variables)
        files[name] = files.get(name, "") + hide_secrets(_without_assigned_secrets(text, tree), secrets)
        pending += _imported_modules(tree, variables.get("__package__"))
    return Source(files, _describe_network(recipe.model))


def _name_in_copy(path: str, variables: dict[str, Any]) -> str:
    """Lay the files out so that they can import each other."""
    if not Path(path).is_file():
        return CELLS
    if "ipykernel_" in Path(path).parent.name:
        return CELLS
    packages = (variables.get("__package__") or "").split(".")
    return Path(*packages, Path(path).stem + ".py").as_posix()


def _imported_modules(tree: ast.AST, package: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                parent = resolve_name("." * node.level + (node.module or ""), package)
                names += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    for name in names:
        variables = getattr(sys.modules.get(name), "__dict__", {})
        if name != "anyrank" and str(variables.get("__file__")).endswith(".py"):
            yield variables["__file__"], variables


def _without_assigned_secrets(text: str, tree: ast.AST) -> str:
    """Hide the text in `TOKEN = "..."`, `login(token="...")`, `{"password": "..."}` and the like."""
    secrets = set()
    for target, value in _named_values(tree):
        if not isinstance(value, ast.Constant) or not isinstance(value.value, str) or not value.value:
            continue
        if is_secret_name(_last_name(target)):
            secrets.add(ast.get_source_segment(text, value) or "")
    for literal in filter(None, secrets):
        text = text.replace(literal, f'"{HIDDEN}"')
    return text


def _named_values(tree: ast.AST) -> Iterator[tuple[Any, Any]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            yield from ((target, node.value) for target in node.targets)
        elif isinstance(node, ast.AnnAssign):
            yield node.target, node.value
        elif isinstance(node, ast.keyword):
            yield node, node.value
        elif isinstance(node, ast.Dict):
            yield from zip(node.keys, node.values, strict=True)
        elif isinstance(node, ast.arguments):
            yield from zip(reversed(node.posonlyargs + node.args), reversed(node.defaults), strict=False)
            yield from zip(node.kwonlyargs, node.kw_defaults, strict=True)
        elif isinstance(node, ast.Call) and _last_name(node.func) in ("get", "getenv", "setdefault", "putenv"):
            yield from zip(node.args[:1], node.args[1:2], strict=False)


def _last_name(node: Any) -> str:
    """Return "token" for `token`, `self.token` and `settings["token"]`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.arg(arg=name) | ast.keyword(arg=str(name)):
            return name
        case ast.Constant(value=str(name)) | ast.Subscript(slice=ast.Constant(value=str(name))):
            return name
    return ""


def _describe_network(model: nn.Module) -> dict[str, str]:
    """Describe what each layer computes: its class and its settings, and the code of the user's own classes."""
    network = {}
    for name, module in model.named_modules(prefix="model"):
        network[name] = hide_secrets(ADDRESS.sub("", f"{type(module).__name__}({module.extra_repr()})"))
    for cls in dict.fromkeys(base for module in model.modules() for base in type(module).__mro__):
        if is_user_class(cls):
            methods = {name: member for name, member in vars(cls).items() if isinstance(member, FunctionType)}
            network |= {f"{cls.__name__}.{name}": _code_checksum(method) for name, method in methods.items()}
    return network


def _code_checksum(function: FunctionType) -> str:
    """Comments and layout do not count."""
    try:
        code = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    except (OSError, SyntaxError):
        return ""
    return str(zlib.crc32(code.encode(errors="replace")))
