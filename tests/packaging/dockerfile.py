"""Carries out docker/Dockerfile in a chroot, for machines with no Docker engine.

It knows only the forms that the file uses, and fails on any other.
"""

import json
import os
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from tests.packaging.installing import run
from tests.support.paths import ROOT

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
_NETWORK_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "PIP_INDEX_URL")
_SETTINGS = ("CMD", "ENTRYPOINT", "EXPOSE", "HEALTHCHECK", "USER", "VOLUME", "WORKDIR")
_ENTER = 'mount --rbind /dev "$0/dev" && mount -t proc proc "$0/proc" && exec "$@"'


@dataclass
class Stage:
    root: Path
    env: dict = field(default_factory=lambda: {"PATH": _PATH})
    args: dict = field(default_factory=dict)
    settings: dict = field(default_factory=lambda: {"USER": "0:0", "WORKDIR": "/"})

    def command(self, *words, env=None):
        """What to run on this machine, for `words` to run in the stage."""
        variables = [f"{name}={value}" for name, value in (self.env | (env or {})).items()]
        return [
            *["unshare", "--mount", "sh", "-c", _ENTER, self.root],
            *["chroot", f"--userspec={self.settings['USER']}", self.root],
            *["env", "-i", f"--chdir={self.settings['WORKDIR']}", *variables, *words],
        ]

    def docker_run(self, *words):
        entrypoint, default = (json.loads(self.settings[key]) for key in ("ENTRYPOINT", "CMD"))
        return self.command(*entrypoint, *(words or default))

    def health_check(self):
        return self.command(*json.loads(self.settings["HEALTHCHECK"].partition(" CMD ")[2]))

    def words(self, text):
        return shlex.split(Template(text).substitute(self.args | self.env))

    def path(self, inside):
        return self.root / inside.lstrip("/")


def instructions():
    """Each keyword, with the rest of its line."""
    text = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", " ")
    return [line.split(maxsplit=1) for line in text.splitlines() if line and line[0] != "#"]


def build(base, folder, **build_args):
    """The last stage. Every FROM is a copy of the root file system `base`."""
    stages = {"context": Stage(_context(folder / "context"))}
    stage = Stage(folder)
    for keyword, rest in instructions():
        if keyword == "FROM":
            name = rest.partition(" AS ")[2] or "image"
            stage = stages[name] = Stage(folder / name)
            run("cp", "--archive", base, stage.root)
        elif keyword == "ARG":
            name, _, default = rest.partition("=")
            if value := build_args.get(name, default):
                stage.args[name] = value
        elif keyword == "ENV":
            stage.env |= dict(word.split("=", 1) for word in stage.words(rest))
        elif keyword == "COPY":
            _copy(stages, stage, *stage.words(rest))
        elif keyword == "RUN":
            run(*stage.command("sh", "-c", rest, env=stage.args | _network(stage)))
        else:
            assert keyword in _SETTINGS, keyword
            stage.settings[keyword] = rest
    return stage


def _context(folder):
    """What .dockerignore lets through."""
    folder.mkdir()
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    run("cp", "--archive", *(rule[1:] for rule in rules if rule[:1] == "!"), folder, cwd=ROOT)
    return folder


def _copy(stages, stage, *words):
    *option, source, target = words
    source = stages[option[0].removeprefix("--from=") if option else "context"].path(source)
    if source.is_dir():
        shutil.copytree(source, stage.path(target), symlinks=True, dirs_exist_ok=True)
    else:
        stage.path(target).parent.mkdir(exist_ok=True)
        shutil.copy(source, stage.path(target))


def _network(stage):
    """Let the stage reach the package indexes as this machine does."""
    variables = {name: os.environ[name] for name in _NETWORK_VARIABLES if name in os.environ}
    for name in ("/etc/hosts", "/etc/resolv.conf", _CERTIFICATES):
        shutil.copyfile(name, stage.path(name))
    return {**variables, "PIP_CERT": _CERTIFICATES}
