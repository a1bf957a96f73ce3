assert total == 3.5  # noqa: F821
