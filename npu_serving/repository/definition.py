"""Reads a model's config and folder from disk, without loading the model."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from npu_serving.core.background import off_loop
from npu_serving.core.errors import Cause, ServingError, bad_setup, invalid, quoted
from npu_serving.formats.folder import file_named
from npu_serving.formats.triton.reading import (
    CONFIG_FILE,
    ConfigError,
    ConfigSource,
    config_from_json,
    read_config,
)
from npu_serving.formats.triton.rules import check_before_loading
from npu_serving.formats.triton.schema import Config, copy_of, new_config
from npu_serving.models.kinds.load_context import check_is_inside
from npu_serving.repository import folders
from npu_serving.repository.agents import Agents
from npu_serving.repository.options import RepositoryOptions
from npu_serving.runtime.python_environment import PARAMETER, archive_stamp, environment_path


class Upload:
    """Holds a load call's files in a folder, which is removed with this object."""

    def __init__(self) -> None:
        self.name = tempfile.mkdtemp(prefix="npu_serving-upload-")
        self.cleanup = weakref.finalize(self, off_loop, shutil.rmtree, self.name, True)


@dataclass(frozen=True)
class Override:
    """Holds what a load call gives in place of the model's config, and perhaps of its folder."""

    config: str
    upload: Upload | None = None
    """It is removed with the last copy that was loaded from it."""


@dataclass
class ModelDefinition:
    """Holds a model's config and folder, as they were read for one load."""

    folder: Path
    config: Config
    source: ConfigSource
    stamp: folders.Stamp
    agents: Agents
    override: Override | None
    environment: object = None
    """The stamp of a Python environment's archive, which may lie outside the folder."""

    @property
    def members(self) -> list[str]:
        return list(dict.fromkeys(step.model_name for step in self.config.ensemble_scheduling.step))

    def fingerprint(self, version: int) -> object:
        """A version whose fingerprint has not changed needs no reload."""
        config = copy_of(self.config)
        config.ClearField("version_policy")
        return self.folder, config, self.environment, folders.part_for(version, self.stamp)


def read_definition(
    name: str, options: RepositoryOptions, override: Override | None
) -> ModelDefinition:
    """Its agents have acted, and must be told how the load ends."""
    upload = override and override.upload
    folder = Path(upload.name, name) if upload else folders.locate(options.roots, name)
    stamp = folders.stamp_of(folder)
    config, source = _config_of(folder, options, override)
    if override and not options.allow_model_upload:
        _check_environment(config, folder, options)
    try:
        agents = Agents(config, options.repoagent_directory)
        if (substitute := agents.before_load(folder)) != folder:
            folder = substitute
            if file_named(folder, CONFIG_FILE):
                config, source = _config_of(folder, options, override)
        check_before_loading(config, name)
    except ConfigError as mistake:
        raise source.explain(mistake) from None
    config.name = name
    if not config.version_policy.WhichOneof("choice"):
        config.version_policy.latest.num_versions = 1
    path = environment_path(config, folder)
    return ModelDefinition(
        folder, config, source, stamp, agents, override, path and archive_stamp(path)
    )


def _check_environment(config: Config, folder: Path, options: RepositoryOptions) -> None:
    """An environment is code, so a load call may not choose one from anywhere on the host."""
    path = environment_path(config, folder)
    if not path or (path.is_relative_to(folder.absolute()) and ".." not in path.parts):
        return
    with suppress(ServingError):
        if path == environment_path(_config_of(folder, options, None)[0], folder):
            return
    message = f"a load call needs --allow_model_upload to name a new {PARAMETER} outside the model"
    raise ServingError(Cause.FORBIDDEN, message)


def _config_of(
    folder: Path, options: RepositoryOptions, override: Override | None
) -> tuple[Config, ConfigSource]:
    if override:
        return config_from_json(override.config, "the config in the load call")
    named = folder / "configs" / f"{options.model_config_name}.pbtxt"
    if options.model_config_name and named.is_file():
        return read_config(named)
    if path := file_named(folder, CONFIG_FILE):
        return read_config(path)
    if not options.defaults.completes_configs:
        raise bad_setup(f"{folder} has no {CONFIG_FILE}, which --strict-model-config=true needs")
    return new_config(), ConfigSource(f"the config completed for {folder}")


def override_from(
    name: str, config: str, files: Mapping[str, bytes], options: RepositoryOptions
) -> Override | None:
    if not files:
        return Override(config) if config else None
    if not options.allow_model_upload:
        message = "files in a load call may hold code, so they need --allow_model_upload"
        raise ServingError(Cause.FORBIDDEN, message)
    if not config:
        raise invalid("a load call that has files needs the config parameter too")
    upload = Upload()
    for place, content in files.items():
        try:
            check_is_inside((), place)
            path = Path(upload.name, name, os.path.normpath(place))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except (ConfigError, OSError, ValueError) as error:
            upload.cleanup()
            why = getattr(error, "strerror", None) or error
            raise invalid(f"cannot store the file {quoted(place)}: {why}") from None
    return Override(config, upload)
