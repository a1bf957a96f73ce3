"""The operator's hooks, which allow, deny or hold submitted code, and the approvals that a hold waits for."""
