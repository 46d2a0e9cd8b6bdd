"""Writes Paddle Serving's two folders, as `paddle_serving_client.convert` does."""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from npu_serving.core.errors import Cause, ServingError, bad_setup
from npu_serving.core.shortages import cannot_read
from npu_serving.core.spec import EngineOptions, Format, ModelFiles, ModelSpec, Signature
from npu_serving.encryption import keys, paddle_cipher
from npu_serving.formats import folder, onnx_graph, paddle_weights, program_desc, read_model
from npu_serving.formats.damage import check_is_there
from npu_serving.formats.paddle_model import read_program
from npu_serving.tools.convert import checking, serving_conf
from npu_serving.tools.convert.job import ConversionReport, ConvertJob
from npu_serving.tools.convert.staging import staged


@dataclass(frozen=True)
class StockFlags:
    """Each is named as the stock tool's flag is."""

    serving_server: str = "serving_server"
    serving_client: str = "serving_client"
    model_filename: str | None = None
    params_filename: str | None = None
    feed_alias_names: str | None = None
    fetch_alias_names: str | None = None
    encryption: bool = False


def read_source(job: ConvertJob, flags: StockFlags) -> tuple[ModelSpec, Signature]:
    """The model, and what its folders will declare. A prototxt beside it is ignored."""
    try:
        files, signature = _read_files(job.model, flags)
    except OSError as error:
        raise cannot_read(error.filename or job.model, error) from None
    aliases = (flags.feed_alias_names, flags.fetch_alias_names)
    spec = ModelSpec(job.model.absolute().name, files, signature, job.options)
    return spec, serving_conf.as_stock_declares(signature, *aliases)


def convert_to_serving(job: ConvertJob, flags: StockFlags) -> ConversionReport:
    spec, declared = read_source(job, flags)
    server, client = job.output / flags.serving_server, job.output / flags.serving_client
    is_one_folder = server.resolve() == client.resolve()
    if server.resolve() in client.resolve().parents or client.resolve() in server.resolve().parents:
        raise bad_setup(f"neither of {server} and {client} may lie inside the other")
    outputs = [server] if is_one_folder else [server, client]
    report = ConversionReport("Paddle Serving's folders", outputs)
    sources, copies = (spec.files.graph, *spec.files.weights), _copied_names(spec.files, flags)
    if flags.encryption:
        copies += paddle_cipher.ENCRYPTED_NAMES
    client_job, server_job = replace(job, output=client), replace(job, output=server)
    with staged(client_job, *sources, copies=copies if is_one_folder else ()) as for_client:
        serving_conf.write_confs(declared, for_client.path, "client")
        if is_one_folder:
            _fill_server(for_client.path, spec, declared, flags, report)
        else:
            with staged(server_job, *sources, copies=copies) as for_server:
                _fill_server(for_server.path, spec, declared, flags, report)
    report.facts["feeds"] = [each.public_name for each in declared.inputs]
    report.facts["fetches"] = [each.public_name for each in declared.outputs]
    if spec.files.format is not Format.PADDLE:
        report.notes.append("Stock clients can use it, but the stock server cannot load this form.")
    return report


def inference_model_to_serving(
    dirname: str,
    serving_server: str = "serving_server",
    serving_client: str = "serving_client",
    model_filename: str | None = None,
    params_filename: str | None = None,
    encryption: bool = False,
    key_len: int = 128,
    encrypt_conf: object = None,
    show_proto: bool = False,
    feed_alias_names: str | None = None,
    fetch_alias_names: str | None = None,
) -> tuple[list[str], list[str]]:
    """The stock function, for `npu-serving run`. Like it, this replaces an earlier result.

    With `encryption`, the key is in the file `key` of the current folder.
    """
    job = ConvertJob(Path(dirname), Path(), EngineOptions(accuracy_guard="off"), overwrite=True)
    names = (model_filename, params_filename, feed_alias_names, fetch_alias_names)
    flags = StockFlags(serving_server, serving_client, *names, encryption)
    spec, declared = read_source(job, flags)
    if encryption and spec.files.format is not Format.PADDLE:
        raise bad_setup("only a .pdmodel can be encrypted in this form; use npu-serving encrypt")
    if show_proto:
        print(serving_conf.as_text(declared))
    else:
        convert_to_serving(job, flags)
    assert spec.signature
    return [e.name for e in spec.signature.inputs], [e.name for e in spec.signature.outputs]


