import gzip
import json

import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from api.rest.admission import PUSH_LIMIT
from tests.support.spans import otlp_export

PROTOBUF = {"Content-Type": "application/x-protobuf", "Content-Encoding": "gzip"}


def profile(api, stream):
    return api.post(f"streams/{stream}/traffic").json()["profile"]


def test_pushes_in_either_encoding_give_the_files_profile_and_a_retry_counts_once(api):
    export = otlp_export(range(20))
    of_file = api.post("traffic", content=json.dumps(export)).json()["profile"]
    for numbers in (range(12), range(8, 20)):
        assert api.post("streams/json/v1/traces", json=otlp_export(numbers)).json() == {}
    packed = gzip.compress(ParseDict(export, TracesData()).SerializeToString())
    assert api.post(
        "streams/proto/v1/traces", content=packed, headers=PROTOBUF | {"X-Trimtab-Record-Text": "true"}
    ).is_success
    hashed, with_text = profile(api, "json"), profile(api, "proto")
    assert (hashed["text_share"], with_text["text_share"]) == (0, 1)
    for name in (
        "requests",
        "sessions",
        "input_tokens",
        "output_tokens",
        "duration_s",
        "tools_offered_share",
    ):
        assert hashed[name] == with_text[name] == of_file[name]
    assert with_text["prefix_hit_ratio"] == of_file["prefix_hit_ratio"] > 0.4
    assert hashed["prefix_hit_ratio"] == pytest.approx(of_file["prefix_hit_ratio"], abs=0.1)


def test_a_bad_push_is_refused(api):
    route = "streams/chat/v1/traces"
    assert api.post(route, content=b"not packed", headers=PROTOBUF).status_code == 422
    assert api.post(route, content=gzip.compress(bytes(PUSH_LIMIT + 1)), headers=PROTOBUF).status_code == 413
    assert api.post(route, json={"spans": [{"startTimeUnixNano": "soon"}]}).status_code == 422
    assert api.post(route, content=b"{}").status_code == 415
    assert api.post("streams/chat/traffic").status_code == 404
