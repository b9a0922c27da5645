from hypothesis import given
from hypothesis import strategies as st

from halation.data.batch import Cost
from halation.data.packing import pack


@given(st.data())
def test_every_sample_is_packed_once_within_the_budget_and_ranks_keep_in_step(data):
    ranks, each = data.draw(st.integers(1, 4)), data.draw(st.integers(1, 6))
    tokens = data.draw(st.lists(st.sampled_from([1, 30, 55, 100]), min_size=ranks * each, max_size=ranks * each))
    least, budget = data.draw(st.integers(1, each)), data.draw(st.sampled_from([None, 100, 170]))
    by_rank = pack([Cost(count, count**2) for count in tokens], ranks, least, budget)
    packs = [places for mine in by_rank for places in mine]
    assert sorted(place for places in packs for place in places) == list(range(len(tokens)))
    assert len(by_rank) == ranks and len({len(mine) for mine in by_rank}) == 1
    assert len(by_rank[0]) >= least if budget else len(by_rank[0]) == least
    assert all(places and sum(tokens[place] for place in places) <= (budget or 10**6) for places in packs)


def test_ranks_get_equal_work_and_not_equal_counts():
    assert pack([Cost(1, 1), Cost(1, 1), Cost(9, 30), Cost(1, 1)], 2, 1, None) == [[[2]], [[0, 1, 3]]]


def test_samples_of_one_cost_keep_their_order():
    assert pack([Cost(5, 5)] * 8, 2, 1, 10) == [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]