def _read_files(model: Path, flags: StockFlags) -> tuple[ModelFiles, Signature]:
    if flags.model_filename:
        graph = model / flags.model_filename
        form = {".json": Format.PIR, ".onnx": Format.ONNX}.get(graph.suffix, Format.PADDLE)
    else:
        form, graph = folder.find_graph(model)
    if form is Format.OM:
        raise bad_setup(f"{graph} is compiled, and only a card can read it; give its source")
    graph = graph.absolute()
    check_is_there(graph)
    if form is Format.ONNX:
        signature, weights = onnx_graph.read_graph(graph)
        return ModelFiles(form, graph, weights), signature
    program = read_program(form, graph)
    if flags.params_filename:
        weights = (graph.parent / Path(flags.params_filename).name,)
        check_is_there(weights[0])
        if program.has_only_dense_parameters:
            paddle_weights._check_whole(weights[0], len(program.parameters))
    else:
        weights = paddle_weights.find_weights(graph, program)
    return ModelFiles(form, graph, weights), program.signature


def _fill_server(
    server: Path, spec: ModelSpec, declared: Signature, flags: StockFlags, report: ConversionReport
) -> None:
    _copy_model(spec.files, server, flags, [each.name for each in declared.outputs])
    serving_conf.write_confs(declared, server, "server")
    result = read_model(server, spec.name, replace(spec.options, accuracy_inputs=None))
    if flags.encryption:
        graph, weights = (server / name for name in _copied_names(spec.files, flags))
        paddle_cipher.encrypt_in_place(graph, weights, keys.paddle_key(Path("key")))
    if spec.options.accuracy_guard == "off" or flags.encryption:
        report.notes.append(checking.UNCHECKED)
        return
    try:
        reference = checking.reference_for(spec)
    except ServingError as error:
        if spec.options.accuracy_inputs or error.cause is Cause.UNAVAILABLE:
            raise
        # The weights are a plain copy, so this is no reason to withhold them.
        report.notes.append(f"The result reads as a model, but was not run: {error}")
        return
    with checking.opened(result) as (run, _):
        report.checks = [reference.check("the result", run, "fp32")]
    checking.enforce(report.checks, spec.options)


def _copied_names(files: ModelFiles, flags: StockFlags) -> list[str]:
    """In the server's folder: the graph's, and then the weights'."""
    if files.format is Format.ONNX:
        return [os.path.relpath(path, files.graph.parent) for path in (files.graph, *files.weights)]
    if files.format is Format.PIR:
        return ["model.json", "model.pdiparams"]
    return [
        _findable(flags.model_filename, "model", "model.pdmodel"),
        _findable(flags.params_filename, "params", "params.pdiparams"),
    ]


def _copy_model(files: ModelFiles, server: Path, flags: StockFlags, fetches: list[str]) -> None:
    targets = [server / name for name in _copied_names(files, flags)]
    if files.format is Format.ONNX:
        for path, target in zip((files.graph, *files.weights), targets, strict=True):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
        return
    graph, weights = targets
    if files.format is Format.PIR:
        shutil.copyfile(files.graph, graph)
    else:
        graph.write_bytes(_fetching_in_order(files.graph, fetches))
    for path in files.weights:
        with path.open("rb") as part, weights.open("ab") as joined:
            shutil.copyfileobj(part, joined)


def _findable(given: str | None, role: str, usual: str) -> str:
    """The name that was given, if a server would know the file by it."""
    name = Path(given or usual).name
    return name if name in (role, f"__{role}__") or name.endswith(Path(usual).suffix) else usual


def _fetching_in_order(graph: Path, fetches: list[str]) -> bytes:
    """The stock server pairs fetch_var with outputs by position. Unknown fields survive this."""
    original = graph.read_bytes()
    if [each.name for each in program_desc.read_program(graph).signature.outputs] == fetches:
        return original
    program = program_desc.messages()["Program"].FromString(original)
    operators = program.blocks[0].ops
    places = [at for at, op in enumerate(operators) if op.type == "fetch"]
    for column, at in enumerate(places[: len(fetches)]):
        operators[at].inputs[0].arguments[0] = fetches[column]
        next(each for each in operators[at].attrs if each.name == "col").i = column
    for at in reversed(places[len(fetches) :]):  # One that was fetched twice.
        del operators[at]
    return bytes(program.SerializeToString())
