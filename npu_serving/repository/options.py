"""Defines the options of a model repository."""

from dataclasses import dataclass, field
from pathlib import Path

from npu_serving.models.kinds.load_context import Defaults


@dataclass(frozen=True)
class RepositoryOptions:
    """Says where a repository is and how its models load. Most fields are flags of that name."""

    roots: tuple[Path, ...]
    defaults: Defaults = field(default_factory=Defaults)
    model_control_mode: str = "none"
    """none, explicit, poll or on_demand."""
    load_model: tuple[str, ...] = ()
    repository_poll_secs: float = 15.0
    exit_on_error: bool = True
    strict_readiness: bool = True
    model_config_name: str = ""
    model_load_thread_count: int = 4
    cache_bytes: int = 0
    allow_model_upload: bool = False
    repoagent_directory: Path | None = None
    model_key_file: Path | None = None
    private_dir: Path | None = None
