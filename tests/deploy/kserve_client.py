"""Runs in the `kserve` package's own environment: calls a model, and prints what came back."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig


def request(model, rows, is_binary):
    rows = np.array(rows, np.float32)
    tensor = InferInput("x", list(rows.shape), "FP32")
    tensor.set_data_from_numpy(rows, binary_data=is_binary)
    return InferRequest(model, [tensor], request_id="from-kserve")


def told(reply):
    outputs = {each.name: each.as_numpy().tolist() for each in reply.outputs}
    return {"id": reply.id, "model": reply.model_name, "outputs": outputs}


async def over_rest(address, model, rows, key):
    url, keyed = f"http://{address}", {"authorization": f"Bearer {key}"}
    async with InferenceRESTClient(RESTConfig(protocol="v2", retries=0)) as client:
        return {
            "live": await client.is_server_live(url),
            "ready": await client.is_server_ready(url),
            "model_ready": await client.is_model_ready(url, model, dict(keyed)),
            "folder_ready": await client.is_model_ready(url, "models", dict(keyed)),
            "replies": [
                told(await client.infer(url, request(model, rows, is_binary), model, dict(keyed)))
                for is_binary in (False, True)
            ],
        }


async def over_grpc(address, model, rows, key):
    keyed = [("authorization", f"Bearer {key}")]
    async with InferenceGRPCClient(address, retries=0) as client:
        return {
            "live": await client.is_server_live(),
            "ready": await client.is_server_ready(),
            "model_ready": await client.is_model_ready(model, headers=keyed),
            "folder_ready": await client.is_model_ready("models", headers=keyed),
            "replies": [
                told(await client.infer(request(model, rows, is_binary), headers=keyed))
                for is_binary in (False, True)
            ],
        }


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    print(
        json.dumps({"rest": asyncio.run(over_rest(**job)), "grpc": asyncio.run(over_grpc(**job))})
    )
