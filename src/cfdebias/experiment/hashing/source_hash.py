"""Hashing of the source code that determines the behavior of a callable, `module:name`.

The code is parsed and never imported, because it may import torch.

If the callable is in a single module that only has definitions, the hash covers the statements
that it refers to, directly or indirectly. Otherwise the hash covers every user module that is
imported, in full, because a registry or `getattr` may reach any part of them.
"""

import ast
import importlib.util
import re
import site
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from cfdebias.core.errors import summarize_error
from cfdebias.core.plugins import build_import_error, parse_import_path
from cfdebias.core.storage import compute_fingerprint

DEFINITION_NODES = (ast.FunctionDef, ast.ClassDef)
IMPORT_NODES = (ast.Import, ast.ImportFrom)
# Functions that import a module by a name that is computed at run time.
DYNAMIC_IMPORT_PATTERN = re.compile(
    r"exec|__import__|pydoc\.locate|(pkgutil|runpy)\..*|importlib\.(?!metadata|resources).*"
)
# Ways to reach a global without naming it in the source.
DYNAMIC_LOOKUP_PATTERN = re.compile(
    r"globals|locals|vars|eval|sys\.modules|inspect\..*|.*\.__globals__"
)


def _iter_semantic_fields(node: ast.AST) -> Iterator[tuple[str, Any]]:
    """Yield the fields of `node` that affect behavior.

    Empty fields are skipped, so that those added by newer Python versions change no hash.
    """
    for name, value in ast.iter_fields(node):
        if name == "body" and isinstance(node, DEFINITION_NODES) and ast.get_docstring(node):
            value = value[1:]
        if name not in ("annotation", "returns") and value not in (None, []):
            yield name, value


def walk_nodes(*trees: Any) -> Iterator[ast.AST]:
    """Yield every node in `trees` (nodes or lists of nodes), except docstrings and annotations."""
    for tree in trees:
        if isinstance(tree, ast.AST):
            yield tree
            yield from walk_nodes(*(child for _, child in _iter_semantic_fields(tree)))
        elif isinstance(tree, list):
            yield from walk_nodes(*tree)


def serialize_tree(tree: Any) -> Any:
    """Convert `tree` to JSON values for hashing, without docstrings and annotations."""
    if isinstance(tree, ast.AST):
        return [
            type(tree).__name__,
            {name: serialize_tree(child) for name, child in _iter_semantic_fields(tree)},
        ]
    return list(map(serialize_tree, tree)) if isinstance(tree, list) else repr(tree)


def _get_alias_binding(alias: ast.alias) -> str:
    return (alias.asname or alias.name).partition(".")[0]


def find_bound_names(*statements: ast.stmt) -> set[str]:
    """Return the names that the top-level `statements` define, assign or import."""
    names = set()
    for statement in statements:
        if isinstance(statement, DEFINITION_NODES):
            names.add(statement.name)
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
            elif isinstance(node, ast.alias):
                names.add(_get_alias_binding(node))
    return names


def get_dotted_name(node: ast.AST) -> str:
    """Return `"a.b.c"` if `node` is the expression `a.b.c`, and `""` for other kinds of node."""
    if isinstance(node, ast.Attribute):
        return f"{prefix}.{node.attr}" if (prefix := get_dotted_name(node.value)) else ""
    return node.id if isinstance(node, ast.Name) else ""


def is_noop_on_import(statement: ast.stmt) -> bool:
    """Return whether `statement` is a docstring or an `if __name__ == "__main__"` block."""
    if isinstance(statement, ast.If):
        return ast.unparse(statement.test) == "__name__ == '__main__'" and not statement.orelse
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def is_pure_definition(statement: ast.stmt, defined_names: set[str]) -> bool:
    """Return whether the top-level `statement` can mutate none of `defined_names` on import."""
    if not isinstance(statement, (*DEFINITION_NODES, *IMPORT_NODES, ast.Assign, ast.AnnAssign)):
        return is_noop_on_import(statement)
    calls = []
    for node in _find_import_time_nodes(statement):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return False
        if isinstance(node, ast.Call):
            calls.append(node)
        # A decorator, a base class or a metaclass may add the definition to a registry.
        for field in ("decorator_list", "bases", "keywords"):
            calls += getattr(node, field, [])
    return not defined_names & find_used_names(calls)


def _find_import_time_nodes(statement: ast.stmt) -> list[ast.AST]:
    """Return the nodes of `statement` that are outside function bodies."""
    nodes = list(walk_nodes(statement))
    deferred_nodes = set(
        walk_nodes([node.body for node in nodes if isinstance(node, ast.FunctionDef)])
    )
    return [node for node in nodes if node not in deferred_nodes]


def find_used_names(trees: Any) -> set[str]:
    """Return the dotted names in `trees`, with their prefixes: `a.b.c`, `a.b` and `a`."""
    return set(map(get_dotted_name, walk_nodes(trees))) - {""}


