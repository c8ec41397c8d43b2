"""Text models over the Open Inference Protocol's REST form."""

import base64

import pytest

from conceptserve import Client
from servers import fetch, serving
from test_open_inference import THEIR_PYTHON, assert_both_sums_hold
from test_open_inference_rest import answers_of_real_client, outputs, request

TEXTS = ["👍🏽 Café crème, [sic]. The soup was stale.", "A tasty pasta! Attentive staff."]
PATH = "/v2/models/linear/infer"


@pytest.fixture(scope="module")
def linear(text_models):
    with serving(text_models, only=("linear",)) as server:
        yield server


@pytest.mark.skipif(not THEIR_PYTHON.exists(), reason="`make test` installs the real clients")
@pytest.mark.parametrize("theirs", ["tritonclient", "kserve"])
def test_real_clients_send_texts(linear, theirs):
    answers = answers_of_real_client(theirs, linear, __file__, "linear", *TEXTS)["answers"]
    with Client(linear.grpc) as client:
        expected = client.predict_batch("linear", TEXTS)
    assert len(answers) == 4
    for _, answer in answers:
        assert answer["label"] == [one.label for one in expected]
        assert_both_sums_hold(answer, expected)


def test_a_text_is_base64_only_if_the_request_says_so(linear):
    def terms(data, **parameters):
        return outputs(fetch(linear, PATH, request(data, "BYTES", [1], **parameters)))["term_names"]

    encoded = base64.b64encode(TEXTS[0].encode()).decode()
    assert terms([encoded], content_type="base64") == terms([{"b64": encoded}]) == terms(TEXTS[:1])
    assert terms([encoded]) != terms(TEXTS[:1])
