"""conceptserve bench"""

import asyncio
import dataclasses
import json
from contextlib import ExitStack
from itertools import islice
from typing import Annotated

import typer

from conceptserve.cli import remote
from conceptserve.cli.text_options import TextColumn
from conceptserve.cli.training import AsJson, Device
from conceptserve.client.clients import DEFAULT_ADDRESS, Client
from conceptserve.errors import InvalidInputError, quoted
from conceptserve.inputs.registry import stored_examples
from conceptserve.protocol.requests import input_message
from conceptserve.results import ModelInfo
from conceptserve.v1 import prediction_pb2 as pb

_MAX_INPUTS = 256


@remote.with_connection_flags
def bench(
    connection: remote.Connection,
    model: Annotated[str, typer.Argument(help="A bundle's path, or a served model's name.")],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            help="Images, tables, texts or folders; by default the model's own exemplars."
        ),
    ] = None,
    concurrency: Annotated[
        str, typer.Option(metavar="A,B", help="The numbers of callers to try.")
    ] = "1,4,16,64",
    batch: Annotated[int, typer.Option(min=1, max=4096, help="Inputs in each call.")] = 1,
    seconds: Annotated[float, typer.Option(min=0.01, max=3600, help="Duration of each run.")] = 3,
    top_k: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Terms in each reply.")] = 5,
    workers: Annotated[int, typer.Option(min=1, help="Server processes, as for `serve`.")] = 1,
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads, as for `serve`.")] = None,
    max_batch: Annotated[
        int | None, typer.Option(min=1, help="Batch limit, as for `serve`.")
    ] = None,
    text: TextColumn = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Measure a model's throughput and latency.

    It tries several numbers of concurrent callers, and checks every reply. Given a bundle, it
    starts a server, which shares this machine's cores with the callers.

    \b
    Examples:
      conceptserve bench exported/flowers photos/ --workers 2
      conceptserve bench loans applicants.csv --batch 256 --server models.example.com:8001
    """
    from conceptserve.client.traffic import LoadGenerator
    from conceptserve.server.spawning import spawn_server

    levels = [int(n) if n.strip().isdecimal() else 0 for n in concurrency.split(",")]
    if not all(0 < level <= 10_000 for level in levels):
        raise InvalidInputError(
            f"--concurrency: got {quoted(concurrency)}; expected numbers from 1 to 10,000"
        )
    settings = {"workers": workers, "threads": threads, "max-batch": max_batch, "device": device}
    flags = [f"--{name}={value}" for name, value in settings.items() if value is not None]
    with ExitStack() as stack:
        token, tls = connection.credentials()
        server, bundle = connection.server, None
        if server is None and remote.is_path(model):
            from conceptserve.bundle.reading import open_bundle

            bundle, token, tls = open_bundle(remote.bundle_path(model)), None, None
            model, server = bundle.name, stack.enter_context(spawn_server(bundle.path, *flags)).grpc
        elif flags != ["--workers=1", "--device=auto"]:
            raise InvalidInputError(
                "--workers, --threads, --max-batch and --device are for a bundle's own server; "
                "leave them out, or give a bundle's path"
            )
        server = server or DEFAULT_ADDRESS
        with Client(server, token=token, tls=tls) as client:
            info = client.get_model(model)
            samples = _read(inputs, info, text) if inputs else _exemplars(client, info)
        if not samples and bundle:
            samples = list(map(input_message, stored_examples(bundle)))
        if not samples:
            raise InvalidInputError(f"{model!r} has no exemplars; give some inputs to send")

        generator = LoadGenerator(server, token, tls, info, samples, batch, top_k)
        if not as_json:
            source = "inputs" if inputs else "of its own examples"
            typer.echo(
                f"{info.name} version {info.version} on {info.device}: {len(samples)} {source} "
                f"in turn, {batch} a call.\n\n"
                "callers  inputs/s  median ms  95% ms  99% ms  refused  failed"
            )
        results = []
        for level in levels:
            results.append(got := asyncio.run(generator.measure(level, seconds)))
            if not as_json:
                typer.echo(
                    f"{level:7}  {got.inputs_per_second:8,.{got.inputs_per_second < 100:d}f}  "
                    f"{got.median_ms:9.2f}  {got.p95_ms:6.1f}  {got.p99_ms:6.1f}  "
                    f"{got.refused:7}  {got.failed:6}"
                )
    if as_json:
        header = {"model": info.name, "version": info.version, "device": info.device}
        sweep = [dataclasses.asdict(result) for result in results]
        typer.echo(json.dumps(header | {"batch": batch, "sweep": sweep}))
    if failure := next((result.first_failure for result in results if result.failed), ""):
        typer.echo(f"error: some calls failed; the first: {failure}", err=True)
        raise typer.Exit(1)


def _read(arguments: list[str], info: ModelInfo, text_column: str | None) -> list[pb.Input]:
    from conceptserve.cli.input_texts import reader_for

    reader, messages = reader_for(info, text_column), []
    items = (item for argument in arguments for item in reader.read(argument))
    for source, value, *_ in islice(items, _MAX_INPUTS):
        if isinstance(value, Exception):
            raise InvalidInputError(f"{source}: {value}")
        messages.append(input_message(value))
    return messages


def _exemplars(client: Client, info: ModelInfo) -> list[pb.Input]:
    ids = (concept.id for concept in info.concepts[:32])
    concepts = (client.get_concept(info.name, one, version=info.version) for one in ids)
    found = (
        one.image or one.row or one.text for concept in concepts for one in concept.exemplars[:1]
    )
    column = info.text.column if info.text else None
    return [input_message(value, column) for value in found if value]
