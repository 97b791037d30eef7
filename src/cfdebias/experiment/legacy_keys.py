"""Reuse of runs that versions 0.1 to 0.3 trained with a user's loss, feature or edit.

Those versions hashed the user's code differently. This module recomputes their keys. A run that
is found under a legacy key gets an empty marker file, `key-<current key>`, by which it is located
from then on.

The legacy hashes are a stored format: they must never change, and no new output uses them.
"""

import ast
import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

from cfdebias.core.errors import InputError
from cfdebias.core.storage import compute_fingerprint
from cfdebias.experiment.hashing.source_hash import (
    DEFINITION_NODES,
    IMPORT_NODES,
    ParsedCallable,
    ParsedModule,
    find_bound_names,
    find_used_names,
    get_dotted_name,
    hash_statements,
    is_noop_on_import,
    is_pure_definition,
    serialize_tree,
    walk_nodes,
)
from cfdebias.experiment.keys import WorkflowKeys
from cfdebias.experiment.runs import TrainingJobSpec
from cfdebias.models.methods import LOSSES_MODULE


class LegacyCodeHasher:
    """Hashes a user's callable as versions 0.1 to 0.3 did, following names across modules.

    Args:
        code: The parsed callable.

    Attributes:
        reachable_statements: The top-level statements that the callable refers to, directly or
            indirectly, by module name and statement index.
        imported_names: The qualified names that those statements use from libraries.
    """

    def __init__(self, code: ParsedCallable) -> None:
        self.code = code
        self.reachable_statements: dict[tuple[str, int], ast.stmt] = {}
        self.imported_names: set[str] = set()
        self._visited_names: set[tuple[str, str]] = set()
        self._visit_name(code.module, code.name)

    def compute_name_based_key(self) -> str:
        """Hash the reachable statements and the library names that they use."""
        statements = [statement for _, statement in sorted(self.reachable_statements.items())]
        library_names = {
            name for name in self.imported_names if name.rpartition(".")[0] != LOSSES_MODULE
        }
        return hash_statements(statements, library_names)

    def compute_single_file_key(self) -> tuple[str, bool]:
        """Compute the key of version 0.1, which followed names within one file only.

        Returns:
            The key, and whether it covers every reachable statement. If it does, versions 0.2 and
            0.3 used the same key.
        """
        module = self.code.module
        names = [self.code.name]
        sources = {}
        for name in names:
            for index, statement in enumerate(module.raw_body):
                if (module.name, index) not in sources and name in find_bound_names(statement):
                    sources[module.name, index] = ast.unparse(statement)
                    names += [node.id for node in ast.walk(statement) if isinstance(node, ast.Name)]
        key = compute_fingerprint([sources[location] for location in sorted(sources)])
        return key, self.reachable_statements.keys() <= sources.keys()

    def compute_whole_module_keys(self) -> list[str]:
        """Compute the two keys that version 0.3 chose from when following names was unsafe."""
        keys = []
        for modules in (self.code.dependency_modules, self.code.imported_modules):
            bodies = {
                name: [
                    serialize_tree(statement)
                    for statement in module.raw_body
                    if not is_noop_on_import(statement)
                ]
                for name, module in modules.items()
            }
            keys.append(compute_fingerprint(self.code.name, bodies))
        return keys

    def is_name_based_key_complete(self) -> bool:
        """Return whether the name-based key covers all code that can affect the callable."""
        for module in self.code.dependency_modules.values():
            bound_names = find_bound_names(*module.body)
            if module.has_dynamic_lookup() or not all(
                is_pure_definition(statement, bound_names)
                for statement in module.raw_body
                if statement not in self.reachable_statements.values()
            ):
                return self.code.is_self_contained
        return True

    def _visit_name(self, module: ParsedModule, name: str) -> None:
        if (module.name, name) in self._visited_names:
            return
        self._visited_names.add((module.name, name))
        for index, statement in enumerate(module.raw_body):
            if isinstance(statement, IMPORT_NODES):
                self._visit_import(module, statement, name)
            elif name in _find_affected_names(module.raw_body, statement):
                self.reachable_statements[module.name, index] = statement
                self._visit_references(module, statement)

    def _visit_references(self, module: ParsedModule, statement: ast.stmt) -> None:
        try_blocks = [node for node in module.raw_body if isinstance(node, ast.Try)]
        nodes = [*module.raw_body, *walk_nodes(try_blocks, statement)]
        for used_name in find_used_names(statement):
            if "." not in used_name:
                self._visit_name(module, used_name)
            for node in nodes:
                if isinstance(node, IMPORT_NODES):
                    self._visit_import(module, node, used_name)

    def _visit_import(
        self, module: ParsedModule, import_node: ast.Import | ast.ImportFrom, used_name: str
    ) -> None:
        user_modules = self.code.imported_modules
        user_packages = {*user_modules, self.code.module.name.partition(".")[0]}
        for qualified_name in module.iter_qualified_names(used_name, import_node):
            module_name, _, name = qualified_name.rpartition(".")
            if module_name in user_modules:
                self._visit_name(user_modules[module_name], name)
            elif qualified_name.partition(".")[0] not in user_packages:
                self.imported_names.add(qualified_name)


