"""What the operator sees of submitted code: its admission, the audit trail, and the masking of secrets."""
