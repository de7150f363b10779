"""How a sharded optimizer's state is dealt out and copied, whichever the framework."""

import itertools
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from horovod.common.shares import bundles
from horovod.common.shares.dealing import Item, all_rows, deal, shares_of
from horovod.common.shares.parts import Part, join
from horovod.common.shares.vault import buddies

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)
shapes = st.lists(st.integers(0, 9), max_size=5).map(tuple)
members = st.integers(1, 9)


def buckets_of(is_divisible):
    return st.lists(st.lists(st.builds(Item, shapes, is_divisible), max_size=6), max_size=6)


def loads_of(deals, count):
    values, loads = shares_of(deals), [0] * count
    for member, elements in zip(values[::2], values[1::2], strict=True):
        loads[member] += elements
    return loads


@quick
@given(buckets_of(st.booleans()), members)
def test_each_row_has_one_owner(buckets, count):
    items, deals = itertools.chain(*buckets), itertools.chain(*deal(buckets, count))
    for item, its in zip(items, deals, strict=True):
        assert [row for _, rows in its.owners for row in rows] == list(all_rows(item.shape))
        assert len(dict(its.owners)) == len(its.owners) and all(rows for _, rows in its.owners)
        assert item.is_divisible or len(its.owners) == 1
        assert sum(loads_of([its], count)) == math.prod(item.shape)


@quick
@given(buckets_of(st.just(True)), members)
def test_no_member_is_more_than_a_row_above_its_share(buckets, count):
    deals = list(itertools.chain(*deal(buckets, count)))
    row = max((math.prod(it.shape) // len(all_rows(it.shape)) for it in deals), default=0)
    loads = loads_of(deals, count)
    assert max(loads) <= sum(loads) / count + row + 1


@quick
@given(shapes, members)
def test_parts_are_cut_as_libhvd_counts_and_come_together_again(shape, count):
    values = {"moment": np.arange(math.prod(shape)).reshape(shape), "step": 7}
    whole = Part("weight", shape, all_rows(shape), values)
    ((its,),) = deal([[Item(shape, True)]], count)
    parts = [bundles.unpack(bundles.pack(whole.take(rows))) for _, rows in its.owners]
    assert [x for it in parts for x in it.values["moment"].flat] == list(values["moment"].flat)
    np.testing.assert_equal(join(reversed(parts)), [whole])


@quick
@given(st.lists(st.sampled_from("abcd"), min_size=2, max_size=12))
def test_a_second_copy_is_on_another_host_if_there_is_one(hosts):
    for rank, buddy in enumerate(buddies(hosts)):
        assert buddy != rank and (hosts[buddy] != hosts[rank] or len(set(hosts)) == 1)