def hash_statements(statements: list[ast.stmt], imported_names: set[str]) -> str:
    """Hash `statements` and `imported_names`, ignoring the order of functions and classes."""
    definitions = sorted(
        repr(serialize_tree(node)) for node in statements if isinstance(node, DEFINITION_NODES)
    )
    other_statements = [
        serialize_tree(node) for node in statements if not isinstance(node, DEFINITION_NODES)
    ]
    return compute_fingerprint(definitions, other_statements, sorted(imported_names))


class ParsedModule:
    """The syntax tree of a Python module.

    Args:
        name: The module's qualified name.
        file: Its source file.

    Attributes:
        package: The package against which relative imports are resolved.
        raw_body: The top-level statements as written, which legacy keys hash.
        body: The same without docstrings and `__main__` blocks.
        imports: Every import statement, at any depth.
    """

    def __init__(self, name: str, file: Path) -> None:
        self.name = name
        self.file = file
        self.package = name if file.stem == "__init__" else name.rpartition(".")[0]
        source = file.read_bytes()
        self.raw_body = ast.parse(source, str(file)).body
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, (ast.Module, ast.AsyncFunctionDef, *DEFINITION_NODES)):
                node.body = [
                    statement for statement in node.body if not is_noop_on_import(statement)
                ]
        self.body = tree.body
        self.imports = [node for node in walk_nodes(self.body) if isinstance(node, IMPORT_NODES)]

    def get_import_prefix(self, import_node: ast.Import | ast.ImportFrom) -> str:
        """Return the prefix of the names in `import_node`: `"a.b."` for `from a.b import c`."""
        if isinstance(import_node, ast.Import):
            return ""
        package = self.package.rsplit(".", import_node.level - 1)[0] if import_node.level else ""
        return "".join(f"{part}." for part in (package, import_node.module) if part)

    def iter_qualified_names(
        self, used_name: str, import_node: ast.Import | ast.ImportFrom
    ) -> Iterator[str]:
        """Yield what `used_name` resolves to through `import_node`: `numpy.exp` for `np.exp`."""
        root_name, dot, attributes = used_name.partition(".")
        for alias in import_node.names:
            if alias.name == "*" or root_name == _get_alias_binding(alias):
                yield self.get_import_prefix(import_node) + (
                    alias.name + dot + attributes if alias.asname else used_name
                )

    def find_imported_names(self, statements: list[ast.stmt]) -> set[str]:
        """Return the qualified names that `statements` use from other modules."""
        return {
            qualified_name
            for used_name in find_used_names(statements)
            for import_node in self.imports
            for qualified_name in self.iter_qualified_names(used_name, import_node)
        }

    def uses_matching_name(self, pattern: re.Pattern[str]) -> bool:
        """Return whether the module uses a name that matches `pattern`, as written or resolved."""
        return any(
            map(pattern.fullmatch, find_used_names(self.body) | self.find_imported_names(self.body))
        )

    def has_dynamic_lookup(self) -> bool:
        """Return whether the module may reach code by reflection or by importing itself."""
        return (
            self.uses_matching_name(DYNAMIC_IMPORT_PATTERN)
            or self.uses_matching_name(DYNAMIC_LOOKUP_PATTERN)
            or self.name in self.find_imported_names(self.body)
        )


