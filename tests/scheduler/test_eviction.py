from array import array

from ramet.scheduler.prefix_tree import PrefixTree


def cache(tree, tokens):
    tip = tree.follow(tree.hold_root(None), path := array("i", tokens))
    tree.release(tree.grow(tip, path[tip.end :], tree.allocate(len(path) - tip.end)))


def cached_length(tree, tokens):
    tip = tree.follow(tree.hold_root(None), array("i", tokens))
    tree.release(tip)
    return tip.end


def test_a_full_cache_gives_up_a_thousandth_from_the_end_of_its_oldest_branch():
    tree, oldest, newer = PrefixTree(8192, sharing=True), [1] * 4096, [2] * 4096
    for tokens in (oldest, newer, [3]):
        cache(tree, tokens)
    assert (tree.free, tree.cached) == (7, 8185)
    assert [cached_length(tree, tokens) for tokens in (oldest, newer, [3])] == [4088, 4096, 1]


def test_held_slots_stay_when_less_than_that_is_cached():
    tree = PrefixTree(8192, sharing=True)
    held = tree.allocate(8190)
    cache(tree, [1, 1])
    assert not {*tree.allocate(1)} & {*held}
    assert (tree.free, tree.cached) == (1, 0)
