"""tritonclient and kserve, unchanged, against a server. Runs in an environment of their own.

Usage: real_clients.py CLIENT ADDRESS IMAGE. Prints what it was told, as JSON.
"""

import asyncio
import json
import sys
from pathlib import Path

import numpy as np

CLIENT, ADDRESS, IMAGE = sys.argv[1:]
FILES = np.array([Path(IMAGE).read_bytes()] * 2, object)
ROWS = np.array([[2, 39.1, 18.7, 181, 3750, 1, 2007], [0, 50, 15, 225, 5700, 1, 2008]], np.float32)


def plain(outputs):
    def listed(array):
        return np.char.decode(array.astype(bytes)) if array.dtype == object else array

    return {name: listed(array).tolist() for name, array in outputs.items()}


def with_tritonclient():
    import tritonclient.grpc as triton

    client = triton.InferenceServerClient(ADDRESS)

    def infer(model, name, datatype, array, **options):
        tensor = triton.InferInput(name, array.shape, datatype).set_data_from_numpy(array)
        result = client.infer(model, [tensor], request_id="mine", **options)
        response = result.get_response()
        assert (response.id, response.model_version) == ("mine", "1")
        return plain({output.name: result.as_numpy(output.name) for output in response.outputs})

    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("penguins")
    assert not client.is_model_ready("absent")
    assert client.get_server_metadata().name == "conceptserve"
    (described,) = client.get_model_metadata("penguins").inputs
    (configured,) = client.get_model_config("penguins", as_json=True)["config"]["input"]
    assert (described.name, described.datatype, described.shape) == ("features", "FP32", [-1, 7])
    assert configured == {"name": "features", "data_type": "TYPE_FP32", "dims": ["-1", "7"]}
    only = {"outputs": [triton.InferRequestedOutput("term_ids")], "parameters": {"top_k": 2}}
    assert np.shape(infer("penguins", "features", "FP32", ROWS, **only)["term_ids"]) == (2, 2)
    return infer("penguins", "features", "FP32", ROWS), infer("fashion", "image", "BYTES", FILES)


async def with_kserve():
    import kserve

    client = kserve.InferenceGRPCClient(ADDRESS)

    async def infer(model, datatype, array, binary):
        tensor = kserve.InferInput("input-0", list(array.shape), datatype)
        tensor.set_data_from_numpy(array, binary_data=binary)
        response = await client.infer(kserve.InferRequest(model, [tensor], request_id="mine"))
        assert response.id == "mine"
        return plain({output.name: output.as_numpy() for output in response.outputs})

    assert await client.is_server_live()
    assert await client.is_server_ready()
    assert await client.is_model_ready("penguins")
    return await infer("penguins", "FP32", ROWS, False), await infer(
        "fashion", "BYTES", FILES, True
    )


rows, images = with_tritonclient() if CLIENT == "tritonclient" else asyncio.run(with_kserve())
print(json.dumps({"sent": ROWS.tolist(), "penguins": rows, "fashion": images}))
