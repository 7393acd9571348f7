from ramet.rollout.routing import Router


def test_equal_prompts_stay_together_and_loads_come_out_even():
    with Router(2).route("abacdb", [2, 3, 2, 9, 1, 3]) as shares:
        assert sorted(shares.values()) == [[0, 1, 2, 5], [3, 4]]


def test_calls_in_flight_count_as_load_and_keep_their_prompts_home():
    router = Router(2)
    with router.route("a", [10]) as first:
        with router.route("ba", [1, 1]) as second:
            assert (first, second) == ({0: [0]}, {1: [0], 0: [1]})
        with router.route("c", [1]) as third:
            assert third == {1: [0]}
    with router.route("c", [1]) as later:
        assert later == {0: [0]}


def test_a_lone_engine_gets_every_prompt_and_no_empty_call():
    with Router(1).route("aba", [1, 1, 1]) as shares, Router(1).route("", []) as none:
        assert (shares, none) == ({0: [0, 1, 2]}, {})
