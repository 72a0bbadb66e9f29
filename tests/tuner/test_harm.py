import random

import pytest

from deployer.routes import Outcome
from profiler.slo import Slo
from tuner.live.harm import harm

SLO = Slo.parse({"ttft_p95": "1s"})


def served(rng, count, *, ttft=0.3, tpot=0.02, errors=0.005):
    return [
        Outcome(at=n, deployment="d", failed=True)
        if rng.random() < errors
        else Outcome(
            at=n,
            deployment="d",
            ttft=ttft * rng.lognormvariate(0, 0.7),
            tpot=tpot * rng.lognormvariate(0, 0.3),
        )
        for n in range(count)
    ]


def test_a_sound_canary_outlasts_being_looked_at_again_and_again():
    alarms = 0
    for rng in map(random.Random, range(100)):
        new, old = served(rng, 300), served(rng, 900)
        alarms += any(harm(new[:n], old[: 3 * n], SLO) for n in range(10, 301, 30))
    assert alarms <= 1


@pytest.mark.parametrize(
    ("fault", "why"),
    [({"errors": 0.2}, "failed"), ({"ttft": 1.0}, "missed ttft_p95"), ({"tpot": 0.04}, "median tpot")],
)
def test_harm_is_named(fault, why):
    rng = random.Random(0)
    assert why in harm(served(rng, 60, **fault), served(rng, 200), SLO)


def test_what_the_incumbent_suffers_too_or_the_slo_allows_is_no_harm():
    rng = random.Random(0)
    assert not harm(served(rng, 200, ttft=2, errors=0.2), served(rng, 200, ttft=2, errors=0.2), SLO)
    assert not harm(served(rng, 200, ttft=0.2), served(rng, 200, ttft=0.02), SLO)
    assert not harm([], [], SLO)


def test_on_one_device_only_requests_that_ran_side_by_side_are_compared():
    def at(second, tpot):
        return Outcome(at=second, deployment="d", e2e=0.9, tpot=tpot)

    canary = [at(second, 0.08) for second in range(0, 400, 20)]
    incumbent = [at(second, 0.02 if second % 20 else 0.08) for second in range(400)]
    assert harm(canary, incumbent, SLO) and not harm(canary, incumbent, SLO, share_a_device=True)
