"""Kubernetes and Compose accept the manifests, and the server runs with the pod's settings."""

import json
import os
import secrets
import urllib.request

import grpc
import pytest
from programs import run

from conceptserve.v1 import prediction_pb2, prediction_pb2_grpc
from servers import serve_command
from test_deploy import DEPLOY, ROOT

BASE, GPU = DEPLOY / "kubernetes/base", DEPLOY / "kubernetes/gpu"
# Pod Security only warns about a Deployment. It refuses a Pod.
TRY_POD = ("create", "--dry-run=server", "--validate=strict", "-f-")


@pytest.mark.parametrize(("folder", "tag", "gpus"), [(BASE, "cpu", None), (GPU, "cuda", "1")])
def test_the_pod_is_admitted_at_the_restricted_level(kubectl, pod_of, folder, tag, gpus):
    pod = pod_of(folder)
    kubectl(*TRY_POD, input=json.dumps(pod))
    (container,) = pod["spec"]["containers"]
    assert container["image"] == f"conceptserve:{tag}"
    assert container["resources"]["requests"].get("nvidia.com/gpu") == gpus


@pytest.mark.parametrize(
    ("good", "bad", "complaint"),
    [
        ('"readOnlyRootFilesystem"', '"readOnlyRootFileSystem"', "unknown field"),
        ('"runAsNonRoot": true', '"runAsNonRoot": false', 'violates PodSecurity "restricted'),
    ],
)
def test_a_spoiled_pod_is_refused(kubectl, pod_of, good, bad, complaint):
    spoiled = json.dumps(pod_of(BASE)).replace(good, bad)
    refusal = kubectl(*TRY_POD, input=spoiled, check=False)
    assert refusal.returncode
    assert complaint in refusal.stderr


def test_the_objects_refer_to_each_other(kubectl, pod_of):
    def spec(kind, name="conceptserve"):
        return json.loads(kubectl("get", kind, name, "-ojson").stdout)["spec"]

    pod = pod_of(BASE)
    labels, (container,) = pod["metadata"]["labels"], pod["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert spec("service")["selector"] == spec("pdb")["selector"]["matchLabels"] == labels
    assert [ports[port["targetPort"]] for port in spec("service")["ports"]] == [8000, 8001]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert ports[container[probe]["httpGet"]["port"]] == 8002
    target = spec("hpa")["scaleTargetRef"]
    assert spec(target["kind"], target["name"])
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    assert spec("pvc", volumes["models"]["persistentVolumeClaim"]["claimName"])


def test_the_pods_settings_give_a_server_that_wants_tls_and_a_token(pod_of, tmp_path):
    (container,) = pod_of(BASE)["spec"]["containers"]
    mounts = {m["name"]: tmp_path / m["mountPath"].lstrip("/") for m in container["volumeMounts"]}
    for folder in mounts.values():
        folder.mkdir(parents=True)
    token = secrets.token_hex()
    (mounts["tokens"] / "tokens").write_text(token)
    request = "req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt -subj /CN=check"
    run("openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1", cwd=mounts["tls"])
    env = dict(os.environ)
    for variable in container["env"]:
        value = variable["value"]
        env[variable["name"]] = f"{tmp_path}{value}" if value.startswith("/") else value

    trust = grpc.ssl_channel_credentials((mounts["tls"] / "tls.crt").read_bytes())
    with (
        serve_command(ROOT / "exported/penguins", env=env) as (_, server, _),
        grpc.secure_channel(server.grpc, trust) as channel,
    ):
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            urllib.request.urlopen(server.metrics + container[probe]["httpGet"]["path"]).close()
        call = prediction_pb2_grpc.PredictionServiceStub(channel).ListModels
        request = prediction_pb2.ListModelsRequest()
        assert call(request, metadata=[("authorization", f"Bearer {token}")], timeout=10).models
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            call(request, timeout=10)


def test_compose_publishes_on_loopback_and_mounts_files_that_exist():
    config = run("docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format=json")
    for service in json.loads(config.stdout)["services"].values():
        assert {port.get("host_ip") for port in service["ports"]} == {"127.0.0.1"}
        for volume in service["volumes"]:
            assert volume["type"] == "volume" or (DEPLOY / volume["source"]).exists()
