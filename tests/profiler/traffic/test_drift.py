import random

import pytest

from profiler.traffic.drift import compare
from profiler.traffic.profile import profile_traffic
from profiler.traffic.reading import read_traffic


@pytest.fixture
def profile(tmp_path):
    def made(seed, *, prompt=500, requests=400, hours=1):
        rng, path = random.Random(seed), tmp_path / "log.csv"
        rows = (
            f"{n * hours * 3600 / requests},{round(rng.lognormvariate(0, 0.7) * prompt)},50\n"
            for n in range(requests)
        )
        path.write_text("time,input_tokens,output_tokens\n" + "".join(rows))
        return profile_traffic(read_traffic([path], time_unit="s"))

    return made


def test_the_same_traffic_does_not_drift_and_longer_prompts_do(profile):
    assert not any(compare(profile(seed), profile(seed + 100)).drifted for seed in range(10))
    assert compare(profile(0), profile(1, prompt=1000)).reasons[0].startswith("the mean prompt went from")
    assert "too few" in compare(profile(0), profile(1, prompt=5000, requests=20)).notes[0]


def test_a_rate_counts_only_over_whole_days(profile):
    assert not compare(profile(0), profile(1, requests=1600)).drifted
    assert "the rate" in compare(profile(0, hours=24), profile(1, requests=1600, hours=24)).reasons[0]
