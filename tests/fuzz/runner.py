"""A seeded mutation fuzzer. A target is a function of a `random.Random` that raises on a finding.

``python -m tests.fuzz.runner artifact_text --seconds 600`` runs ``tests/fuzz/artifact_text.py``
under a memory cap, and ``--first SEED --cases 1`` repeats one case.
"""

import argparse
import faulthandler
import importlib
import itertools
import random
import resource
import sys
import time
from collections import Counter

CASE_SECONDS = 60


def mutate(rng, items, spare):
    """Damage a list of tokens or bytes in a few places; ``spare`` holds items to bring in."""
    items = list(items)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at = rng.randrange(len(items) + 1)
        span = slice(at, at + rng.choice([1, 1, 1, 2, 8, 64]))
        change = rng.choice(["replace"] * 4 + ["insert", "delete", "repeat", "move", "cut"])
        if change == "replace":
            items[at : at + 1] = [rng.choice(spare)]
        elif change == "insert":
            items.insert(at, rng.choice(spare))
        elif change == "repeat":
            items[span] = items[span] * rng.choice([2, 3, 100])
        elif change == "cut":
            del items[at:]
        else:
            taken = items[span]
            del items[span]
            if change == "move":
                to = rng.randrange(len(items) + 1)
                items[to:to] = taken
    return items


def run_case(case, seed):
    """The outcome that ``case`` reports for ``seed``."""
    try:
        return case(random.Random(seed))
    except BaseException as error:
        error.add_note(f"Fuzz seed {seed}")
        raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--cases", type=int)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--memory-gib", type=float, default=4)
    args = parser.parse_args()
    if sys.platform == "linux":  # macOS does not enforce this limit.
        resource.setrlimit(resource.RLIMIT_AS, (int(args.memory_gib * 2**30),) * 2)
    case = importlib.import_module(f"tests.fuzz.{args.target}").case
    faulthandler.enable()
    outcomes, slowest, deadline = Counter(), (0.0, 0), time.monotonic() + args.seconds
    for seed in itertools.islice(itertools.count(args.first), args.cases):
        faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
        start = time.process_time()
        outcomes[run_case(case, seed)] += 1
        slowest = max(slowest, (time.process_time() - start, seed))
        if time.monotonic() > deadline:
            break
    faulthandler.cancel_dump_traceback_later()
    print(f"{outcomes.total():,} cases in {time.process_time():.0f} s of CPU: {dict(outcomes)}")
    print(f"slowest: {slowest[0]:.2f} s, seed {slowest[1]}")


if __name__ == "__main__":
    main()
