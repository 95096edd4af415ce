"""Every batch, step and shard has a cost for each column. Wide rows therefore come in larger lots."""

USUAL_COLUMNS = 1000


def scale_for(columns: int) -> float:
    """By which a limit on a lot's bytes or seconds grows, so that the number of lots does not."""
    return max(1.0, columns / USUAL_COLUMNS)
