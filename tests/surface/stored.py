from npu_serving.compiler import cache, examples, om_manifest
from npu_serving.encryption import archive
from npu_serving.formats import portable
from npu_serving.generation.graph import manifest as decoder_manifest
from npu_serving.settings import config_file
from npu_serving.tools.doctor import report as doctor_report
from npu_serving.tools.selftest import report as selftest_report


def versions():
    return [
        f"--config file: {config_file.FORMAT_VERSION}",
        f"encrypted model: {archive._MAGIC.decode()} {archive._VERSION}",
        f"cache entry: {cache._VERSION}",
        f"compiled model's manifest: {om_manifest.VERSION}",
        f"built decoder: {decoder_manifest.VERSION}",
        f"portable folder: {portable.VERSION}",
        f"saved answers: {examples.REFERENCES_VERSION}",
        f"selftest report: {selftest_report.VERSION}",
        f"doctor bundle: {doctor_report.FORMAT}",
    ]