def _find_affected_names(body: list[ast.stmt], statement: ast.stmt) -> set[str]:
    """Return the names that `statement`, in the module `body`, binds or may mutate on import."""
    if isinstance(statement, DEFINITION_NODES):
        # The decorator `@REGISTRY.add` mutates REGISTRY.
        decorator_names = [
            get_dotted_name(getattr(decorator, "func", decorator))
            for decorator in statement.decorator_list
        ]
        receivers = {name.partition(".")[0] for name in decorator_names if "." in name}
        defined_names = find_bound_names(
            *(node for node in body if not isinstance(node, IMPORT_NODES))
        )
        return {statement.name} | (receivers & defined_names)
    if is_noop_on_import(statement):
        return set()
    nodes = list(walk_nodes(statement))
    names = find_bound_names(statement) | _find_mutated_names(statement)
    names |= {node.name for node in nodes if isinstance(node, DEFINITION_NODES)}
    called_names = {get_dotted_name(node.func) for node in nodes if isinstance(node, ast.Call)}
    for node in body:
        if isinstance(node, ast.FunctionDef) and node.name in called_names:
            names |= _find_mutated_names(node)
    return names


def _find_mutated_names(statement: ast.stmt) -> set[str]:
    """Return the names that `statement` may mutate.

    Examples are TABLE in `TABLE["a"] = 1`, `TABLE.update(a=1)`, `fill(TABLE)` and `global TABLE`.
    """
    targets: list[ast.AST] = []
    names: set[str] = set()
    for node in walk_nodes(statement):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            targets.append(node)
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            if get_dotted_name(call.func) != "print":
                targets += [call.func, *call.args]
        elif isinstance(node, ast.Global):
            names.update(node.names)
    for target in targets:
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        names.add(get_dotted_name(target))
    return names


class LegacyKeyCandidate(NamedTuple):
    """A key that a previous version may have computed.

    Attributes:
        key: The key of a user's code, or of a training job that uses such code.
        unhashed_files: Modules in which an edit could change the result without changing `key`.
    """

    key: str
    unhashed_files: list[Path]


class LegacyAwareKeys(WorkflowKeys):
    """Keys that resolve a training job to a finished run with a legacy key, if there is one."""

    def get_training_key(self, spec: TrainingJobSpec) -> str:
        key = super().get_training_key(spec)
        directory = Path(self.settings.results_dir, self.settings.experiment, "runs", spec.task)
        if marker := next(directory.glob(f"*/seed{spec.seed}-*/key-{key}"), None):
            return marker.parent.name.partition("-")[2]
        for legacy_key, unhashed_files in self._iter_legacy_keys(spec):
            for record_path in directory.glob(f"*/seed{spec.seed}-{legacy_key}/training.json"):
                if not any(record_path.parent.glob("key-*")):
                    _validate_modification_times(record_path, unhashed_files)
                    with suppress(OSError):
                        record_path.with_name(f"key-{key}").touch()
                    return legacy_key
        return key

    def _iter_legacy_keys(self, spec: TrainingJobSpec) -> Iterator[LegacyKeyCandidate]:
        """Yield a training key of `spec` for each combination of its code's legacy keys."""
        # Computing the key once records the import paths on which it depends.
        recorded_keys: dict[str, str] = {}
        _FixedCodeKeys(self, recorded_keys).get_training_key(spec)
        if not recorded_keys:
            return
        candidates_per_path = [
            self._list_key_candidates(import_path, is_edit=import_path in spec.params)
            for import_path in recorded_keys
        ]
        for candidates in product(*candidates_per_path):
            code_keys = {
                import_path: candidate.key
                for import_path, candidate in zip(recorded_keys, candidates, strict=True)
            }
            yield LegacyKeyCandidate(
                _FixedCodeKeys(self, code_keys).get_training_key(spec),
                [file for candidate in candidates for file in candidate.unhashed_files],
            )

    def _list_key_candidates(self, import_path: str, *, is_edit: bool) -> list[LegacyKeyCandidate]:
        """List the legacy keys of the code at `import_path`, by decreasing code coverage."""
        code = self.parse_callable(import_path)
        hasher = LegacyCodeHasher(code)
        files = [module.file for module in code.dependency_modules.values()]
        unhashed_files = [] if hasher.is_name_based_key_complete() else files
        loss_suffix = "".join(self.get_modified_loss_keys(hasher.imported_names))
        module_keys = [] if code.is_self_contained else hasher.compute_whole_module_keys()
        candidates = [
            LegacyKeyCandidate(key + loss_suffix, []) for key in dict.fromkeys(module_keys)
        ]
        single_file_key, is_complete = hasher.compute_single_file_key()
        if is_complete and not is_edit:
            return [*candidates, LegacyKeyCandidate(single_file_key + loss_suffix, unhashed_files)]
        return [
            *candidates,
            LegacyKeyCandidate(hasher.compute_name_based_key() + loss_suffix, unhashed_files),
            LegacyKeyCandidate(single_file_key, files),
        ]


class _FixedCodeKeys(WorkflowKeys):
    """A copy of `keys` that looks up the key of a user's code in `code_keys`, by import path.

    A missing import path is added to `code_keys` with an empty key.
    """

    def __init__(self, keys: WorkflowKeys, code_keys: dict[str, str]) -> None:
        super().__init__(keys.settings, keys.source_checksums)
        self.code_keys = code_keys

    def get_custom_code_key(self, import_path: str) -> str:
        return self.code_keys.setdefault(import_path, "")


def _validate_modification_times(record_path: Path, unhashed_files: list[Path]) -> None:
    """Raise InputError if any of `unhashed_files` is newer than the run at `record_path`."""
    for file in unhashed_files:
        if file.stat().st_mtime > record_path.stat().st_mtime:
            system_directory = record_path.parents[1]
            raise InputError(
                f"A previous version trained the runs in {system_directory} without hashing all "
                f"of {file}, which has been modified since. If that code still computes the same "
                f"results, run `touch {shlex.quote(str(system_directory))}/*/training.json`. "
                "Otherwise, delete those runs."
            )
