"""A data source and a filter of your own. See docs/extending.md.

flame train --job.plugins examples/sums.py --training.dataset sums:1000 \\
  --training.transforms no_carry
"""

from flame import api


class Sums:
    """Every sum of two numbers below a limit. A database or an index would do as well.

    flame asks for entries by number, in its own shuffled order, from several threads. The same
    number must always give the same entry.
    """

    def __init__(self, limit):
        self.limit = limit

    def __len__(self):
        return self.limit**2

    def __getitem__(self, number):
        left, right = divmod(number, self.limit)
        return {"text": f"{left} + {right} = {left + right}", "left": left, "right": right}


@api.source("sums")
def sums(argument):
    """`argument` is what follows the colon in training.dataset."""
    return Sums(int(argument))


@api.transform("no_carry")
def no_carry(record):
    """Gets every field of a record, from any source. None drops it."""
    digits = zip(str(record["left"])[::-1], str(record["right"])[::-1], strict=False)
    if any(int(a) + int(b) > 9 for a, b in digits):
        return None
    return record
