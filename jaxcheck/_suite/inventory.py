"""The custom rules that a package's source defines, whether or not any code has made them yet."""

import ast
import dataclasses
import fnmatch
import importlib.util
import pathlib
import re
from collections.abc import Iterator

_MAKER = re.compile(r"(filter_)?custom_(vjp|jvp|gradient)")
_DEFINERS = "defvjp", "defjvp", "defjvps", "def_fwd", "def_bwd", "def_jvp"
_TESTS = "test_*.py", "*_test.py", "conftest.py"


@dataclasses.dataclass(frozen=True)
class Written:
    """One rule in the source.

    Attributes:
        function: The lines at which its function may begin, and `rules` those of its rules.
    """

    name: str
    file: str
    line: int
    function: frozenset[int]
    rules: frozenset[int]


def files(package: str) -> list[pathlib.Path]:
    """Its source without its tests, or nothing if there is no such package."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return []
    if spec is None or spec.submodule_search_locations is None:
        origin = pathlib.Path((spec and spec.origin) or "")
        return [origin] if origin.suffix == ".py" else []
    found = (
        x for folder in spec.submodule_search_locations for x in pathlib.Path(folder).rglob("*.py")
    )
    return sorted(x for x in found if not any(fnmatch.fnmatch(x.name, tests) for tests in _TESTS))


def written(file: pathlib.Path) -> list[Written]:
    try:
        tree = ast.parse(source := file.read_bytes())
    except (SyntaxError, ValueError):  # Such a file cannot be imported either.
        return []
    scopes = (
        x for x in ast.walk(tree) if isinstance(x, ast.Module | ast.ClassDef | ast.FunctionDef)
    )
    functions = [x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef)]
    return [x for scope in scopes if b"custom_" in source for x in _in(scope, str(file), functions)]


def _in(scope: ast.AST, file: str, functions: list[ast.FunctionDef]) -> Iterator[Written]:
    nodes = list(_own_nodes(scope))
    definitions = [x for x in nodes if isinstance(x, ast.FunctionDef)]
    decorators = {id(x) for node in definitions for d in node.decorator_list for x in ast.walk(d)}
    names = {id(x.value): ast.unparse(x.targets[0]) for x in nodes if isinstance(x, ast.Assign)}

    def lines(*arguments: ast.AST) -> frozenset[int]:
        """Of the lambdas in some expressions, and of the nearest functions that those name."""
        parts = [x for argument in arguments for x in ast.walk(argument)]
        found = {x.lineno for x in parts if isinstance(x, ast.Lambda)}
        for name in (x.id for x in parts if isinstance(x, ast.Name)):
            named = [[x for x in among if x.name == name] for among in (definitions, functions)]
            found.update(map(_first_line, named[0] or named[1]))
        return frozenset(found)

    def rules(name: str) -> frozenset[int]:
        calls = (x for x in nodes if isinstance(x, ast.Call) and _defines(x.func, name))
        decorated = (x for x in definitions if any(_defines(d, name) for d in x.decorator_list))
        return lines(*calls) | set(map(_first_line, decorated))

    for node in nodes:
        if isinstance(node, ast.FunctionDef) and any(map(_makes_rule, node.decorator_list)):
            line = _first_line(node)
            yield Written(node.name, file, line, frozenset({line}), rules(node.name))
        elif isinstance(node, ast.Call) and id(node) not in decorators and _is_maker(node.func):
            given = [*node.args, *(keyword.value for keyword in node.keywords)]
            name = names.get(id(node)) or (ast.unparse(given[0]) if given else "")
            yield Written(
                name, file, node.lineno, lines(*given[:1]), rules(name) | lines(*given[1:])
            )


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """All that is in a scope, but not in the bodies of its functions and classes."""
    for node in ast.iter_child_nodes(scope):
        if node not in getattr(scope, "decorator_list", ()):
            yield node
            if not isinstance(node, ast.FunctionDef | ast.ClassDef):
                yield from _own_nodes(node)


def _first_line(function: ast.FunctionDef) -> int:
    return min([function.lineno, *(x.lineno for x in function.decorator_list)])


def _is_maker(node: ast.AST) -> bool:
    return bool(_MAKER.fullmatch(getattr(node, "attr", None) or getattr(node, "id", "")))


def _makes_rule(decorator: ast.AST) -> bool:
    return any(map(_is_maker, ast.walk(decorator)))


def _defines(node: ast.AST, name: str) -> bool:
    attributes = (x for x in ast.walk(node) if isinstance(x, ast.Attribute))
    return any(x.attr in _DEFINERS and ast.unparse(x.value) == name for x in attributes)
