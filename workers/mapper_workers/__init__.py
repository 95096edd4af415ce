"""Run a task in a disposable process and report how it ended.

    caller                              template                    worker
    LocalExecutor --launch request-->   imports, then forks  ---->  child.serve
         ^------------- pid, exit status ------'                       |
         '------------- private socket, output pipes, shared cell -----'

This package knows nothing of Arrow or datasets, and never imports `mapper`.
"""
