"""Runs repository agents, which may refuse a model's folder or put another in its place."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

from npu_serving.core.errors import ServingError, bad_setup, one_line
from npu_serving.core.plugins import find_plugin, import_plugin
from npu_serving.formats.triton.reading import ConfigError
from npu_serving.formats.triton.schema import Config
from npu_serving.models.kinds.load_context import check_is_inside

log = logging.getLogger(__name__)

_Act = Callable[[str, Path, dict[str, str]], Path | str | None]
_PLACE = ("model_repository_agents", "agents")
_HASHES = ("md5", "sha1", "sha256", "sha512")


class Agents:
    """Runs the agents that one model's config lists. Each method blocks."""

    def __init__(self, config: Config, directory: Path | None) -> None:
        self.decrypts = False
        """Every version must then be encrypted."""
        self.key_file: Path | None = None
        self._acted: list[tuple[str, _Act, Path, dict[str, str]]] = []
        self._listed = [
            (each.name, self._find(index, each.name, directory), dict(each.parameters))
            for index, each in enumerate(config.model_repository_agents.agents)
        ]

    @property
    def are_listed(self) -> bool:
        return bool(self._listed)

    def before_load(self, folder: Path) -> Path:
        """The folder to load."""
        for name, act, parameters in self._listed:
            try:
                substitute = act("load", folder, parameters)
            except Exception as error:
                self.tell("load_fail")
                raise bad_setup(f"the agent {name!r} refuses it: {_summary(error)}") from None
            self._acted.append((name, act, folder, parameters))
            folder = Path(substitute or folder).absolute()
        return folder

    def tell(self, action: str) -> None:
        """An unload begins in the agents' order; whatever ends, ends in reverse."""
        for name, act, folder, parameters in self._acted[:: 1 if action == "unload" else -1]:
            try:
                act(action, folder, parameters)
            except Exception as error:
                log.warning("the agent %r failed at %s: %s", name, action, _summary(error))

    def _find(self, index: int, name: str, directory: Path | None) -> _Act:
        if file := find_plugin(directory, name, "agent.py"):
            act: _Act | None = getattr(import_plugin(file), "act", None)
            if act is None:
                raise ConfigError((*_PLACE, index), f"{file} has no function act")
            return act
        built_in: dict[str, _Act] = {"checksum": _checksum, "decrypt": self._decrypt}
        if name not in built_in:
            known = f"{', '.join(built_in)}, or a {name}/agent.py in --repoagent-directory"
            raise ConfigError((*_PLACE, index), f"{name!r} is not {known}")
        return built_in[name]

    def _decrypt(self, action: str, folder: Path, parameters: dict[str, str]) -> None:
        if unknown := set(parameters) - {"key_file"}:
            raise bad_setup(f"it takes only the parameter key_file, not {min(unknown)!r}")
        self.decrypts = True
        self.key_file = Path(parameters["key_file"]).expanduser() if parameters else None


def _checksum(action: str, folder: Path, parameters: dict[str, str]) -> None:
    for key, expected in sorted(parameters.items()) if action == "load" else ():
        kind, _, name = key.partition(":")
        if kind.lower() not in _HASHES:
            raise bad_setup(f"{key!r} must be HASH:PATH, with one of {', '.join(_HASHES).upper()}")
        check_is_inside((), name)
        digest = hashlib.new(kind.lower(), usedforsecurity=False)
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        if digest.hexdigest() != expected.strip().lower():
            raise bad_setup(f"Mismatched {kind} hash for file {name}: it is {digest.hexdigest()}")


def _summary(error: Exception) -> str:
    is_ours = isinstance(error, ServingError)
    return one_line(error if is_ours else f"{type(error).__name__}: {error}")
