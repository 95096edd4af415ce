"""Take a request to a published manifest: `run` takes the folder over, and `work` drives the stages.

A stage is a `scheduler`, which decides, in a `loop` with an executor and a `ledger`, which act.
"""
