"""From a call to a checked plan, the job's identity, and what can be reused. No process is started here."""
