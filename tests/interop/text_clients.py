"""tritonclient and kserve, unchanged, against a text model. Runs in an environment of their own.

Usage: text_clients.py CLIENT ADDRESS MODEL TEXT... Prints the spans that it was told, as JSON.
"""

import asyncio
import json
import sys

import numpy as np

CLIENT, ADDRESS, MODEL, *TEXTS = sys.argv[1:]
ARRAY = np.array(TEXTS, object)


def with_tritonclient():
    import tritonclient.grpc as triton

    client = triton.InferenceServerClient(ADDRESS)
    (described,) = client.get_model_metadata(MODEL).inputs
    tensor = triton.InferInput(described.name, ARRAY.shape, described.datatype)
    return client.infer(MODEL, [tensor.set_data_from_numpy(ARRAY)]).as_numpy("term_spans").tolist()


async def with_kserve():
    import kserve

    tensor = kserve.InferInput("input-0", list(ARRAY.shape), "BYTES")
    tensor.set_data_from_numpy(ARRAY, binary_data=True)
    response = await kserve.InferenceGRPCClient(ADDRESS).infer(kserve.InferRequest(MODEL, [tensor]))
    return next(one for one in response.outputs if one.name == "term_spans").as_numpy().tolist()


print(json.dumps(with_tritonclient() if CLIENT == "tritonclient" else asyncio.run(with_kserve())))
