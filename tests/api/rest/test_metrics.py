import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from deployer.routes import Batch, Outcome
from store.tables import Endpoint
from tests.support.years import SPEC, add_change, add_run, over_stock
from tuner.live.summaries import summarise
from tuner.reporting.pooling import pooled_gain


def test_each_endpoint_has_its_latency_attainment_and_gain_and_nothing_that_is_unknown(api, context):
    now = time.time()
    recent = [Outcome(at=now - 5, deployment="d", ttft=n / 10, e2e=9) for n in range(1, 21)]
    earlier = [Outcome(at=now - 7200, deployment="d", ttft=99, e2e=99)] * 15
    earlier += [Outcome(at=now - 7200, deployment="d", ending="failed")] * 5
    with context.db.write() as session:
        session.add(chat := Endpoint(name="chat", spec=SPEC | {"slo": {"ttft_p95": "1.55s"}}))
        session.add_all([Endpoint(name="idle", spec=SPEC), Endpoint(name="damaged", spec={"slo": 5})])
        session.flush()
        for number, outcomes in enumerate((earlier, recent)):
            summarise(session, chat, Batch(id=str(number), endpoint="chat", outcomes=outcomes))
        winner = over_stock(1.5, max_sequences=64)
        add_change(session, add_run(session, 10, over_stock(None), winner), 11, "promoted", winner)
        add_run(session, 20, winner, over_stock(3.0, max_sequences=128))  # It waits, and does not serve.

    pooled = pooled_gain([winner.gain] * 2)
    families = text_string_to_metric_families(api.get(api.base_url.join("/metrics")).text)
    found = {
        (sample.name.removeprefix("trimtab_endpoint_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
        if sample.labels.get("endpoint") in ("chat", "idle") and sample.name != "trimtab_endpoint_up"
    }
    assert found == pytest.approx(
        {
            ("latency_seconds", "chat", "ttft", "0.5"): 1.0,
            ("latency_seconds", "chat", "ttft", "0.9"): 1.8,
            ("latency_seconds", "chat", "ttft", "0.95"): 1.9,
            ("latency_seconds", "chat", "e2e", "0.5"): 9,
            ("latency_seconds", "chat", "e2e", "0.9"): 9,
            ("slo_limit_seconds", "chat", "ttft", "0.95"): 1.55,
            ("attainment_ratio", "chat", "ttft", "0.95"): 15 / 40,
            ("requests", "chat"): 40,
            ("failed_requests", "chat"): 5,
            ("gain_ratio", "estimate", "chat"): 1.5,
            ("gain_ratio", "low", "chat"): pooled.low,
            ("gain_ratio", "high", "chat"): pooled.high,
            ("requests", "idle"): 0,
            ("failed_requests", "idle"): 0,
            ("state", "chat", "idle", "not_served"): 1,
            ("state", "idle", "idle", "not_served"): 1,
        }
    )
