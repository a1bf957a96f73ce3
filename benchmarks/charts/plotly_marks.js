// The marks of each type of Plotly trace, from what plotly.js computed for it.
//
// A mark is what one series may claim: its `columns` under the chart model's names, the axis that each is `on`, and
// those that it `needs`, which a series must not leave out. Coordinates on straight axes are plotly.js's own numbers.

const isList = (value) => Array.isArray(value) || ArrayBuffer.isView(value);
const list = (value) => Array.from(value, (one) => (isList(one) ? list(one) : one));
const pluck = (rows, name) => rows.map((row) => row[name]);
const varies = (value) => isList(value) && new Set(list(value).flat().map(String)).size > 1;
const at = (object, path) => path.split(".").reduce((inner, key) => inner?.[key], object);
const TAGS = /<\/?(b|i|em|strong|sup|sub|a|span|s|u|br)(\s[^>]*)?\/?>/gi;
const shown = (text) =>
  new DOMParser().parseFromString(String(text ?? "").replace(TAGS, "").replaceAll("<", "&lt;"), "text/html").body.textContent;

const pen = document.createElement("canvas").getContext("2d");
const canonical = (color) => ((pen.fillStyle = "#010203"), (pen.fillStyle = color), pen.fillStyle);
const isClear = (color) => typeof color === "string" && /, 0\)$/.test(canonical(color));
const hex = (color) =>
  canonical(color).replace(/^rgba\((\d+), (\d+), (\d+).*/, (_, ...rgb) =>
    rgb.slice(0, 3).reduce((text, part) => text + Number(part).toString(16).padStart(2, "0"), "#"),
  );

const STYLES = {
  "marker.size": "sizes", "marker.opacity": "opacity", "marker.symbol": "shape", "marker.angle": "angle",
  "marker.line.width": "line_width", "marker.pattern.shape": "pattern", "textfont.size": "text_size", pull: "pull",
};

class Mark {
  constructor(types, columns, on = {}, more = {}) {
    Object.assign(this, { types, columns, on, needs: Object.keys(columns), ...more });
  }

  add(name, values, isNeeded = true) {
    this.columns[name] = values;
    if (isNeeded) this.needs.push(name);
    return this;
  }

  // `rows` are the places in the trace's arrays of this mark's points.
  styled(trace, layout, rows) {
    const pick = (values) => rows.map((row) => values[row]);
    for (const [path, name] of Object.entries(STYLES)) {
      if (isList(at(trace, path))) this.add(name, pick(at(trace, path)), varies(pick(at(trace, path))));
    }
    for (const path of ["marker.color", "marker.colors", "line.color", "intensity", "vertexcolor", "link.color"]) {
      const colors = at(trace, path);
      if (!isList(colors) || this.columns.colors) continue;
      if (list(colors).some((one) => typeof one === "number")) this.colored(pick(colors), at(trace, path.split(".")[0]), trace, layout);
      else this.add("hex_colors", pick(colors).map((one) => one && hex(isList(one) ? `rgb(${one})` : one)), varies(colors) && !this.hasKey);
    }
    return this;
  }

  colored(values, owner, trace, layout) {
    const scale = isList(owner) ? trace : owner;
    this.color_label = shown((layout[scale.coloraxis] ?? scale).colorbar?.title?.text);
    return values ? this.add("colors", values) : this;
  }
}

const indexes = (count) => [...Array(count).keys()];
const sides = (trace) => (trace.orientation === "h" ? ["y", "x"] : ["x", "y"]);
const orientation = (trace) => (trace.orientation === "h" ? "horizontal" : "vertical");

function withErrors(mark, trace, rows, names = { x: "x", y: "y" }) {
  for (const [axis, name] of Object.entries(names)) {
    if (!trace[`error_${axis}`]?.visible) continue;
    mark.add(`${name}_error`, rows.map((row) => [row[axis] - row[`${axis}s`], row[`${axis}h`] - row[axis]]));
  }
  return mark;
}

function isBlank(trace) {
  const mode = trace.mode ?? "";
  const hasLine = mode.includes("lines") && trace.line.width !== 0 && !isClear(trace.line.color);
  const { color, opacity, size, line } = trace.marker ?? {};
  const hasMarkers = mode.includes("markers") && opacity !== 0 && size !== 0 && (!isClear(color) || line?.width > 0);
  const hasFill = (trace.fill ?? "none") !== "none" && !isClear(trace.fillcolor);
  return !(hasLine || hasMarkers || hasFill || mode.includes("text") || trace.error_x?.visible || trace.error_y?.visible);
}

function points(trace, layout, columns, on = {}, rows = indexes(trace._length)) {
  const mode = trace.mode ?? "markers";
  const mark = new Mark([mode.includes("lines") ? "line" : "scatter"], columns, on, { isBlank: isBlank(trace) });
  if (mode.includes("text")) mark.texts = rows.map((row) => shown(isList(trace.text) ? trace.text[row] : trace.text));
  mark.isText = mode === "text";
  mark.isOutline = trace.fill === "toself";
  if (mode.includes("lines") && (trace.line.width === 0 || isClear(trace.line.color))) mark.types = ["scatter"];
  if (/^to(zero|next)/.test(trace.fill) && !isClear(trace.fillcolor)) mark.types = ["area"];
  return mark.styled(trace, layout, rows);
}

function scatter(trace, calc, layout, axes) {
  const stack = layout._scatterStackOpts?.[trace.xaxis + trace.yaxis]?.[trace.stackgroup];
  const rows = stack ? calc.filter((row) => row.i !== null && !row.gap).sort((a, b) => a.i - b.i) : calc;
  // A stack lengthens its traces with the positions of the others.
  const count = stack ? rows.length : trace._length;
  const given = (name) => list(axes[name].makeCalcdata(trace, name)).slice(0, count);
  const isArea = /^to(zero|next)/.test(trace.fill) && !isClear(trace.fillcolor);
  const isTurned = isArea && (stack ? stack.orientation === "h" : trace.fill.endsWith("x"));
  const [across, along] = isTurned ? ["y", "x"] : ["x", "y"];
  const columns = { x: given(across), y: given(along) };
  if (stack?.groupnorm) {
    const shares = columns[stack.orientation === "h" && !isTurned ? "x" : "y"];
    for (const row of rows) shares[row.i] = row.sNorm;
  }
  const mark = points(trace, layout, columns, { x: across, y: along, y2: along }, indexes(count));
  if (isArea) mark.orientation = isTurned ? "horizontal" : "vertical";
  if (stack) mark.stacked = stack.traces.length > 1;
  else if (isArea && trace.fill.startsWith("tonext") && trace._prevtrace) {
    const edge = (name) => list(axes[name].makeCalcdata(trace._prevtrace, name));
    if (String(edge(across)) === String(columns.x)) mark.add("y2", edge(along));
    else Object.assign(mark, { types: ["line", "scatter"], orientation: undefined, needs: [...mark.needs, "fill"] });
  }
  return trace.type === "scatter" ? withErrors(mark, trace, rows, { [across]: "x", [along]: "y" }) : mark;
}

function bars(trace, calc, layout, axes) {
  const [across, along] = sides(trace);
  const isWaterfall = trace.type === "waterfall";
  const sizes = calc.map((row) => (isWaterfall && !row.isSum ? row.rawS : row.s));
  const isDated = axes[along].type === "date";
  const columns = { x: calc.map((row) => row.orig_p ?? row.p), y: sizes };
  const mark = new Mark(["bar"], columns, { x: across, y: isDated ? "duration" : null, base: along });
  const bases = calc.map((row, place) => (isWaterfall ? row.v - sizes[place] : row.b));
  mark.add("base", bases, isWaterfall ? bases.some(Boolean) : trace.base !== undefined && bases.some(Boolean));
  const widths = calc.map((row) => row.w ?? calc[0].t.barwidth);
  mark.add("widths", widths, varies(widths));
  mark.middles = pluck(calc, across);
  mark.orientation = orientation(trace);
  mark.isRaised = !isWaterfall && trace.type !== "funnel" && trace.base === undefined && bases.some(Boolean);
  mark.isBlank = trace.marker?.opacity === 0 || (isClear(trace.marker?.color) && !trace.marker.line?.width);
  return withErrors(mark.styled(trace, layout, indexes(calc.length)), trace, calc, { [across]: "x", [along]: "y" });
}

function histogram(trace, calc, layout, axes) {
  const [across] = sides(trace);
  const rows = calc.filter((row) => row.s);
  const more = { orientation: orientation(trace), skipsZeros: true, isRaised: rows.some((row) => row.b) };
  if (axes[across].type.endsWith("category")) {
    return new Mark(["bar"], { x: pluck(rows, "p"), y: pluck(rows, "s") }, { x: across }, { ...more, key: "x" });
  }
  const size = layout._histogramBinOpts[trace[`_${across}bingroup`]].size;
  const mark = new Mark(["histogram"], { middles: pluck(rows, "p"), counts: pluck(rows, "s") }, {}, more);
  return typeof size === "number" ? mark.add("spans", rows.map(() => size)) : mark;
}

function distribution(trace, calc) {
  if (calc[0].t.empty) return [];
  const [across, along] = sides(trace);
  const isBox = trace.type === "box";
  const mark = new Mark([trace.type], { label: pluck(calc, "pos") }, { label: across }, { key: "label" });
  mark.orientation = orientation(trace);
  const drawn = calc.flatMap((row) => row.pts2.map((point) => ({ [across]: row.pos, [along]: point.v })));
  const dots = new Mark(["scatter", "rug"], { x: pluck(drawn, "x"), y: pluck(drawn, "y") }, { x: "x", y: "y" });
  Object.assign(dots, { needs: [along], key: "all", isBlank: isClear(trace.marker?.color) && !trace.marker.line.width });
  mark.isBlank = isClear(trace.line.color) && isClear(trace.fillcolor);
  const mode = isBox ? trace.boxpoints : trace.points;
  const statistics = (names) => Object.entries(names).forEach(([name, own]) => mark.add(name, pluck(calc, own)));
  if (isBox) {
    statistics({ q1: "q1", median: "med", q3: "q3" });
    if (trace.showwhiskers) statistics({ whisker_low: mode ? "lf" : "min", whisker_high: mode ? "uf" : "max" });
    if (trace.boxmean) statistics({ mean: "mean" });
    if (trace.notched) statistics({ notch_low: "ln", notch_high: "un" });
    if (trace.boxmean === "sd" || trace.sizemode === "sd") mark.needs.push("standard deviation");
    mark.add("outliers", calc.map((row) => (mode ? pluck(row.pts, "v").filter((v) => v < row.lf || v > row.uf) : [])));
  } else {
    mark.add("values", calc.map((row) => pluck(row.density, "t")));
    mark.add("widths", calc.map((row) => row.density.map(({ v }) => v / Math.max(...pluck(row.density, "v")))));
    if (trace.box.visible) statistics({ low: "lf", q1: "q1", median: "med", q3: "q3", high: "uf" });
    if (trace.meanline.visible) statistics({ mean: "mean" });
  }
  return mode === "all" || (mode && !isBox) ? [mark, dots] : [mark];
}

function grid(trace, [calc], layout, axes) {
  const isContour = trace.type.endsWith("contour");
  const middles = (edges) => list(edges).slice(1).map((edge, place) => (edge + edges[place]) / 2);
  const mark = new Mark([isContour ? "contour" : "heatmap"], { values: list(calc.z) }, { x: "x", y: "y", x_edges: "x", y_edges: "y" });
  for (const [name, count] of [["x", calc.z[0].length], ["y", calc.z.length]]) {
    const given = calc[`orig_${name}`] ?? calc[`${name}Center`];
    const hasCentres = trace.type === "heatmap" && !axes[name].type.endsWith("category") && given?.length === count && given.every(Number.isFinite);
    mark.add(name, isContour ? list(calc[name]) : hasCentres ? list(given) : middles(calc[name]));
    if (!isContour) mark.add(`${name}_edges`, list(calc[name]), false);
    // Bins of months are drawn as if all were as long.
    const size = layout._histogramBinOpts?.[trace[`_${name}bingroup`]]?.size;
    if (typeof size === "string") mark.on[name] = mark.on[`${name}_edges`] = "months";
  }
  for (const [column, row] of trace._emptypoints ?? []) mark.columns.values[column][row] = null;
  if (isContour && trace.contours.type === "constraint") mark.levels = [trace.contours.value].flat();
  else if (isContour) {
    const { start, end, size } = trace.contours;
    mark.levels = indexes(Math.floor((end - start) / size + 1e-6) + 1).map((step) => start + step * size);
  }
  return mark.colored(null, trace, trace, layout);
}

function slices(trace, calc, layout) {
  const rows = calc.filter((row) => !row.hidden);
  const [labels, values] = [pluck(rows, "label").map(shown), pluck(rows, "v")];
  const mark =
    trace.type === "pie"
      ? new Mark(["pie"], { labels, values, fractions: values.map((value) => value / calc[0].vTotal) }, {}, { key: "labels" })
      : new Mark(["bar"], { x: labels, y: values }, {}, { key: "x" });
  mark.hasKey = true;
  return mark.styled(trace, layout, pluck(rows, "i"));
}

function hierarchy(trace, calc, layout) {
  if (!calc[0].hierarchy) return [];
  const nodes = calc[0].hierarchy.descendants().filter((node) => !node.data.data.hasMultipleRoots);
  const rows = nodes.map((node) => node.data.data);
  const parent = nodes.map((node) => (node.parent && !node.parent.data.data.hasMultipleRoots ? node.data.data.pid : null));
  const columns = { labels: pluck(rows, "label").map(shown), values: pluck(nodes, "value"), id: pluck(rows, "id"), parent };
  return new Mark(["hierarchy"], columns, {}, { key: "id" }).styled(trace, layout, pluck(rows, "i"));
}

function sankey(trace, [calc], layout) {
  const name = (node) => shown(trace.node.label[node.pointNumber ?? node]) || String(node.pointNumber ?? node);
  const [source, target] = ["source", "target"].map((end) => pluck(calc._links, end).map(name));
  return new Mark(["flow"], { values: pluck(calc._links, "value"), source, target }).styled(trace, layout, pluck(calc._links, "pointNumber"));
}

function columnsOf(type, titles, columns) {
  const named = Object.fromEntries(columns.map((column, place) => [`column ${place + 1}`, column]));
  return new Mark([type], named, {}, { titles: titles.map(shown) });
}

function parallel(trace, _, layout) {
  const dimensions = trace.dimensions.filter((one) => one.visible).sort((a, b) => a.displayindex - b.displayindex);
  const values = dimensions.map(({ values, tickvals, categoryarray, ticktext }) => {
    const keys = list(tickvals ?? categoryarray ?? []);
    const own = list(values).slice(0, trace._length);
    return ticktext && own.every((one) => keys.includes(one)) ? own.map((one) => shown(ticktext[keys.indexOf(one)] ?? one)) : own;
  });
  const mark = columnsOf("parallel", pluck(dimensions, "label"), values).styled(trace, layout, indexes(trace._length));
  return isList(trace.counts) ? mark.add("values", list(trace.counts)) : mark;
}

function table(trace) {
  const order = list(trace.columnorder);
  const places = indexes(trace.cells.values.length).sort((a, b) => order[a] - order[b]);
  const cell = (value) => (typeof value === "string" ? shown(value) : value);
  const titles = places.map((place) => [trace.header.values[place] ?? ""].flat().join(""));
  return Object.assign(columnsOf("table", titles, places.map((place) => list(trace.cells.values[place]).map(cell))), { isLoose: true });
}

function given(trace, names) {
  const count = Math.min(...Object.values(names).map((own) => trace[own]?.length ?? 0));
  return Object.fromEntries(Object.entries(names).map(([name, own]) => [name, list(trace[own] ?? []).slice(0, count)]));
}

function cloud(type, trace, layout, more = {}) {
  const columns = given(trace, { x: "x", y: "y", z: "z", ...more });
  return new Mark([type], columns).colored(null, trace, trace, layout).styled(trace, layout, indexes(columns.x.length));
}

function surface(trace, _, layout) {
  const z = list(trace.z);
  const spread = (own, pick) => z.map((row, down) => row.map((_, across) => (isList(own?.[0]) ? own[down][across] : pick(down, across))));
  const x = spread(trace.x, (_, across) => trace.x?.[across] ?? across);
  const y = spread(trace.y, (down) => trace.y?.[down] ?? down);
  const isGrid = x.every((row) => String(row) === String(x[0])) && !y.some(varies) && !trace.surfacecolor;
  const mark = isGrid
    ? new Mark(["surface"], { x: x[0], y: pluck(y, 0), values: z })
    : new Mark(["mesh"], { x: x.flat(), y: y.flat(), z: z.flat() });
  if (!isGrid) mark.add("colors", z.flat(), false);
  return mark.colored(trace.surfacecolor && list(trace.surfacecolor).flat(), trace, trace, layout);
}

function polar(trace, calc, layout) {
  const angular = layout[trace.subplot].angularaxis;
  const radial = layout[trace.subplot].radialaxis;
  const named = (axis, value) => (axis.type === "category" ? shown(axis._categories[value]) : value);
  const isBar = trace.type === "barpolar";
  const columns = { x: calc.map((row) => named(angular, isBar ? row.p : row.theta)), y: calc.map((row) => named(radial, isBar ? row.s : row.r)) };
  const on = { x: angular.type === "category" ? null : "angle" };
  if (!isBar) return points(trace, layout, columns, on);
  const mark = new Mark(["bar"], columns, on, { isRaised: trace.base === undefined && calc.some((row) => row.b) });
  if (isList(trace.width)) mark.add("widths", list(trace.width), varies(trace.width));
  return mark.add("base", pluck(calc, "b"), trace.base !== undefined).styled(trace, layout, indexes(calc.length));
}

function onMap(trace, _, layout) {
  if (!trace.locations) return points(trace, layout, given(trace, { x: "lon", y: "lat" }));
  const mark = points(trace, layout, given(trace, { labels: "locations" }));
  return Object.assign(mark, { types: ["region"], texts: null });
}

function splom(trace, _, layout) {
  const marks = [];
  trace.dimensions.forEach((across, column) =>
    trace.dimensions.forEach((up, row) => {
      const subplot = trace._diag[column][0] + trace._diag[row][1];
      const isDrawn = row === column ? trace.diagonal.visible : row > column ? trace.showlowerhalf : trace.showupperhalf;
      if (!isDrawn || !across.visible || !up.visible) return;
      const mark = new Mark(["scatter"], { x: list(across.values), y: list(up.values) }, {}, { subplot });
      marks.push(mark.styled(trace, layout, indexes(trace._length)));
    }),
  );
  return marks;
}

function indicator(trace) {
  const mark = new Mark(["indicator"], { values: [trace.value] }).add("labels", [shown(trace.title?.text) || null], false);
  if (trace._hasDelta) mark.add("reference", [trace.delta.reference], trace._input.delta?.reference !== undefined);
  if (trace._hasGauge) {
    mark.add("low", [trace.gauge.axis.range[0]], false).add("high", [trace.gauge.axis.range[1]], false);
    if (trace.gauge.threshold.value) mark.add("threshold", [trace.gauge.threshold.value]);
  }
  return mark;
}

const candles = (trace, _, __, axes) =>
  new Mark(["candlestick"], given(trace, { open: "open", high: "high", low: "low", close: "close" }), { x: "x" })
    .add("x", list(axes.x.makeCalcdata(trace, "x")));
const regions = (trace, _, layout) =>
  new Mark(["region"], given(trace, { labels: "locations" }))
    .add("colors", list(trace.z), varies(trace.z) || trace.showscale !== false)
    .colored(null, trace, trace, layout)
    .styled(trace, layout, indexes(trace._length));
const field = (trace, _, layout) => cloud("mesh", trace, layout, { colors: "value" });

const MARKS = {
  scatter, scattergl: scatter, bar: bars, funnel: bars, waterfall: bars, histogram, box: distribution, violin: distribution,
  heatmap: grid, contour: grid, histogram2d: grid, histogram2dcontour: grid, candlestick: candles, ohlc: candles,
  pie: slices, funnelarea: slices, sunburst: hierarchy, treemap: hierarchy, icicle: hierarchy, sankey, table, indicator,
  parcoords: parallel, parcats: parallel, splom, surface, isosurface: field, volume: field,
  scatterpolar: polar, barpolar: polar, scattergeo: onMap, scattermap: onMap, choropleth: regions, choroplethmap: regions,
  scatter3d: (trace, _, layout) => points(trace, layout, given(trace, { x: "x", y: "y", z: "z" })),
  scatterternary: (trace, calc, layout) => points(trace, layout, { x: pluck(calc, "a"), y: pluck(calc, "b"), z: pluck(calc, "c") }),
  mesh3d: (trace, _, layout) => cloud("mesh", trace, layout),
  cone: (trace, _, layout) => cloud("vector", trace, layout, { u: "u", v: "v", w: "w" }),
  quiver: (trace, _, layout) => new Mark(["vector"], given(trace, { x: "x", y: "y", u: "u", v: "v" })).styled(trace, layout, indexes(trace._length)),
};
