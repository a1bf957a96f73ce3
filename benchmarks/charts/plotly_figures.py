"""Plotly figures made at random, of the kinds whose values or names are worked out in the browser."""

import numpy as np

NAMES = ["north", "east", "south", "west", "R&amp;D", "<b>sea</b>"]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def some(rng, **options):
    """Choose a value for each option, and leave out those for which it is None."""
    chosen = {name: pick(rng, *choices) for name, choices in options.items()}
    return {name: value for name, value in chosen.items() if value is not None}


def sampler(rng, kinds=("whole", "tenths", "fine", "skewed")):
    """Return a function that draws values of one kind."""
    kind, scale = pick(rng, *kinds), pick(rng, 1, 1, 100, 0.01)
    unit, reach = pick(rng, ("D", 20), ("D", 900), ("M", 40), ("Y", 30), ("m", 3000), ("s", 100))

    def draw(count=None):
        count = count or pick(rng, 1, 2, 5, 12, 41, 200, 1200)
        if kind == "dates":
            moments = np.datetime64("2021", unit) + rng.integers(reach, size=count)
            return np.datetime_as_string(moments.astype("M8[s]")).tolist()
        if kind == "names":
            return rng.choice(NAMES, count).tolist()
        values = {
            "whole": lambda: rng.integers(-3, 30, count),
            "tenths": lambda: rng.integers(0, 40, count) / 10,
            "fine": lambda: rng.normal(5, 2, count) * scale,
            "skewed": lambda: rng.lognormal(0, 1, count).round(2),
        }[kind]().tolist()
        return [None, *values[1:]] if count > 4 and rng.random() < 0.2 else values

    draw.is_plain = kind in ("whole", "tenths", "skewed")
    return draw


def histograms(rng):
    draw, (across, along) = sampler(rng, ("whole", "tenths", "fine", "skewed", "dates", "names")), pick(rng, "xy", "yx")
    data = []
    for name in NAMES[: rng.integers(1, 4)]:
        values = draw()
        trace = {"type": "histogram", "name": name, across: values, "orientation": "v" if across == "x" else "h"}
        trace |= some(
            rng, bingroup=[None, None, "g"], histnorm=[None, None, "percent", "density", "probability density"]
        )
        trace |= some(rng, **{f"nbins{across}": [None, None, 3, 20]})
        if rng.random() < 0.3:
            trace |= {
                along: rng.integers(1, 9, len(values)).tolist(),
                "histfunc": pick(rng, "sum", "avg", "min", "max"),
            }
        if rng.random() < 0.2:
            ways = some(rng, direction=[None, "decreasing"], currentbin=[None, None, "half", "exclude"])
            trace["cumulative"] = {"enabled": True, **ways}
        if draw.is_plain and rng.random() < 0.4:
            trace[f"{across}bins"] = some(rng, start=[None, 0, -0.25], end=[None, 31, 4], size=[None, 0.3, 1, 2])
        data.append(trace)
    return {"data": data, "layout": some(rng, barmode=[None, "stack", "overlay"])}


def densities(rng):
    count, kind = pick(rng, 5, 60), pick(rng, "histogram2d", "histogram2dcontour")
    trace = {name: sampler(rng, ("whole", "tenths", "fine", "dates", "names"))(count) for name in "xy"}
    trace |= some(rng, nbinsx=[None, 4], histnorm=[None, "percent", "density"], ncontours=[None, 4])
    trace |= pick(rng, {}, {"z": rng.integers(1, 9, count).tolist(), "histfunc": pick(rng, "sum", "max")})
    return {"data": [{"type": kind, **trace}], "layout": {}}


def distributions(rng):
    draw, kind, (across, along) = sampler(rng), pick(rng, "box", "violin"), pick(rng, "xy", "yx")
    is_split, data = rng.random() < 0.5, []
    for name in NAMES[: rng.integers(1, 3)]:
        values = draw()
        trace = {"type": kind, "name": name, along: values, "orientation": "v" if across == "x" else "h"}
        trace |= {across: rng.choice(NAMES[:2], len(values)).tolist()} if is_split else {}
        trace |= some(rng, quartilemethod=[None, "inclusive", "exclusive"])
        if kind == "box":
            trace |= some(rng, boxpoints=[None, False, "all"], notched=[None, True], boxmean=[None, True])
        else:
            trace |= some(rng, points=[None, False, "all"], spanmode=[None, "hard"], bandwidth=[None, None, 0.7])
            trace |= some(rng, box=[None, {"visible": True}], meanline=[None, {"visible": True}])
        data.append(trace)
    return {"data": data, "layout": {}}


