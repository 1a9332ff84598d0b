from tests.support.sampling import left_out, spare_cases


def test_the_cases_that_stay_meet_each_value():
    cases = [{"a": a, "b": b} for a in range(4) for b in "xyz"]
    kept = [case for place, case in enumerate(cases) if place not in spare_cases(cases)]
    assert len(kept) == 4
    assert {item for case in kept for item in case.items()} == {item for case in cases for item in case.items()}


def test_kernels_share_out_a_list_and_each_keeps_a_case():
    cases = [{"target": target, "case": case} for case in range(4) for target in "ab"] + [{"target": "c", "case": 0}]
    kept = [(*case.values(),) for place, case in enumerate(cases) if place not in left_out(cases, 2)]
    assert kept == [("a", 0), ("b", 1), ("a", 2), ("b", 3), ("c", 0)]