class ParsedCallable:
    """A function or class, with the parsed source code on which it depends.

    Args:
        import_path: `module:name`.

    Raises:
        InputError: If the module is missing, does not parse, or does not define the name.
    """

    def __init__(self, import_path: str) -> None:
        module_name, self.name = parse_import_path(import_path)
        try:
            if not (file := _find_source_file(module_name)):
                raise ImportError(f"no module named {module_name!r}")
            self.module = ParsedModule(module_name, file)
            if not self._find_bindings(self.name):
                raise ImportError(f"{file} defines no {self.name!r}")
        except (ImportError, SyntaxError, ValueError) as error:
            raise build_import_error(import_path, summarize_error(error)) from error

    def _find_bindings(self, name: str) -> list[ast.stmt]:
        return [statement for statement in self.module.body if name in find_bound_names(statement)]

    @cached_property
    def reachable_statements(self) -> list[ast.stmt]:
        """The statements of its module that the callable refers to transitively, except imports."""
        statements = []
        names = [self.name]
        for name in names:
            for statement in self._find_bindings(name):
                if statement not in statements and not isinstance(statement, IMPORT_NODES):
                    statements.append(statement)
                    names += find_used_names(statement)
        return sorted(statements, key=self.module.body.index)

    @cached_property
    def is_self_contained(self) -> bool:
        """Whether `reachable_statements` is all the user code on which the callable can depend."""
        if self.module.name.startswith("cfdebias."):
            return True
        if sum(bool(module.body) for module in self.dependency_modules.values()) > 1:
            return False
        defined_names = find_bound_names(
            *(node for node in self.module.body if not isinstance(node, IMPORT_NODES))
        )
        return (
            bool(self.reachable_statements)
            and all(
                is_pure_definition(statement, defined_names)
                for statement in self.module.body
                if statement not in self.reachable_statements
            )
            and not self.module.has_dynamic_lookup()
        )

    @cached_property
    def imported_names(self) -> set[str]:
        """The qualified names that the hashed code uses from other modules, such as `torch.exp`."""
        if self.is_self_contained:
            return self.module.find_imported_names(self.reachable_statements)
        return {
            name
            for module in self.dependency_modules.values()
            for name in module.find_imported_names(module.body)
        }

    @cached_property
    def key(self) -> str:
        """The hash of the code. Comments, docstrings and annotations do not affect it."""
        if self.is_self_contained:
            return hash_statements(self.reachable_statements, self.imported_names)
        bodies = {
            name: serialize_tree(module.body) for name, module in self.dependency_modules.items()
        }
        return compute_fingerprint(self.name, bodies)

    @cached_property
    def imported_modules(self) -> dict[str, ParsedModule]:
        """The callable's module and the user modules that it imports transitively, by name."""
        return self._collect_transitive_imports([self.module.name])

    @cached_property
    def dependency_modules(self) -> dict[str, ParsedModule]:
        """`imported_modules`, plus all sibling modules if any of them imports dynamically."""
        if not any(
            module.uses_matching_name(DYNAMIC_IMPORT_PATTERN)
            for module in self.imported_modules.values()
        ):
            return self.imported_modules
        return self._collect_transitive_imports(
            [*self.imported_modules, *self._iter_sibling_modules()]
        )

    def _collect_transitive_imports(self, module_names: list[str]) -> dict[str, ParsedModule]:
        """Parse the user modules in `module_names`, their parent packages and their imports."""
        modules = {}
        for name in module_names:
            if "." in name:
                module_names.append(name.rpartition(".")[0])
            # A module that cannot be found or parsed cannot be imported, so it has no effect.
            with suppress(SyntaxError, ValueError, ImportError):
                if name not in modules and (file := self._find_user_module_file(name)):
                    modules[name] = module = ParsedModule(name, file)
                    module_names += [
                        module.get_import_prefix(import_node) + alias.name
                        for import_node in module.imports
                        for alias in import_node.names
                    ]
        return modules

    def _find_user_module_file(self, module_name: str) -> Path | None:
        """Return the file of `module_name` if it is in the callable's package or not installed.

        Installed libraries are not hashed. The provenance records their versions.
        """
        package = module_name.partition(".")[0]
        if package == self.module.name.partition(".")[0]:
            return _find_source_file(module_name)
        if package in (*sys.stdlib_module_names, "cfdebias"):
            return None
        file = _find_source_file(module_name)
        return file if file and not _is_in_site_packages(file) else None

    def _iter_sibling_modules(self) -> Iterator[str]:
        """Yield the names of the modules beside the callable's, which a dynamic import may load."""
        file = self.module.file
        package = self.module.name.partition(".")[0]
        root = file.parents[self.module.name.count(".") + (file.stem == "__init__")]
        source = " ".join(
            ast.unparse(statement)
            for module in self.imported_modules.values()
            for statement in module.body
        )
        mentioned_names = {package, *re.findall(r"\w+", source)}
        for entry in [root / package] if _is_in_site_packages(file) else root.iterdir():
            is_package = entry.name in mentioned_names or (entry / "__init__.py").exists()
            for path in entry.rglob("*.py") if is_package and entry.is_dir() else [entry]:
                parts = path.relative_to(root).with_suffix("").parts
                if path.suffix == ".py" and all(map(str.isidentifier, parts)):
                    yield ".".join(parts).removesuffix(".__init__")

    def get_parameter_defaults(self) -> dict[str, Any] | None:
        """Read the parameters that `params` may set: all but the first (the batch, or `self`).

        Returns:
            The default of each parameter, or `...` if it has no literal default. None if the
            source does not show the signature, as with a decorator or `**kwargs`.
        """
        node = self._find_bindings(self.name)[-1]
        if isinstance(node, ast.ClassDef):
            node = next(
                (member for member in node.body if getattr(member, "name", "") == "__init__"), node
            )
        if not isinstance(node, ast.FunctionDef) or node.decorator_list or node.args.kwarg:
            return None
        signature = node.args
        positional_args = signature.posonlyargs + signature.args
        padding = [None] * (len(positional_args) - len(signature.defaults))
        parameters = zip(
            positional_args + signature.kwonlyargs,
            [*padding, *signature.defaults, *signature.kw_defaults],
            strict=True,
        )
        return {
            parameter.arg: _evaluate_literal(default) for parameter, default in list(parameters)[1:]
        }


def _find_source_file(module_name: str) -> Path | None:
    """Locate `module_name`. Unlike `importlib.util.find_spec`, run no package's `__init__.py`."""
    package, *submodule_names = module_name.split(".")
    spec = importlib.util.find_spec(package)
    for name in submodule_names:
        if not spec or not spec.submodule_search_locations:
            return None
        spec = PathFinder.find_spec(name, list(spec.submodule_search_locations))
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None


def _is_in_site_packages(file: Path) -> bool:
    # A cluster's libraries are often in an additional site-packages directory on the PYTHONPATH.
    return "site-packages" in file.parts or any(map(file.is_relative_to, site.getsitepackages()))


def _evaluate_literal(node: ast.expr | None) -> Any:
    with suppress(ValueError):
        return ... if node is None else ast.literal_eval(node)
    return ...
