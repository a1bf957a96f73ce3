// Draws a Plotly figure, and describes its subplots, their marks and its text. It needs plotly_marks.js.

function describeAxis(axis, layout) {
  if (!axis) return { labels: [], names: [], ticks: [] };
  const group = layout._axisMatchGroups?.find((one) => one[axis._id]) ?? {};
  const sharing = [axis, ...Object.keys(group).map((id) => layout[id.replace(/^./, "$&axis")])];
  const titles = sharing.map((one) => shown(one.title?.text)).map((text) => (text.startsWith("Click to enter") ? "" : text));
  const isAutomatic = !axis.domain && /^([xyz]|Component [ABC])$/.test(titles[0]) || /^Component [ABC]$/.test(titles[0]);
  const hasOwnTicks = axis.ticktext || axis.labelalias;
  return {
    id: axis._id, type: axis.type, domain: axis.domain, labels: isAutomatic ? [titles[0], ""] : titles[0] ? [titles[0]] : titles,
    names: (axis._categories ?? []).map((name) => shown(isList(name) ? `(${name.join(", ")})` : name)),
    ticks: hasOwnTicks ? (axis._vals ?? []).map((tick) => [axis.type === "log" ? 10 ** tick.x : tick.x, shown(tick.text)]) : [],
  };
}

function describeSubplot(id, layout, trace) {
  const [, x, y] = /^(x\d*)(y\d*)$/.exec(id) ?? [];
  const own = layout[id] ?? trace;
  const axes = x
    ? [layout[x.replace("x", "xaxis")], layout[y.replace("y", "yaxis")]]
    : /^(scene|polar|ternary)/.test(id)
      ? [own.xaxis ?? own.angularaxis ?? own.aaxis, own.yaxis ?? own.radialaxis ?? own.baxis, own.zaxis ?? own.caxis]
      : [];
  const domain = x ? { x: axes[0].domain, y: axes[1].domain } : own.domain;
  const projection = { scene: "3d", polar: "polar", ternary: "ternary", geo: "geo", map: "geo" }[id.replace(/\d+$/, "")];
  const [across, up, deep] = [0, 1, 2].map((place) => describeAxis(axes[place], layout));
  return { domain, projection, x: across, y: up, z: deep, title: shown(trace?.title?.text), marks: [] };
}

function placed(item, name, ends, layout, isAnnotation) {
  const axis = /^[xy]\d*$/.test(item[`${name}ref`]) && layout[item[`${name}ref`].replace(/^./, "$&axis")];
  const number = (value, end) =>
    axis.type === "log" && !isAnnotation ? Number(value) : axis.r2c(value) + (item[`${name}${end}shift`] ?? 0);
  return { ref: item[`${name}ref`], values: ends.map((value, end) => (axis ? number(value, end) : value)) };
}

function textsIn(root, selector) {
  const isSeen = (node) => node.checkVisibility({ visibilityProperty: true }) && !node.closest(".rangeslider-container");
  return [...root.querySelectorAll(selector)].filter(isSeen).map((node) => node.textContent.replaceAll("\u200b", ""));
}

async function describe(figure) {
  const root = document.body.appendChild(document.createElement("div"));
  for (const trace of figure.data) {
    // These are the same marks in SVG, which is there without WebGL.
    if (trace.type === "scatterpolargl") trace.type = "scatterpolar";
    if (trace.type === "scattergl" && JSON.stringify(trace).length < 1e5) trace.type = "scatter";
  }
  let failure = null;
  try {
    const patience = new Promise((resolve) => setTimeout(resolve, 1500));
    await Promise.race([Plotly.newPlot(root, figure.data, figure.layout, { displayModeBar: false }), patience]);
  } catch (error) {
    // Maps cannot be fetched or painted here, but their data and titles are ready by then.
    if (!root._fullData?.some((trace) => trace.geo || /map/.test(trace.subplot))) failure = String(error);
  }
  try {
    return JSON.stringify(failure ? { failure } : pictureOf(root, figure));
  } catch (error) {
    return JSON.stringify({ failure: error.stack });
  } finally {
    try { Plotly.purge(root); } catch { /* A map that never loaded has nothing to free. */ }
    root.remove();
  }
}

