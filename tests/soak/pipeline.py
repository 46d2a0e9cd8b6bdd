"""The soak's second server, since one runs either a pipeline or a repository."""

from tests.soak.models import FAULTY_CARD, HARM, SOUND_CARD
from tests.support import onnx_models
from tests.support.pipelines import write_script

_GRAPH = "(float[N, 8] x) => (float[N, 8] y) <float k = {2.0}> { y = Mul(x, k) }"
_SCRIPT = """
import json

class Add(Op):
    def init_op(self):
        with open("op.pid", "w") as file:
            file.write(str(os.getpid()))

    def preprocess(self, input_dicts, data_id, log_id):
        [request] = input_dicts.values()
        try:
            x = np.float32(json.loads(request["pipeline_in"])).reshape(json.loads(request["shape"]))
        except (KeyError, ValueError) as error:
            return None, True, 51, repr(error)
{harm}
        return dict(x=x + 3), True, None, ""

class Double(Op):
    def postprocess(self, input_dicts, fetched, data_id, log_id):
        return dict(y=json.dumps(fetched["y"].tolist())), None, ""

model = dict(model_config={model!r}, device_type=6, devices="{cards}")
ops = dict(add=dict(concurrency=2, timeout=2000), double=dict(local_service_conf=model))
last = Double("double", [Add("add", [read])], batch_size=4)
serve(last, worker_num=8, dag=dict(is_thread_op=False), op=ops)
"""


def build(folder):
    """Returns the script. One op adds 3 in Python, and the next doubles that on both cards."""
    model, cards = onnx_models.save(folder, "double", _GRAPH), f"{SOUND_CARD},{FAULTY_CARD}"
    return write_script(folder, _SCRIPT.format(harm=HARM, model=str(model), cards=cards))
