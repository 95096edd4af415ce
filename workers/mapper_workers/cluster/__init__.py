"""Run tasks on a Ray cluster. Ray places agents and tells of lost nodes; the rest is the local executor's.

    caller                      node
    RayExecutor --actor call--> Agent, which holds one CPU --> LocalExecutor --> template --> worker

Only a pool with `backend="ray"` imports this package's modules, and with them Ray.
"""