function pictureOf(root, figure) {
  const layout = root._fullLayout;
  // A subplot is listed again for each `zorder`.
  const cartesian = (layout._subplots.cartesian ?? []).filter((id) => !id.includes("z"));
  const subplots = Object.fromEntries(cartesian.map((id) => [id, describeSubplot(id, layout)]));
  const entries = [...root.querySelectorAll(".infolayer .traces")].map((node) => ({ node, trace: node.__data__[0].trace }));
  const unknown = [];
  for (const trace of root._fullData) {
    const id = trace.xaxis ? trace.xaxis + trace.yaxis : (trace.scene ?? trace.geo ?? trace.subplot ?? `trace ${trace.index}`);
    if (trace.type !== "splom" && (trace.visible || layout[id])) subplots[id] ??= describeSubplot(id, layout, trace);
    if (trace.visible !== true || trace.opacity === 0) continue;
    if (!MARKS[trace.type]) {
      unknown.push(trace.type);
      continue;
    }
    const calc = root.calcdata.find((rows) => rows[0].trace.index === trace.index);
    const axes = trace.xaxis && { x: layout[trace.xaxis.replace("x", "xaxis")], y: layout[trace.yaxis.replace("y", "yaxis")] };
    const isInGroup = (other) => other.index === trace.index || (trace.legendgroup && other.legendgroup === trace.legendgroup);
    const names = [trace._input.name, ...entries.filter((entry) => isInGroup(entry.trace) && entry.trace._input?.name).map((entry) => entry.node.textContent)];
    const isListed = entries.some((entry) => entry.trace.index === trace.index && !entry.node.__data__[0].label);
    const titles = [layout[trace.legend ?? "legend"]?.title?.text, ...root._fullData.filter(isInGroup).map((one) => one.legendgrouptitle?.text)];
    const group = [...root.querySelectorAll(".cartesianlayer g.trace, .polarlayer g.trace, .ternarylayer g.trace")].find(
      (node) => node.__data__?.[0]?.trace?.index === trace.index,
    );
    for (const mark of [MARKS[trace.type](trace, calc, layout, axes)].flat()) {
      Object.assign(mark, { trace: trace.type, names: names.map(shown), isListed, legend_titles: titles.map(shown) });
      if (group?.querySelector(".bartext, .textpoint text")) {
        const written = [...group.querySelectorAll(".bartext, .textpoint text")];
        const byPoint = new Map(written.map((node) => [node.parentNode.__data__, node.textContent.replaceAll("\u200b", "")]));
        mark.texts = calc.filter((row) => !row.gap).sort((a, b) => a.i - b.i).map((row) => byPoint.get(row) ?? null);
      }
      (subplots[mark.subplot ?? id] ??= describeSubplot(mark.subplot, layout)).marks.push(mark);
    }
  }
  const visible = (items) => (items ?? []).filter((item) => (item.visible ?? true) === true && item.opacity !== 0);
  const annotations = visible(layout.annotations).map((note) => ({
    text: shown(note.text), x: placed(note, "x", [note.x], layout, true), y: placed(note, "y", [note.y], layout, true),
  }));
  const shapes = visible([...(layout.shapes ?? []), ...(layout.selections ?? [])]).map((shape) => ({
    type: shape.type,
    ...Object.fromEntries(["x", "y"].map((name) => [name, placed(shape, name, [shape[`${name}0`], shape[`${name}1`]], layout)])),
  }));
  const scenes = (layout._subplots.gl3d ?? []).flatMap((id) => visible(layout[id].annotations).map((note) => shown(note.text)));
  const decoration = ".xtick, .ytick, [class$=tick], .rangeselector, .contourlabels, .updatemenu-container, .slider-container";
  for (const node of root.querySelectorAll(decoration)) node.remove();
  return {
    subplots, annotations, shapes, unknown,
    title: shown(figure.layout?.title?.text ?? (layout.title.text?.startsWith("Click to enter") ? "" : layout.title.text)),
    texts: [...textsIn(root, "svg text"), ...pluck(annotations, "text"), ...scenes],
    extras: [
      ...(visible(layout.images).length ? ["an image"] : []),
      ...(figure.frames?.length ? ["frames"] : []),
      ...(visible([...layout.updatemenus, ...layout.sliders]).length ? ["controls"] : []),
    ],
    hasColorBar: Boolean(root.querySelector(".colorbar")),
  };
}
