"""What the flags say about a repository."""

from dataclasses import dataclass, field
from pathlib import Path

from npu_serving.models.kinds.load_context import Defaults


@dataclass(frozen=True)
class RepositoryOptions:
    roots: tuple[Path, ...]
    defaults: Defaults = field(default_factory=Defaults)
    mode: str = "none"
    """none, explicit, poll or on_demand."""
    at_start: tuple[str, ...] = ()
    poll_seconds: float = 15.0
    exits_on_error: bool = True
    is_strictly_ready: bool = True
    config_name: str = ""
    loads_at_once: int = 4
    cache_bytes: int = 0
    request_timeout: float = 200.0
    allows_upload: bool = False
    agent_directory: Path | None = None
    key_file: Path | None = None
    private_dir: Path | None = None
