import pytest

from tests.support.splits import alarms, chances, outages_and_widening, scores, unlike_callers

EQUAL = {
    "errors": chances(0.95, 0.95, count=1000),
    "thumbs": chances(0.7, 0.7, share=0.5, count=1000),
    "outages": outages_and_widening,
    "callers": unlike_callers,
    "better": chances(0.6, 0.7, count=1000),
}


@pytest.mark.parametrize("case", EQUAL)
def test_a_candidate_that_is_no_worse_is_seldom_rolled_back_however_often_it_is_looked_at(case):
    assert len(alarms(EQUAL[case], 300)) <= 15


@pytest.mark.parametrize("results", [chances(0.99, 0.9), chances(0.7, 0.5), scores(-0.5)])
def test_a_worse_one_mostly_is(results):
    assert len(alarms(results, 200)) >= 170


def test_one_that_always_fails_is_found_within_ten_requests_and_not_by_one_callers_rewards():
    found = alarms(chances(1, 0), 50)
    assert len(found) == 50
    assert 5 < min(found) <= max(found) <= 10
