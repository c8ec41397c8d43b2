"""TLS, client certificates and bearer tokens."""

import pytest
import trustme
from typer.testing import CliRunner

from conceptserve import (
    Client,
    ConceptServeError,
    InvalidInputError,
    Tls,
    UnauthenticatedError,
    UnavailableError,
)
from conceptserve.cli.app import app
from servers import eventually, probe, serving

TOKEN, OTHER = "0123456789abcdef", "fedcba9876543210"


def issue(folder, name):
    """A new authority, and a certificate from it, as NAME.ca, NAME.cert and NAME.key."""
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    paths = {part: folder / f"{name}.{part}" for part in ("ca", "cert", "key")}
    authority.cert_pem.write_to_path(paths["ca"])
    certificate.cert_chain_pems[0].write_to_path(paths["cert"])
    certificate.private_key_pem.write_to_path(paths["key"])
    return paths


def gets_in(server, **options):
    with Client(server.grpc, retries=0, **options) as client:
        try:
            return bool(client.list_models())
        except (UnavailableError, UnauthenticatedError):
            return False


def test_every_call_needs_a_token(directory, tmp_path, garment):
    (tmp_path / "tokens").write_text(f"\ufeff# the shop\r\n{TOKEN} \r\n\r\n")
    calls = [
        lambda client: client.predict("fashion", garment),
        lambda client: client.predict_batch("fashion", [garment]),
        lambda client: client.list_models(),
        lambda client: client.get_model("fashion"),
        lambda client: client.get_concept("fashion", 0),
    ]
    with serving(directory, token_file=tmp_path / "tokens") as server:
        for call in calls:
            for token in (None, OTHER, TOKEN[:-1], "#"):
                with (
                    Client(server.grpc, token=token) as client,
                    pytest.raises(UnauthenticatedError),
                ):
                    call(client)
            with Client(server.grpc, token=TOKEN) as client:
                assert call(client)
        assert probe(server, "readyz") == 200


def test_tokens_change_without_a_restart(directory, tmp_path, caplog):
    tokens = tmp_path / "tokens"
    tokens.write_text(TOKEN)
    with serving(directory, token_file=tokens) as server:
        tokens.write_text(OTHER)
        eventually(lambda: gets_in(server, token=OTHER))
        assert not gets_in(server, token=TOKEN)
        tokens.unlink()
        eventually(lambda: "keeping the credentials" in caplog.text)
        assert (gets_in(server, token=OTHER), gets_in(server)) == (True, False)
        tokens.write_text("")
        eventually(lambda: not gets_in(server, token=OTHER))
        assert not gets_in(server)


def test_tls_and_a_renewed_certificate(directory, tmp_path):
    files = issue(tmp_path, "server")
    old_ca = files["ca"].rename(tmp_path / "old.ca")
    with serving(directory, tls_cert=files["cert"], tls_key=files["key"]) as server:
        assert gets_in(server, tls=Tls(ca=old_ca))
        assert not gets_in(server)
        assert not gets_in(server, tls=Tls())
        issue(tmp_path, "server")
        eventually(lambda: gets_in(server, tls=Tls(ca=files["ca"])))
        assert not gets_in(server, tls=Tls(ca=old_ca))


def test_mutual_tls_with_a_token_from_the_command_line(directory, tmp_path):
    ours, theirs, stranger = (issue(tmp_path, name) for name in ("server", "client", "stranger"))
    (tmp_path / "tokens").write_text(TOKEN)
    settings = {"tls_cert": ours["cert"], "tls_key": ours["key"], "tls_client_ca": theirs["ca"]}
    with serving(directory, token_file=tmp_path / "tokens", **settings) as server:
        assert not gets_in(server, token=TOKEN, tls=Tls(ca=ours["ca"]))
        assert not gets_in(server, token=TOKEN, tls=Tls(**stranger | {"ca": ours["ca"]}))
        flags = ["--tls-ca", ours["ca"], "--tls-cert", theirs["cert"], "--tls-key", theirs["key"]]
        flags += ["--token-file", tmp_path / "tokens", "--server", server.grpc]
        assert "penguins" in CliRunner().invoke(app, ["models", *map(str, flags)]).output


def test_credentials_that_cant_work_stop_the_server_from_starting(directory, tmp_path):
    one, two = issue(tmp_path, "one"), issue(tmp_path, "two")
    (tmp_path / "empty").touch()
    (tmp_path / "short").write_text(f"{TOKEN}\nhunter2")
    pair = {"tls_cert": one["cert"], "tls_key": one["key"]}
    for settings, message in [
        ({"tls_client_ca": one["ca"]}, "needs both --tls-cert and --tls-key"),
        (pair | {"tls_key": two["key"]}, "its own key"),
        (pair | {"tls_client_ca": tmp_path / "empty"}, "expected PEM certificates"),
        ({"token_file": tmp_path / "empty"}, "has no tokens"),
        ({"token_file": tmp_path / "short"}, "line 2: expected a token of at least 16"),
    ]:
        with (
            pytest.raises(ConceptServeError, match=message) as raised,
            serving(directory, **settings),
        ):
            pass
        assert "hunter2" not in str(raised.value)
    with pytest.raises(InvalidInputError, match="only one of cert and key"):
        Client(tls=Tls(cert=one["cert"]))
