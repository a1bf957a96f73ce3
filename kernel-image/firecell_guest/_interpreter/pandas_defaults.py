"""The defaults that pandas picks as it is imported, which happens before there is a shell for it to find."""

import sys

import pandas as pd


def set_pandas_defaults(in_jupyter: bool) -> None:
    """Set the defaults that pandas would have picked, and keep any option that was changed since."""
    # 0 fits a table to the terminal's width.
    defaults = {"display.max_columns": 20 if in_jupyter else 0, "display.encoding": "UTF-8" if in_jupyter else "utf-8"}
    options = sys.modules["pandas._config.config"]._registered_options
    for name, value in defaults.items():
        if pd.get_option(name) == options[name].defval:
            pd.set_option(name, value)
        options[name] = options[name]._replace(defval=value)
