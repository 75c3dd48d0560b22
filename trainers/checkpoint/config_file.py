"""Reading options from a YAML file: a run's config.yaml, or that of --config. This needs no torch."""

from pathlib import Path
from typing import Any

import yaml

from ..errors import UsageError
from ..options import FORMAT_VERSION, replace_aliases
from .migrations import migrate_config


def read_options(file: Path) -> dict[str, Any]:
    """Return the options in a YAML file, still as text. `Options` knows which are numbers, and YAML does not."""
    try:
        with file.open("rb") as stream:
            document = yaml.compose(stream, yaml.SafeLoader)
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
    except RecursionError:
        raise UsageError(f"{file} is nested too deeply. It must hold lines of the form `option: value`.") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{file} is not valid YAML in UTF-8 or UTF-16: {error}") from None
    if document is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise UsageError(f"{file} must hold lines of the form `option: value`.")

    options: dict[str, Any] = {}
    for key, node in document.value:
        name = str(key.value).lstrip("-").replace("-", "_")
        is_list = isinstance(node, yaml.SequenceNode)
        items = node.value if is_list else [node]
        if name in options or not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise UsageError(f"{file}, line {key.start_mark.line + 1}: give {name!r} one plain value, once.")
        texts = [_text_of(item) for item in items]
        options[name] = texts if is_list else texts[0]

    version = options.pop("format_version", None)
    if version is None:  # A person has written this file.
        return replace_aliases(options)
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise UsageError(f"{file} has format version {version}, which needs a newer release of anyrank.")
    return replace_aliases(migrate_config(options, int(version)))


def _text_of(node: yaml.ScalarNode) -> str | None:
    return None if node.tag.endswith(":null") else node.value
