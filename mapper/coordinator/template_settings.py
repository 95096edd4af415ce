"""How a template process starts. Apart from the backends, which take long to import."""

TASK_MODULES = (
    "mapper.compute.tasks",
    "mapper.compute.rewriting",
    "mapper.sources.fragments",
    "mapper.sources.views.columns",
)
"""What nearly every task needs. The template imports them, so that each worker does not."""
TEMPLATE_ENVIRONMENT = {
    # A thread in the template would rule out forking.
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    # One heap for Python, NumPy and Arrow: what one frees, the others use again.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}
