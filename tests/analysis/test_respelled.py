"""How a call is spelled must not decide the verdict."""

from tests.analysis.respellings import all_pairs


def test_at_most_one_verdict_in_a_hundred_flips():
    # A cap for each family keeps every rare one whole, and thins out the likes of `linear`.
    pairs = list(all_pairs(most=6))
    flipped = [str(pair) for pair in pairs if pair.flips]
    assert len(pairs) >= 300
    assert len(flipped) <= len(pairs) / 100, "\n".join(flipped)