def stacks(rng):
    kind, (across, along), data = pick(rng, "bar", "bar", "scatter", "waterfall", "funnel"), pick(rng, "xy", "yx"), []
    for name in NAMES[: rng.integers(1, 4)]:
        places = rng.choice(NAMES, 4, replace=kind == "bar").tolist()
        trace = {"type": kind, "name": name, across: places, "orientation": "v" if across == "x" else "h"}
        trace[along] = (rng.integers(1 if kind == "funnel" else -3, 20, 4) + 0.25).tolist()
        if kind == "scatter":
            trace |= {"stackgroup": "s", **some(rng, groupnorm=[None, None, "percent"])}
        elif kind == "waterfall":
            trace["measure"] = rng.choice(["relative", "relative", "total", "absolute"], 4).tolist()
        elif kind == "bar":
            trace |= some(rng, offsetgroup=[None, None, "o"], width=[None, None, [0.2, 0.4, 0.6, 0.8]])
            trace |= some(rng, marker=[None, None, {"color": [1, 4, 2, 3]}, {"color": ["red", "#08f", "red", "tan"]}])
            trace |= some(rng, text=[None, list("pqrs")], texttemplate=[None, None, f"%{{{along}:.1f}} kg"])
        data.append(trace)
    layout = some(rng, barmode=[None, "stack", "relative", "overlay"], legend=[None, {"title": {"text": "zone"}}])
    return {"data": data, "layout": layout | some(rng, barnorm=[None, None, "percent"])}


def wholes(rng):
    if rng.random() < 0.5:
        trace = {"type": pick(rng, "pie", "funnelarea"), "labels": rng.choice(NAMES, 7).tolist()}
        trace |= some(rng, values=[None, rng.integers(1, 30, 7).tolist()], title=[None, {"text": "share"}])
        return {"data": [trace], "layout": {}}
    parents = [pick(rng, "", "all"), *(NAMES[rng.integers(place + 1)] for place in range(3))]
    trace = {"type": pick(rng, "sunburst", "treemap", "icicle"), "labels": NAMES[:4], "parents": parents}
    trace |= pick(
        rng,
        some(rng, count=[None, "branches+leaves"]),
        {"values": rng.integers(0, 30, 4).tolist()},
        {"values": [100, 30, 9, 2], "branchvalues": "total"},
    )
    return {"data": [trace], "layout": {}}


def overlays(rng):
    """A line with notes and shapes, on an axis of any type."""
    kind = pick(rng, "linear", "log", "date", "category")
    places = {"date": ["2020-01-01", "2020-02-01", "2020-04-01"], "category": ["b", "c", "a"]}.get(kind, [1, 10, 100])
    axis = {"type": kind, "title": {"text": "when"}}
    axis |= some(rng, categoryorder=[None, "category descending"]) if kind == "category" else {}
    if rng.random() < 0.3:
        axis |= {"tickvals": places[: pick(rng, 2, 3)], "ticktext": ["1 day", "2 weeks", "3 months"]}
    start, end = pick(rng, places[:2], [0, 2], [0.5, 1.5]) if kind == "category" else places[:2]
    note = {"text": "see<br>this", "x": 1 if kind == "log" else end, "y": 4}
    shape = {"type": pick(rng, "rect", "line", "circle"), "x0": start, "x1": end, "y0": 2, "y1": 5}
    across = {"yref": pick(rng, "paper", "y domain"), "y0": 0, "y1": 1}
    shape |= pick(rng, {}, {**across, "type": "rect"}, {**across, "type": "line", "x1": start})
    trace = {"x": places, "y": [3, 6, 4], "text": list("pqr"), "mode": pick(rng, "lines", "markers+text", "text")}
    return {"data": [trace], "layout": {"xaxis": axis, "annotations": [note], "shapes": [shape]}}


KINDS = (histograms, densities, distributions, stacks, wholes, overlays)
