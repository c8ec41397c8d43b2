"""Writes the HTTP routes' OpenAPI document, with the proto's messages and comments as its schemas.

Usage: openapi.py DESCRIPTOR_SET OUTPUT, as `make stubs` runs it.
"""

import json
import sys
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorSet

(FILE,) = FileDescriptorSet.FromString(Path(sys.argv[1]).read_bytes()).file
COMMENTS = {
    tuple(place.path): " ".join(place.leading_comments.split())
    for place in FILE.source_code_info.location
}
MESSAGES, SERVICES, MEMBERS = 4, 6, 2  # field numbers on the paths to a comment
SCALARS = {
    Field.TYPE_DOUBLE: {"type": "number"},
    Field.TYPE_FLOAT: {"type": "number"},
    Field.TYPE_INT32: {"type": "integer"},
    Field.TYPE_UINT32: {"type": "integer", "minimum": 0, "maximum": 2**32 - 1},
    Field.TYPE_BOOL: {"type": "boolean"},
    Field.TYPE_STRING: {"type": "string"},
    Field.TYPE_BYTES: {"type": "string", "contentEncoding": "base64"},
}
WELL_KNOWN = {"Struct": {"type": "object"}, "Value": {"type": ["string", "number", "boolean"]}}
ROUTES = {
    "Predict": ("post", "/v1/models/{name}:predict"),
    "PredictBatch": ("post", "/v1/models/{name}:predictBatch"),
    "ListModels": ("get", "/v1/models"),
    "GetModel": ("get", "/v1/models/{name}"),
    "GetConcept": ("get", "/v1/models/{name}/concepts/{id}"),
    "Feedback": ("post", "/v1/models/{name}:feedback"),
}
FAILURES = {
    400: "The message names the field, what came and what was expected.",
    401: "The bearer token is missing or unknown.",
    403: "The request came from another site's page, or under an unknown Host.",
    404: "There is no such model, version, alias, concept or decision.",
    408: "The body took too long to arrive.",
    413: "The request or reply is too large, or the timeout too short, for even an idle server.",
    429: "The model is overloaded. Retry-After says when to try again.",
    500: "The server's log has the cause under the request id.",
    503: "The server is loading or stopping. Try again.",
}


def reference(name: str) -> dict:
    return {"$ref": f"#/components/schemas/{name.rpartition('.')[2]}"}


def field_schema(message, field) -> dict:
    name = field.type_name.rpartition(".")[2]
    for entry in message.nested_type:
        if entry.name == name:
            return {"type": "object", "additionalProperties": SCALARS[entry.field[1].type]}
    schema = SCALARS.get(field.type) or WELL_KNOWN.get(name) or reference(name)
    return {"type": "array", "items": schema} if field.label == Field.LABEL_REPEATED else schema


def message_schema(index: int, message) -> dict:
    properties = {
        field.json_name: field_schema(message, field)
        | {"description": COMMENTS[MESSAGES, index, MEMBERS, place]}
        for place, field in enumerate(message.field)
    }
    schema = {"type": "object", "description": COMMENTS[MESSAGES, index], "properties": properties}
    return schema | ({"dependentSchemas": rules} if (rules := oneof_rules(message)) else {})


def oneof_rules(message) -> dict:
    """For each field of a oneof, a schema that forbids the others. A oneof may be left unset."""
    members = [field for field in message.field if field.HasField("oneof_index")]
    rules = {}
    for field in members:
        others = [f.json_name for f in members if f.oneof_index == field.oneof_index and f != field]
        if others:  # an `optional` field is alone in its oneof
            rules[field.json_name] = {"not": {"anyOf": [{"required": [one]} for one in others]}}
    return rules


def parameter(place: str, name: str, schema: dict, text: str) -> dict:
    required = place == "path"
    return {"in": place, "name": name, "required": required, "schema": schema, "description": text}


def operation(index: int, method, schemas: dict) -> dict:
    (verb, path), count, text = ROUTES[method.name], SCALARS[Field.TYPE_UINT32], {"type": "string"}
    parameters = [parameter("header", "x-request-id", text, "For the logs. It comes back.")]
    if "{name}" in path:
        parameters.append(parameter("path", "name", text, "The model's name, or NAME@ALIAS."))
    if "{name}" in path and method.name != "Feedback":
        parameters.append(parameter("query", "version", count, "0 takes the default."))
    if "{id}" in path:
        parameters.append(parameter("path", "id", count, "The concept's index."))
    result = {
        "operationId": method.name,
        "description": COMMENTS[SERVICES, 0, MEMBERS, index],
        "parameters": parameters,
        "responses": {"200": as_json("The answer.", method.output_type)}
        | {str(code): {"$ref": f"#/components/responses/{code}"} for code in FAILURES},
    }
    if method.name == "Feedback":
        body = as_json("`model` may be left out.", method.input_type)
        result["requestBody"] = body | {"required": True}
    elif verb == "post":
        seconds = {"type": "number", "exclusiveMinimum": 0}
        why = "How long you will wait, so that a busy server can refuse at once."
        parameters.append(parameter("header", "x-timeout-seconds", seconds, why))
        for name, option in schemas["ExplainOptions"]["properties"].items():
            schema = {key: value for key, value in option.items() if key != "description"}
            parameters.append(parameter("query", name, schema, option["description"]))
        body = as_json("The query overrides it. `model` may be left out.", method.input_type)
        if method.name == "Predict":
            body["content"]["image/*"] = {}
        result["requestBody"] = body | {"required": True}
    return result


def as_json(description: str, message: str) -> dict:
    content = {"application/json": {"schema": reference(message)}}
    return {"description": description, "content": content}


def reachable(type_names: list[str]) -> set[str]:
    """These messages' short names, and those of the messages inside them."""
    names = {name.rpartition(".")[2] for name in type_names}
    inner = [f.type_name for one in FILE.message_type if one.name in names for f in one.field]
    return names | reachable(inner) if inner else names


def document() -> dict:
    served = [(i, one) for i, one in enumerate(FILE.service[0].method) if one.name in ROUTES]
    bodies = [one.input_type for _, one in served if ROUTES[one.name][0] == "post"]
    used = reachable([*bodies, *(one.output_type for _, one in served)])
    schemas = {
        message.name: message_schema(index, message)
        for index, message in enumerate(FILE.message_type)
        if message.name in used
    }
    failure = {
        "code": {"type": "integer", "description": "The HTTP status."},
        "status": {"type": "string", "description": "The gRPC status, such as INVALID_ARGUMENT."},
        "message": {"type": "string"},
        "requestId": {"type": "string"},
    }
    error = {"type": "object", "properties": failure, "required": list(failure)}
    schemas["Failure"] = {"type": "object", "properties": {"error": error}, "required": ["error"]}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "conceptserve",
            "version": "v1",
            "description": "Predictions with the terms that make up their logits, in protobuf's "
            "JSON form. Requests may also spell fields as the proto does, such as top_k.",
        },
        "security": [{}, {"token": []}],
        "paths": {
            ROUTES[method.name][1]: {ROUTES[method.name][0]: operation(index, method, schemas)}
            for index, method in served
        },
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "responses": {str(code): as_json(text, "Failure") for code, text in FAILURES.items()},
            "schemas": schemas,
        },
    }


Path(sys.argv[2]).write_text(json.dumps(document(), indent=1, ensure_ascii=False) + "\n", "utf-8")
