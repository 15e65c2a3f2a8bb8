"""Reads one recipe file, within limits on its size."""

import io
from pathlib import Path

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from grpo_plugins.core.references import MAX_WORK, check_references, text_work
from grpo_plugins.errors import ConfigError

MAX_BYTES = 2**20
MAX_VALUES = 10_000
MAX_DEPTH = 20


def read_yaml(path: Path) -> DictConfig:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ValueError(f"it is past the limit of {MAX_BYTES >> 20} MiB.")
        root = yaml.compose(text, yaml.SafeLoader)
        if root and not isinstance(root, yaml.MappingNode):
            raise ConfigError(f"{path} must be a mapping with a `grpo:` block.")
        _check_size(root)
        content = OmegaConf.load(io.BytesIO(text))
        assert isinstance(content, DictConfig)
        check_references(content)
        defaults = content.get("defaults") or ListConfig([])
        if isinstance(defaults, ListConfig):
            OmegaConf.to_container(defaults, resolve=True)  # A reference in it that leads nowhere is reported here.
    except RecursionError:
        raise ConfigError(f"Cannot read {path}: it nests more than {MAX_DEPTH} levels deep.") from None
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise ConfigError(f"Cannot read {path}: {error}") from None
    if not isinstance(defaults, ListConfig) or not all(map(_is_parent, defaults)):
        raise ConfigError(f"{path}: `defaults` must be a list of names, such as [grpo, _self_].")
    return content


def _is_parent(entry: object) -> bool:
    """Whether an entry of `defaults` is a name, or one `group: name`."""
    return len(entry) == 1 if isinstance(entry, DictConfig) else isinstance(entry, str) and entry != ""


def _check_size(root: yaml.Node | None) -> None:
    """Refuse a file that is too large with its anchors written out.

    OmegaConf copies an anchor wherever it is used, so a few lines can stand for millions of values.
    """
    level, values, work = [root], 0, 0
    for _ in range(MAX_DEPTH):
        below: list[yaml.Node | None] = []
        for node in level:
            if isinstance(node, yaml.MappingNode):
                below += [part for pair in node.value for part in pair]
            elif isinstance(node, yaml.SequenceNode):
                below += node.value
            elif isinstance(node, yaml.ScalarNode) and "${" in node.value:
                work += text_work(node.value)  # OmegaConf parses these as it loads the file.
            if work > MAX_WORK:
                raise ValueError(f"it has more than {MAX_WORK:,} ${{...}} references, or too much text around them.")
            if values + len(below) > MAX_VALUES:
                raise ValueError(f"with its anchors written out, it has more than {MAX_VALUES:,} keys and values.")
        level, values = below, values + len(below)
    if level:
        raise ValueError(f"it nests more than {MAX_DEPTH} levels deep, or an anchor contains itself.")
