"""Seeded random chains, checked against counts that are worked out here without the planner."""

import random
from collections import Counter
from functools import cache
from itertools import islice

import pytest
from PIL import Image

import diffusion_kit as dk
from diffusion_kit.data.order import Order

SIZES = [(4, 4), (4, 8), (8, 4), (6, 6)]


@cache
def picture(size):
    return Image.new("L", size[::-1])


def random_source(rng, **options):
    """A source, with each of its samples' size and whether they are masked."""
    sizes = rng.choices(SIZES[: rng.randint(1, 4)], k=rng.randint(1, 25))
    masked = rng.random() < 0.3
    rows = [
        {"image": picture(size)} | ({"mask": picture(size)} if masked else {}) for size in sizes
    ]
    return dk.source(rows, batch_size=rng.choice([None, None, 1, 3]), **options), sizes, masked


def epochs_of(order, count):
    batches, ends = iter(order), [order.length(n) for n in range(count + 1)]
    return [list(islice(batches, ends[n + 1] - ends[n])) for n in range(count)]


@pytest.mark.parametrize("seed", range(60))
def test_an_epoch_is_one_pass_plus_the_shares(seed):
    rng = random.Random(seed)
    repeats = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
    shares = [rng.uniform(0.02, 0.3) for _ in range(rng.randint(0, 3))]
    made = [random_source(rng, repeats=n) for n in repeats] + [
        random_source(rng, share=s) for s in shares
    ]
    data, batch_size = dk.chain(*(source for source, _, _ in made)), rng.randint(1, 6)
    epochs = epochs_of(Order(data, batch_size, seed), 6)
    passed = {
        (which, row): n for which, n in enumerate(repeats) for row in range(len(made[which][1]))
    }

    def bucket(which, row):
        source, sizes, masked = made[which]
        return sizes[row], masked, source.settings["batch_size"] or batch_size

    drawn = Counter()
    for number, epoch in enumerate(epochs, 1):
        uses = Counter(draw for batch in epoch for draw in batch)
        assert {draw: n for draw, n in uses.items() if draw[0] < len(repeats)} == passed
        assert all(
            len({bucket(*draw) for draw in batch}) == 1 and len(batch) <= bucket(*batch[0])[2]
            for batch in epoch
        )
        short = Counter(bucket(*batch[0]) for batch in epoch if len(batch) < bucket(*batch[0])[2])
        assert max(short.values(), default=0) <= 1

        drawn += uses
        for which, share in enumerate(shares, len(repeats)):
            counts = [drawn[which, row] for row in range(len(made[which][1]))]
            assert max(counts) - min(counts) <= 1
            assert sum(counts) == pytest.approx(
                number * sum(passed.values()) * share / (1 - sum(shares)), abs=0.501
            )

    assert epochs == epochs_of(Order(data, batch_size, seed), 6)


@pytest.mark.parametrize("seed", range(12))
def test_endless_mixes_keep_their_shares_and_streams_lose_nothing(seed):
    rng = random.Random(seed)
    weights = [rng.uniform(1, 4) for _ in range(rng.randint(1, 3))]
    shares, streamed = [w / sum(weights) for w in weights], [rng.random() < 0.6 for _ in weights]
    made = [
        random_source(rng, share=share, stream=stream, buffer=rng.randint(1, 30))
        for share, stream in zip(shares, streamed, strict=True)
    ]
    order = Order(dk.chain(*(source for source, _, _ in made)), 4, seed)
    draws = [draw for batch in islice(order, 1500 if any(streamed) else 6000) for draw in batch]
    for which, (_, sizes, _) in enumerate(made):
        own = [at for source, at in draws if source == which]
        assert len(own) / len(draws) == pytest.approx(shares[which], abs=0.03)
        for start in range(0, len(own) - len(sizes), len(sizes)) if streamed[which] else ():
            assert len({item.key for item in own[start : start + len(sizes)]}) == len(sizes)


@pytest.mark.parametrize("seed", range(8))
def test_ranks_deal_out_the_one_sequence(seed):
    rng = random.Random(seed)
    data = [
        random_source(rng, flip=True)[0],
        random_source(rng, share=0.4, stream=seed % 2 == 0)[0],
    ]
    world = rng.randint(2, 4)

    def keys(count, **options):
        return [
            (batch.keys, batch.pixels.shape)
            for batch in islice(dk.batches(data, 3, seed=seed, **options), count)
        ]

    alone = keys(10 * world)
    assert all(keys(10, rank=rank, world_size=world) == alone[rank::world] for rank in range(world))
