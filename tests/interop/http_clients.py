"""The HTTP clients of tritonclient and kserve, unchanged. Runs in an environment of their own.

Usage: http_clients.py CLIENT URL IMAGE [TEXT_MODEL TEXT...]. Prints what it was told, as JSON: for
each model, the outputs for each way of sending its inputs.
"""

import asyncio
import base64
import json
import sys
from pathlib import Path

import numpy as np

CLIENT, URL, IMAGE, *TEXT = sys.argv[1:]
FILE = Path(IMAGE).read_bytes()
FILES = np.array([FILE] * 2, object)
BASE64 = np.array([base64.b64encode(FILE).decode()] * 2, object)
ROWS = np.array([[2, 39.1, 18.7, 181, 3750, 1, 2007], [0, 50, 15, 225, 5700, 1, 2008]], np.float32)
# The model, the datatype, the array, and whether it is sent as binary data.
CASES = [("penguins", "FP32", ROWS, binary) for binary in (True, False)]
CASES += [("fashion", "BYTES", FILES, True), ("fashion", "BYTES", BASE64, False)]
if TEXT:
    CASES = [(TEXT[0], "BYTES", np.array(TEXT[1:], object), binary) for binary in (True, False)]
MODEL = CASES[0][0]


def plain(array):
    if array.dtype != object:
        return array.tolist()
    texts = [one.decode() if isinstance(one, bytes) else one for one in array.flat]
    return np.array(texts, object).reshape(array.shape).tolist()


def with_tritonclient():
    import tritonclient.http as triton

    client = triton.InferenceServerClient(URL.removeprefix("http://"))
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready(MODEL)
    assert client.is_model_ready(MODEL, "1")
    assert not client.is_model_ready(MODEL, "2")
    assert not client.is_model_ready("absent")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    (described,) = client.get_model_metadata(MODEL, "1")["inputs"]
    (configured,) = client.get_model_config(MODEL)["input"]
    assert (configured["name"], configured["dims"]) == (described["name"], described["shape"])

    for model, datatype, array, binary in CASES:
        tensor = triton.InferInput("x", array.shape, datatype).set_data_from_numpy(array, binary)
        result = client.infer(model, [tensor], request_id="mine")
        response = result.get_response()
        assert (response["id"], response["model_version"]) == ("mine", "1")
        names = [output["name"] for output in response["outputs"]]
        yield model, {name: plain(result.as_numpy(name)) for name in names}

        mixed = [triton.InferRequestedOutput(name, i % 2 == 1) for i, name in enumerate(names)]
        result = client.infer(model, [tensor], "1", mixed)
        yield model, {name: plain(result.as_numpy(name)) for name in names}

    message = ""
    try:
        client.infer("absent", [tensor])
    except triton.InferenceServerException as error:
        message = error.message()
    assert message.startswith("model: got 'absent'"), message


async def with_kserve():
    import kserve
    from kserve.protocol.infer_type import RequestedOutput

    client, answers = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2", timeout=120)), []
    assert await client.is_server_live(URL)
    assert await client.is_server_ready(URL)
    assert await client.is_model_ready(URL, MODEL)
    assert not await client.is_model_ready(URL, "absent")

    async def infer(model, tensor, **more):
        request = kserve.InferRequest(model, [tensor], request_id="mine", **more)
        response = await client.infer(URL, request, model)
        assert response.id == "mine"
        answers.append((model, {one.name: plain(one.as_numpy()) for one in response.outputs}))

    for model, datatype, array, binary in CASES:
        tensor = kserve.InferInput("input-0", list(array.shape), datatype)
        tensor.set_data_from_numpy(array, binary_data=binary)
        await infer(model, tensor)
        wanted = [RequestedOutput(name, {"binary_data": True}) for name in answers[-1][1]]
        await infer(model, tensor, request_outputs=wanted)
    return answers


answers = list(with_tritonclient()) if CLIENT == "tritonclient" else asyncio.run(with_kserve())
print(json.dumps({"sent": ROWS.tolist(), "answers": answers}))
