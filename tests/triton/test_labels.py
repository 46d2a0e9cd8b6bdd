import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.triton import TRANSPORTS, Client, Repository, tensor

X = {"x": np.float32([[0, 9, 0, 0]])}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = Repository(tmp_path_factory.mktemp("labels"))
    for name, width, first_line in [("blank", 4, ""), ("title", 4, "name"), ("open", -1, "name")]:
        output = tensor("output", "y", dims=[width], more='label_filename: "names.txt"')
        graph = "(float[N, W] x) => (float[N, W] y) { y = Relu(x) }"
        models.onnx(name, graph, f"max_batch_size: 1 {output}")
        (models.root / name / "names.txt").write_text(f"{first_line}\na\nb\nc\nd\n")
    with models.serving() as server:
        yield server


def best(client, model):
    asked = [client.library.InferRequestedOutput("y", class_count=1)]
    return client.infer(model, client.inputs(X), outputs=asked).as_numpy("y").item()


def test_a_blank_first_line_shifts_no_label(server):
    assert best(Client(server, "http"), "blank") == b"9.000000:1:b"


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("model", ["title", "open"])
def test_a_title_row_fails_only_the_requests_for_classes(server, model, transport):
    client = Client(server, transport)

    with pytest.raises(InferenceServerException, match=r"names\.txt .* 5 lines, .* 4 classes"):
        best(client, model)
    assert client.run(model, X)["y"].tolist() == X["x"].tolist()


def test_a_fixed_number_of_classes_is_checked_at_load(server):
    assert "will fail: names.txt of model 'title' has 5 lines" in server.log
