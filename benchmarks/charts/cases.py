"""Everyday plots, each with the series that it shows. Those are stated from the data, with NumPy and pandas only."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from data import (
    by_region,
    days,
    draws,
    matrix,
    measures,
    months,
    online,
    people,
    price,
    regions,
    sales,
    shop,
    t,
)

SETUP = f"""{Path(__file__).with_name("data.py").read_text()}
import altair as alt, matplotlib.pyplot as plt, plotly.express as px, plotly.graph_objects as go, seaborn as sns
plt.switch_backend("agg")
"""
DRAWN_BY_MATPLOTLIB = ("matplotlib", "pandas", "seaborn")


@dataclass
class Truth:
    """`plot` counts subplots and twins."""

    kind: str
    label: str | None = None
    plot: int = 0
    fields: dict = field(default_factory=dict)


def xy(kind):
    return lambda x, y, label=None, plot=0, **more: Truth(kind, label, plot, {"x": x, "y": y, **more})


line, scatter, bar, area = map(xy, ("line", "scatter", "bar", "area"))


def histogram(values, bins, label=None, plot=0, **options):
    counts, edges = np.histogram(values, bins, **options)
    return Truth("histogram", label, plot, {"edges": edges, "counts": counts})


def pie(labels, values):
    return Truth("pie", fields={"labels": labels, "fractions": np.divide(values, sum(values))})


def heatmap(x, y, values):
    return Truth("heatmap", fields={"x": x, "y": y, "values": np.asarray(values)})


def box(samples, label=None, method="linear"):
    boxes = []
    for name, sample in samples.items():
        q1, median, q3 = np.percentile(sample, [25, 50, 75], method=method)
        inside = [value for value in sample if q1 - 1.5 * (q3 - q1) <= value <= q3 + 1.5 * (q3 - q1)]
        outliers = sorted(value for value in sample if value not in inside)
        boxes.append([name, min(inside), q1, median, q3, max(inside), outliers])
    return Truth("box", label, fields={"boxes": boxes})


def each_drink(kind, **more):
    return [kind(months, sales[drink], drink, **more) for drink in sales]


def each_channel(**more):
    return [bar(regions, by_region[channel], channel, **more) for channel in by_region]


def pay_by_team(rows=people):
    return {name: team.pay for name, team in rows.groupby("team")}


teams, shifts = dict(list(people.groupby("team"))), dict(list(people.groupby("shift")))
older = people[people.age > 40]
team_pay = people.groupby("team").pay
height_bins = np.histogram_bin_edges(people.height, 10)
by_team = [scatter(team.age, team.pay, name) for name, team in teams.items()]
correlations = heatmap(list(measures), list(measures), measures.corr())
fit = np.polyfit(people.age, people.pay, 1)
fit_ages = np.linspace(people.age.min(), people.age.max(), 100)
sideways = {"orientation": "horizontal"}

MATPLOTLIB = {
    "plt.plot(t, np.sin(t))": [line(t, np.sin(t))],
    "plt.plot(online, marker='o'); plt.grid()": [line(range(4), online)],
    "plt.plot(t, np.sin(t), label='sin'); plt.plot(t, np.cos(t), '--', label='cos'); plt.legend()": [
        line(t, np.sin(t), "sin"),
        line(t, np.cos(t), "cos"),
    ],
    "plt.plot(regions, online)": [line(regions, online)],
    "plt.plot(days, price.values); plt.xticks(rotation=45)": [line(days, price)],
    "plt.plot(t, t**2); plt.axhline(50, color='red')": [line(t, t**2)],
    "plt.plot(t, np.sin(t)); plt.annotate('peak', (1.57, 1))": [line(t, np.sin(t))],
    "plt.semilogy([1, 10, 100])": [line([0, 1, 2], [1, 10, 100])],
    "plt.plot([1, np.nan, 3, 4])": [line(range(4), [1, None, 3, 4])],
    "plt.step(range(4), online, where='post')": [line(range(4), online, step="post")],
    "plt.scatter(people.age, people.pay, alpha=0.5)": [scatter(people.age, people.pay)],
    "for name, team in people.groupby('team'): plt.scatter(team.age, team.pay, label=name)\nplt.legend()": by_team,
    "plt.scatter(people.age, people.pay, s=people.pay, c=people.height); plt.colorbar()": [
        scatter(people.age, people.pay, sizes=people.pay, colors=people.height)
    ],
    "plt.scatter(people.age, people.pay); plt.plot([20, 65], [30, 45], 'r')": [
        scatter(people.age, people.pay),
        line([20, 65], [30, 45]),
    ],
    "plt.bar(regions, online)": [bar(regions, online, orientation="vertical")],
    "plt.bar(list('abc'), [2, 2, 2])": [bar(list("abc"), [2, 2, 2], orientation="vertical")],
    "plt.bar(['all'], [7])": [bar(["all"], [7], orientation="vertical")],
    "plt.barh(regions, online)": [bar(regions, online, **sideways)],
    "plt.bar_label(plt.bar(regions, online, color=['C0', 'C1', 'C2', 'C3']))": [bar(regions, online)],
    "plt.bar([2021, 2022, 2023, 2024], online)": [bar([2021, 2022, 2023, 2024], online)],
    "plt.bar(regions, online, log=True)": [bar(regions, online)],
    "plt.bar(regions, online, yerr=[1, 2, 3, 4], capsize=4)": [bar(regions, online, y_error=[1, 2, 3, 4])],
    "at = np.arange(4); plt.bar(at - 0.2, online, 0.4, label='online'); plt.bar(at + 0.2, shop, 0.4, label='shop')\n"
    "plt.xticks(at, regions); plt.legend()": each_channel(stacked=False),
    "plt.bar(regions, online, label='online'); plt.bar(regions, shop, bottom=online, label='shop')": each_channel(
        stacked=True
    ),
    "plt.hist(draws, bins=30)": [histogram(draws, 30)],
    "plt.hist(people.height, density=True, edgecolor='k')": [histogram(people.height, 10, density=True)],
    "for name, rows in people.groupby('shift'): plt.hist(rows.pay, 8, alpha=0.5, label=name)": [
        histogram(rows.pay, 8, name) for name, rows in shifts.items()
    ],
    "plt.pie(online, labels=regions, autopct='%1.1f%%', startangle=90)": [pie(regions, online)],
    "plt.pie(online, wedgeprops={'width': 0.4}); plt.legend(regions)": [pie(regions, online)],
    "plt.boxplot([people.age, people.pay], tick_labels=['age', 'pay'])": [box(people[["age", "pay"]])],
    "plt.boxplot([people.age, people.pay], tick_labels=['age', 'pay'], patch_artist=True)": [
        box(people[["age", "pay"]])
    ],
    "plt.fill_between(t, np.sqrt(t))": [area(t, np.sqrt(t))],
    "plt.plot(t, t); plt.fill_between(t, t - 1, t + 1, alpha=0.2)": [line(t, t), area(t, t - 1, y2=t + 1)],
    "plt.stackplot(months, sales.T, labels=sales.columns)": each_drink(area, stacked=True),
    "plt.errorbar(range(4), online, yerr=[1, 2, 3, 4], fmt='o-', capsize=3)": [
        line(range(4), online, y_error=[1, 2, 3, 4])
    ],
    "plt.imshow(matrix); plt.xticks(range(4), regions); plt.yticks(range(4), regions); plt.colorbar()": [
        heatmap(regions, regions, matrix)
    ],
    "_, (left, right) = plt.subplots(1, 2); left.plot(t, t); right.bar(regions, online)": [
        line(t, t),
        bar(regions, online, plot=1),
    ],
    "plt.bar(regions, online); plt.twinx().plot(regions, shop, 'r')": [
        bar(regions, online),
        line(regions, shop, plot=1),
    ],
    "plt.contourf(matrix)": [Truth("contour", fields={"x": range(4), "y": range(4), "values": matrix})],
}

PANDAS = {
    "price.plot()": [line(days, price, "price")],
    "price.plot(); price.rolling(20).mean().plot(label='mean')": [
        line(days, price, "price"),
        line(days, price.rolling(20).mean(), "mean"),
    ],
    "sales.plot()": each_drink(line),
    "sales.plot(subplots=True)": [line(months, sales[drink], drink, plot) for plot, drink in enumerate(sales)],
    "sales[['tea', 'juice']].plot(secondary_y='juice', mark_right=False)": [
        line(months, sales.tea, "tea"),
        line(months, sales.juice, "juice", plot=1),
    ],
    "people.groupby('age').pay.mean().plot()": [line(sorted(set(people.age)), people.groupby("age").pay.mean())],
    "by_region.plot.bar()": each_channel(stacked=False),
    "by_region.plot.barh(stacked=True)": each_channel(stacked=True, **sideways),
    "people[people.age > 40].team.value_counts().sort_index().plot(kind='bar')": [
        bar(list(teams), older.groupby("team").size())
    ],
    "pay = people.groupby('team').pay; pay.mean().plot.bar(yerr=pay.std())": [
        bar(list(teams), team_pay.mean(), y_error=team_pay.std())
    ],
    "sales.plot.area()": each_drink(area, stacked=True),
    "people.pay.plot.hist(bins=15)": [histogram(people.pay, 15)],
    "people[['age', 'pay']].hist()": [histogram(people.age, 10), histogram(people.pay, 10, plot=1)],
    "by_region.online.plot.pie(autopct='%d%%')": [pie(regions, online)],
    "measures.plot.box()": [box(measures)],
    "people.boxplot('pay', by='team')": [box(pay_by_team())],
    "people.plot.scatter('age', 'pay')": [scatter(people.age, people.pay)],
    "people.plot.scatter('age', 'pay', c='height')": [scatter(people.age, people.pay, colors=people.height)],
}

SEABORN = {
    "sns.lineplot(x=t, y=np.sin(t))": [line(t, np.sin(t))],
    "sns.lineplot(long_sales, x='month', y='units', hue='drink')": each_drink(line),
    "sns.lineplot(people, x='team', y='pay', errorbar='sd')": [
        line(list(teams), team_pay.mean()),
        area(list(teams), team_pay.mean() - team_pay.std(), y2=team_pay.mean() + team_pay.std()),
    ],
    "sns.scatterplot(people, x='age', y='pay')": [scatter(people.age, people.pay)],
    "sns.scatterplot(people, x='age', y='pay', hue='team')": by_team,
    "sns.regplot(people, x='age', y='pay', ci=None)": [
        scatter(people.age, people.pay),
        line(fit_ages, np.polyval(fit, fit_ages)),
    ],
    "sns.barplot(x=regions, y=online)": [bar(regions, online)],
    "sns.barplot(x=online, y=regions, hue=regions)": [bar(regions, online, **sideways)],
    "sns.barplot(long_regions, x='region', y='orders', hue='channel')": each_channel(),
    "sns.barplot(people, x='team', y='pay', errorbar='sd')": [
        bar(list(teams), team_pay.mean(), y_error=team_pay.std())
    ],
    "sns.countplot(people[people.age > 40], x='team', hue='shift', order=['blue', 'green', 'red'])": [
        bar(list(teams), rows.groupby("team").size(), name) for name, rows in older.groupby("shift")
    ],
    "sns.pointplot(people, x='team', y='pay', errorbar='se')": [
        line(list(teams), team_pay.mean(), y_error=team_pay.sem())
    ],
    "sns.histplot(people.pay, bins=12)": [histogram(people.pay, 12)],
    "sns.histplot(people, x='height', hue='shift', bins=10, multiple='stack')": [
        histogram(rows.height, height_bins, name) for name, rows in shifts.items()
    ],
    "sns.boxplot(people, x='team', y='pay')": [box(pay_by_team())],
    "sns.boxplot(people, x='team', y='pay', hue='shift')": [
        box(pay_by_team(rows), name) for name, rows in shifts.items()
    ],
    "sns.stripplot(people, x='team', y='pay')": [scatter(sorted(people.team), pd.concat(pay_by_team().values()))],
    "sns.heatmap(measures.corr(), annot=True)": [correlations],
    "sns.relplot(people, x='age', y='pay', col='shift')": [
        scatter(rows.age, rows.pay, plot=plot) for plot, rows in enumerate(shifts.values())
    ],
    "sns.violinplot(people, x='team', y='pay')": [Truth("violin")],
}

PLOTLY = {
    "px.line(long_sales, x='month', y='units', color='drink')": each_drink(line),
    "px.area(sales)": each_drink(area, stacked=True),
    "px.scatter(people, x='age', y='pay', color='team')": by_team,
    "px.scatter(people, x='age', y='pay', size='age', color='height')": [
        scatter(people.age, people.pay, sizes=people.age, colors=people.height)
    ],
    "px.bar(long_regions, x='region', y='orders', color='channel', barmode='group')": each_channel(stacked=False),
    "px.bar(long_regions, y='region', x='orders', color='channel')": each_channel(stacked=True, **sideways),
    "px.histogram(people, x='age', nbins=10)": [histogram(people.age, np.arange(19.5, 65, 5))],
    "px.pie(names=regions, values=online)": [pie(regions, online)],
    "px.box(people, x='team', y='pay')": [box(pay_by_team(), method="hazen")],
    "px.imshow(measures.corr())": [correlations],
    "go.Figure([go.Bar(x=regions, y=online, error_y={'array': shop}), go.Scatter(x=regions, y=shop)])": [
        bar(regions, online, y_error=shop),
        line(regions, shop),
    ],
}

ALTAIR = {
    "alt.Chart(long_sales).mark_line().encode(x='month', y='units', color='drink')": each_drink(line),
    "alt.Chart(long_sales).mark_area().encode(x='month', y='units', color='drink')": each_drink(area, stacked=True),
    "alt.Chart(people).mark_circle().encode(x='age', y='pay', color='team').interactive()": by_team,
    "alt.Chart(people).mark_bar().encode(y='team', x='mean(pay)')": [bar(list(teams), team_pay.mean(), **sideways)],
    "alt.Chart(long_regions).mark_bar().encode(alt.X('region', sort=regions), y='orders', color='channel')": (
        each_channel(stacked=True)
    ),
    "alt.Chart(people).mark_bar().encode(alt.X('age', bin=True), y='count()')": [
        histogram(people.age, np.arange(20, 66, 5))
    ],
    "alt.Chart(by_region.reset_index()).mark_arc().encode(theta='online', color='region')": [pie(regions, online)],
    "alt.Chart(people).mark_boxplot().encode(x='team', y='pay')": [box(pay_by_team())],
    "alt.Chart(people).mark_rect().encode(x='shift', y='team', color='max(pay)')": [
        heatmap(list(shifts), list(teams), people.pivot_table("pay", "team", "shift", "max"))
    ],
}

LIBRARIES = {"matplotlib": MATPLOTLIB, "pandas": PANDAS, "seaborn": SEABORN, "Plotly": PLOTLY, "Altair": ALTAIR}
