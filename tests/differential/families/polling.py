"""The poll mode: models and versions that are added, changed, broken and removed on disk."""

import tempfile
from pathlib import Path

from tests.differential.driver import Case, Difference
from tests.differential.model_states import (
    ECHO,
    ENDS,
    ON_CPU,
    POLICIES,
    VERSIONS,
    config_of,
    only_our_index_tells_more,
    state_of,
    write,
)
from tests.support.server import wait_until

FLAGS = ("--model-control-mode=poll", "--repository-poll-secs=1", "--strict-readiness=false")
_ROUNDS = 4


def generate(rng, repository, count):
    """Each round changes many models at once, since it must then wait for the servers."""
    repository.python("echo", ECHO, ENDS + ON_CPU)
    histories = {f"m{number}": () for number in range(count // _ROUNDS + 1)}
    cases = []
    for number in range(_ROUNDS):
        changes = {name: _change(rng, is_new=not number) for name in histories}
        cases.append(Case("changes", lambda peer, a=(changes, number): _apply(peer, *a)))
        for name, change in changes.items():
            histories[name] += (change,)
            facts = {"model": name, "history": histories[name]}
            how = rng.choice(["http", "grpc"])
            cases.append(Case("state", lambda peer, a=(how, name): state_of(peer, *a), facts))
    return cases[:count]


def _change(rng, is_new):
    action = (
        "add" if is_new else rng.choice(["policy", "policy", "break", "remove", *["version"] * 3])
    )
    return action, rng.choice(POLICIES), tuple(rng.sample(VERSIONS, rng.randint(1, 3)))


def _make(root, name, action, policy, versions):
    """Each change is one step of the file system, so that no poll can see half of it."""
    folder, drafts = root / name, Path(tempfile.mkdtemp(dir=root.parent))
    write(drafts, name, config_of(policy=policy) + "mine: 1" * (action == "break"), versions)
    if not folder.exists():
        (drafts / name).rename(folder)
    elif action == "remove":
        folder.rename(drafts / "removed")
    elif action == "version":
        version = folder / versions[0]
        version.rmdir() if version.exists() else version.mkdir()
    else:
        (drafts / name / "config.pbtxt").replace(folder / "config.pbtxt")


def _apply(peer, changes, number):
    """Returns what a load call gets, once the server has seen the changes."""
    for name, change in changes.items():
        _make(peer.root, name, *change)
    # The poll that finds the second of these began after the last change.
    for sign in (f"z{number}a", f"z{number}b"):
        _make(peer.root, sign, "add", "", ["1"])
        wait_until(lambda sign=sign: peer.call("http", "is_model_ready", sign).value)
    return peer.call("grpc", "load_model", "echo")


LISTED = [Difference("The index tells of every failure", only_our_index_tells_more)]
