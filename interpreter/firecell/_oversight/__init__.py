"""What the operator sees of submitted code, and may stop: the audit trail, hooks, masking and tracing."""
