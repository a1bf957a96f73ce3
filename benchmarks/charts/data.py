"""The data of the plots. This file runs as the first cell, and is also imported to state what each plot must hold."""

import numpy as np
import pandas as pd

rng = np.random.default_rng(7)

regions = ["North", "South", "East", "West"]
months = pd.date_range("2024-01-01", periods=12, freq="MS")
sales = pd.DataFrame(rng.uniform(20, 90, (12, 3)).round(1), months, ["tea", "coffee", "juice"]).rename_axis("month")
long_sales = sales.reset_index().melt("month", var_name="drink", value_name="units")
by_region = pd.DataFrame(rng.integers(10, 99, (4, 2)), regions, ["online", "shop"]).rename_axis("region")
long_regions = by_region.reset_index().melt("region", var_name="channel", value_name="orders")
online, shop = by_region.online.tolist(), by_region.shop.tolist()

people = pd.DataFrame(
    {
        "team": np.tile(["blue", "green", "red"], 40),
        "shift": np.tile(["day", "night"], 60),
        "age": rng.integers(20, 65, 120),
        "height": rng.normal(172, 9, 120).round(1),
        "pay": rng.lognormal(3.5, 0.5, 120).round(2),
    }
)
measures = people[["age", "height", "pay"]]

days = pd.bdate_range("2024-03-01", periods=250)
price = pd.Series(100 + rng.normal(size=250).cumsum(), days, name="price")
t = np.linspace(0, 10, 100)
draws = rng.normal(size=10_000)
matrix = rng.integers(0, 50, (4, 4))
