"""Size-limited parsing of untrusted YAML, in its own module to keep PyYAML out of start-up."""

from pathlib import Path
from typing import Any

import yaml

from cfdebias.core.errors import InputError

# Limits on untrusted YAML, in which a few lines of aliases can expand to gigabytes.
MAX_YAML_BYTES = 2**17
MAX_YAML_DEPTH = 20
MAX_YAML_VALUES = 20_000  # after every alias is expanded
YAML_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def read_yaml(path: Path) -> Any:
    """Parse the untrusted YAML file at `path`.

    Returns:
        The document. Every scalar stays a string, so that a class can be named "no" or "1".

    Raises:
        InputError: If the file is unreadable or invalid, or exceeds a `MAX_YAML_*` limit.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_YAML_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(content) > MAX_YAML_BYTES:
        raise InputError(
            f"{path} is larger than {MAX_YAML_BYTES // 1024} KiB, the limit for YAML. "
            "Check the path."
        )
    try:
        _validate_yaml_size(yaml.parse(content, YAML_LOADER), path)
        return yaml.load(content, YAML_LOADER)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error


def _validate_yaml_size(events: Any, path: Path) -> None:
    """Check a document's depth and expanded size from its parser `events`, before building it."""
    value_count = 0
    # For each anchor, its expanded value count and its depth.
    anchor_sizes: dict[str | None, tuple[int, int]] = {}
    # For each open collection, its anchor and `value_count` at its start.
    open_collections: list[tuple[str | None, int]] = []
    # The maximum depth reached in the document, and then in each open collection.
    max_depths = [0]
    for event in events:
        depth = len(open_collections)
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            max_depths.append(depth + 1)
            # An alias inside its own anchor expands infinitely, so it must exceed the limit.
            anchor_sizes[event.anchor] = (MAX_YAML_VALUES, 0)
            value_count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            max_depth = max_depths.pop()
            anchor_sizes[anchor] = (value_count - start_count, max_depth - depth + 1)
            max_depths[-1] = max(max_depths[-1], max_depth)
        elif isinstance(event, yaml.AliasEvent):
            size, alias_depth = anchor_sizes.get(event.anchor, (1, 0))
            value_count += size
            max_depths[-1] = max(max_depths[-1], depth + alias_depth)
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // 100
            value_count += size
            anchor_sizes[event.anchor] = (size, 0)
        if max_depths[-1] > MAX_YAML_DEPTH:
            cause = f"is nested more than {MAX_YAML_DEPTH} levels deep"
        elif value_count > MAX_YAML_VALUES:
            cause = f"holds more than {MAX_YAML_VALUES:,} values after its aliases are expanded"
        else:
            continue
        raise InputError(
            f"{path}, line {event.start_mark.line + 1}: the YAML {cause}, which is the limit. "
            "Use less nesting and fewer aliases."
        )
