"""A job, from a checked call to a published result.

    options -> fingerprint -> takeover -> stages (scheduler + coordinator + ledger) -> publish

`run` strings these together.
"""
