"""Which rows --validation-split or a fold holds out: whole groups of copies, with each label in its share.

Groups are taken in the order of a hash of the seed and their text. So the order of the rows does not matter, and most
held-out rows stay held out when a table grows.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence

import numpy as np

from briskbert.base.randomness import Stream, generator, random_key
from briskbert.data.examples import Array
from briskbert.data.held_out import fingerprint

Strata = Sequence[Collection[Hashable]]  # each row's labels, of which it may have none or several

MANY_ROWS = 5000  # With fewer, a second training costs less than the loss of some rows would.
_LARGEST_GROUP = 0.2  # of the rows. A text that is on more of them is a topic, and not an example's own.
_FEWEST_HELD_GROUPS = 10
_MOST_BANDS = 10


def groups_of(texts: Sequence[Sequence[str]], share: float) -> Array:
    """[rows] uint64: a key that the rows share which must be on one side.

    Pairs go together if they have either text in common. Where that would leave too few groups, as when all questions
    have one of a few answers, they go by the first text, or by the second, or else by both.
    """
    if all(len(row) == 1 for row in texts):
        return np.fromiter(map(fingerprint, texts), np.uint64, len(texts))
    first, second = (
        np.array([fingerprint([row[at]] if "".join(row[at : at + 1]).strip() else row) for row in texts], np.uint64)
        for at in (0, 1)
    )
    whole = np.array([random_key(*sorted(pair)) for pair in zip(first.tolist(), second.tolist(), strict=True)], "u8")
    copies = np.unique(whole, return_counts=True)[1].max()
    fewest = min(_FEWEST_HELD_GROUPS / share, len(np.unique(first)) / 2)
    for keys, least in (_linked(first, second), fewest), (first, 2), (second, 2):
        sizes = np.unique(keys, return_counts=True)[1]
        if len(sizes) >= max(2, least) and (sizes.max() < _LARGEST_GROUP * len(texts) or sizes.max() <= 3 * copies):
            return keys
    return whole


def _linked(first: Array, second: Array) -> Array:
    """For each pair, the least key among the texts that a chain of pairs joins it to."""
    from scipy.sparse import coo_array, csgraph

    keys, nodes = np.unique(np.concatenate([first, second]), return_inverse=True)
    links = coo_array((np.ones(len(first), bool), tuple(nodes.reshape(2, -1))), shape=(len(keys), len(keys)))
    components = csgraph.connected_components(links, directed=False)[1]
    return np.asarray(keys[np.unique(components, return_index=True)[1]][components[nodes[: len(first)]]])


def strata_of(labels: Array, share: float) -> Strata:
    """From classes [rows], values [rows], or each label's weight [rows, labels]. Values go by their quantiles."""
    if labels.ndim == 2:
        return [np.flatnonzero(row >= 0.5).tolist() for row in labels]
    if labels.dtype.kind == "f" and len(np.unique(labels)) > min(_MOST_BANDS, len(labels) / 4):
        bands = min(_MOST_BANDS, max(1, round(share * len(labels))))
        labels = np.quantile(labels, np.arange(1, bands) / bands).searchsorted(labels)
    return [(label,) for label in labels.tolist()]


def held_out_rows(groups: Array, strata: Strata, share: float, seed: int) -> Array:
    """[rows] bool. Each label keeps a group for training, unless nothing else could be held out.

    The rarest label is served first, as in iterative stratification (Sechidis et al., 2011).
    """
    labels_of: dict[int, list[Hashable]] = defaultdict(list)  # by group, with a label once for each of its rows
    sizes = Counter(keys := groups.tolist())
    for key, labels in zip(keys, strata, strict=True):
        labels_of[key] += set(labels) or [None]
    order = sorted(labels_of, key=lambda key: random_key(seed, Stream.SPLIT, key))
    having: dict[Hashable, list[int]] = defaultdict(list)
    for key in order:
        for label in sorted(set(labels_of[key]), key=repr):
            having[label].append(key)
    counts = Counter(label for labels in labels_of.values() for label in labels)
    rarest_first = sorted(having, key=counts.__getitem__)
    groups_left = {label: len(its) for label, its in having.items()}
    wanted = _quotas({label: counts[label] for label in rarest_first if groups_left[label] > 1}, share)
    held: set[int] = set()
    room = max(1, round(share * len(keys)))

    def take(key: int, excess: float) -> None:
        """Unless one of its labels is `excess` rows over its quota already."""
        nonlocal room
        labels = labels_of[key]
        is_spare = all(groups_left[label] > 1 and wanted[label] + excess > 0 for label in labels)
        if is_spare and key not in held and sizes[key] < 2 * room:
            held.add(key)
            room -= sizes[key]
            wanted.subtract(labels)
            for label in set(labels):
                groups_left[label] -= 1

    for label, excess in itertools.product(rarest_first, (0, math.inf)):
        for key in having[label]:
            if wanted[label] <= 0:
                break
            has_none = excess and groups_left[label] == len(having[label])
            if has_none or labels_of[key].count(label) < 2 * wanted[label]:
                take(key, excess)
    # Whole groups, and rows with several labels, may have left some of the share.
    for excess, key in itertools.product((0, 1, 2, math.inf), order):
        if room <= 0:
            break
        take(key, excess)
    if not held:
        held.add(min(order, key=lambda key: (min(groups_left[label] for label in labels_of[key]) < 2, sizes[key])))
    return np.isin(groups, np.array(list(held), np.uint64))


def shuffled_rows(rows: int, share: float, seed: int) -> Array:
    """[rows] bool: those that a run of release 0.1.0 held out."""
    return np.isin(np.arange(rows), generator(seed, Stream.SPLIT).permutation(rows)[: max(1, round(share * rows))])


def _quotas(counts: dict[Hashable, int], share: float) -> Counter[Hashable]:
    """Each label's share in whole rows. What rounding down leaves goes first to the labels that would get none."""
    quotas = Counter({label: int(share * count) for label, count in counts.items()})
    spare = round(share * sum(counts.values())) - quotas.total()
    neediest = sorted(counts, key=lambda label: (quotas[label] > 0, quotas[label] - share * counts[label]))
    quotas.update(neediest[:spare])
    return quotas


def folds_of(groups: Array, strata: Strata, count: int, seed: int) -> Array:
    """[rows]: each row's fold. The groups are sorted by their rarest label, and dealt out in turn."""
    keys, counts = groups.tolist(), Counter(label for labels in strata for label in labels)
    rarest: dict[int, tuple[float, str]] = {}
    for key, labels in zip(keys, strata, strict=True):
        rarest[key] = min([rarest.get(key, (math.inf, "")), *((counts[label], repr(label)) for label in labels)])
    order = sorted(rarest, key=lambda key: (rarest[key], random_key(seed, Stream.SPLIT, key)))
    fold = {key: place % count for place, key in enumerate(order)}
    return np.array([fold[key] for key in keys])


def spare_share(rows: int, has_target: bool) -> float:
    """What a large table holds out to calibrate its model. It is a round number, as users may have to repeat it."""
    return float(f"{min(0.1, (2000 if has_target else 500) / rows):.1g}") if rows >= MANY_ROWS else 0.0
