"""Saves a model that a script holds in Paddle, as the stock `paddle_serving_client.io` does."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from npu_serving.compiler.paddle_predictor import import_paddle
from npu_serving.core.errors import bad_setup
from npu_serving.formats import folder
from npu_serving.formats.paddle_model import read_program
from npu_serving.tools.convert.as_serving import inference_model_to_serving


def save_model(
    server_model_folder: str,
    client_config_folder: str,
    feed_var_dict: Mapping[str, Any],
    fetch_var_dict: Mapping[str, Any],
    main_program: Any = None,
    encryption: bool = False,
    key_len: int = 128,
    encrypt_conf: object = None,
    model_filename: str | None = None,
    params_filename: str | None = None,
    show_proto: bool = False,
    feed_alias_names: str | None = None,
    fetch_alias_names: str | None = None,
) -> None:
    """Saves a static program. The dicts' keys become the aliases, unless others are given."""
    static = import_paddle().static
    feed_var_dict = _with_aliases(feed_var_dict, feed_alias_names)
    fetch_var_dict = _with_aliases(dict(sorted(fetch_var_dict.items())), fetch_alias_names)
    feeds, fetches = list(feed_var_dict.values()), list(fetch_var_dict.values())
    with tempfile.TemporaryDirectory(prefix="npu_serving-") as saved:
        program = main_program or static.default_main_program()
        executor = static.Executor("cpu")
        static.save_inference_model(f"{saved}/model", feeds, fetches, executor, program=program)
        graph = read_program(*folder.find_graph(Path(saved))).signature
        feed_aliases = {variable.name: alias for alias, variable in feed_var_dict.items()}
        # Saving may rename the outputs, but keeps their order.
        outputs = zip((each.name for each in graph.outputs), fetch_var_dict, strict=True)
        inference_model_to_serving(
            saved,
            server_model_folder,
            client_config_folder,
            _renamed(Path(saved, "model.pdmodel"), model_filename),
            _renamed(Path(saved, "model.pdiparams"), params_filename),
            encryption=encryption,
            key_len=key_len,
            encrypt_conf=encrypt_conf,
            show_proto=show_proto,
            feed_alias_names=",".join(feed_aliases[each.name] for each in graph.inputs),
            fetch_alias_names=",".join(alias for _, alias in sorted(outputs)),
        )


def save_dygraph_model(serving_model_folder: str, client_config_folder: str, model: Any) -> None:
    """Saves a layer whose `forward` has been through `paddle.jit.to_static`."""
    with tempfile.TemporaryDirectory(prefix="npu_serving-") as saved:
        import_paddle().jit.save(model, f"{saved}/model")
        inference_model_to_serving(saved, serving_model_folder, client_config_folder)


def _with_aliases(variables: Mapping[str, Any], given: str | None) -> Mapping[str, Any]:
    aliases = list(variables) if given is None else given.split(",")
    if not len(aliases) == len(set(aliases)) == len(variables):
        raise bad_setup(f"{given!r} must give each of {list(variables)} an alias of its own")
    return dict(zip(aliases, variables.values(), strict=True))


def _renamed(file: Path, name: str | None) -> str | None:
    """The conversion keeps the names of the files that it is given."""
    return file.rename(file.with_name(name)).name if name and file.exists() else None
