"""One module an engine. Each has `run(workload, inputs, output)`, which returns the result's files."""
