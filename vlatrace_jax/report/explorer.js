// Draws what explorer.py stores. Users' texts only ever become text nodes.
const STARTS_SHOWN = 50;
const NOT_RUN = " ";
const MAP_SIDE = 240;
const panel = document.querySelector(".panel");
const cellsByAnchor = new Map();

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child));
  return node;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return fill(node, attributes, children);
}

// `options` are pairs of a number and its text.
function choice(label, options, chosen, onChange) {
  const select = html("select", {name: label}, options.map(
    ([value, text]) => html("option", {value}, text),
  ));
  select.value = chosen;
  select.addEventListener("change", () => onChange(Number(select.value)));
  return html("label", {}, `${label} `, select);
}

function colours(outcome) {
  return `background: ${outcome.colour}; color: ${outcome.ink}`;
}

function startName([task, trial]) {
  return `task ${task}, trial ${trial}`;
}

// The grid of conditions against starts.

function drawExplorer(root, run) {
  const grid = html("div", {class: "grid"});
  const legend = html("p", {class: "legend"}, Object.values(run.outcomes).map(
    (outcome) => html("span", {},
      html("span", {class: "swatch", style: colours(outcome)}, outcome.mark),
      outcome.words),
  ));
  const pages = run.suites.flatMap((suite) => suite.starts
    .map((_, first) => ({suite, first}))
    .filter(({first}) => first % STARTS_SHOWN === 0));
  const names = pages.map(({suite, first}, number) => {
    const last = suite.starts.slice(first, first + STARTS_SHOWN).at(-1);
    const range = `${startName(suite.starts[first])} to ${startName(last)}`;
    return [number, `${suite.name}: ${range}`];
  });
  const show = (number) => drawGrid(grid, run, pages[number]);
  root.append(legend, choice("Starts", names, 0, show), grid);
  grid.addEventListener("keydown", moveFocus);
  show(0);
}

function drawGrid(grid, run, {suite, first}) {
  const starts = suite.starts.slice(first, first + STARTS_SHOWN);
  const isNewTask = (column) => starts[column][0] !== starts[column - 1]?.[0];
  const place = (column) => (isNewTask(column) ? {class: "new-task"} : {});
  const row = (name, cells) => html("div", {class: "row"},
    html("span", {}, name), html("div", {class: "cells"}, cells));
  const rows = suite.cells.map((cell) => row(cell.label, starts.map(
    (start, column) => {
      const outcome = run.outcomes[cell.outcomes[first + column]];
      if (!outcome) return html("span", place(column));
      const title = `${cell.label}, ${startName(start)}: ${outcome.words}`;
      const button = html("button", {
        ...place(column), "style": colours(outcome), "tabindex": -1,
        title, "aria-label": title, "data-column": column,
      }, outcome.mark);
      button.onclick = () => openPanel(run, suite, cell, first + column);
      return button;
    },
  )));
  const tasks = starts.map(([task], column) => html(
    "span", place(column), isNewTask(column) ? String(task) : "",
  ));
  grid.replaceChildren(row("task", tasks), ...rows);
  grid.querySelector("button")?.setAttribute("tabindex", 0);
}

// The grid is one stop of the Tab key, and the arrow keys move within it.
function moveFocus(event) {
  const buttons = [...event.currentTarget.querySelectorAll("button")];
  const isVertical = ["ArrowUp", "ArrowDown"].includes(event.key);
  const line = buttons.filter((button) => !isVertical
    || button.dataset.column === event.target.dataset.column);
  const step = {ArrowUp: -1, ArrowLeft: -1, ArrowDown: 1, ArrowRight: 1};
  const next = line[line.indexOf(event.target) + step[event.key]];
  if (!next) return;
  event.preventDefault();
  for (const button of buttons) button.tabIndex = button === next ? 0 : -1;
  next.focus();
}

// The panel with one start's two episodes.

function openPanel(run, suite, cell, start) {
  const baseline = suite.cells.find((other) => other.label === "baseline");
  const hasRun = (one) => one && one.outcomes[start] !== NOT_RUN;
  const shown = [...new Set([baseline, cell])].filter(hasRun);
  const [task, trial] = suite.starts[start];
  const details = shown.map(
    (one) => suite.episodes[`${one.digest} ${task} ${trial}`],
  );
  const bounds = boundsOf(details.map((episode) => episode?.path));
  const views = shown.map((one, place) => drawEpisode(
    run, suite, one, start, details[place], bounds,
  ));
  const close = html("button", {class: "close"}, "Close");
  close.onclick = () => panel.close();
  const focused = panel.open && document.activeElement.name;
  panel.replaceChildren();
  fill(panel, {}, [
    close,
    html("h3", {id: "panel-title"}, cell.label),
    html("p", {}, cell.summary),
    drawChoices(run, suite, cell, baseline, start),
    details.some((episode) => episode) && drawSlider(details, views),
    html("div", {class: "episodes"}, views.map((view) => view.node)),
  ]);
  if (!panel.open) panel.showModal();
  if (focused) panel.querySelector(`[name="${focused}"]`).focus();
}

function drawChoices(run, suite, cell, baseline, start) {
  const starts = [...cell.outcomes].flatMap((letter, number) => {
    if (letter === NOT_RUN) return [];
    const both = [letter, baseline?.outcomes[number]].map(
      (one) => run.outcomes[one]?.outcome,
    );
    const differs = both.includes("success") && both.includes("failure");
    const text = `${startName(suite.starts[number])}: ${both[0]}`;
    return [[number, differs ? `${text}, unlike the baseline` : text]];
  });
  const labels = suite.cells.map((other, number) => [number, other.label]);
  return html("div", {class: "choices"},
    choice("Condition", labels, suite.cells.indexOf(cell), (number) => {
      const other = suite.cells[number];
      const hasStart = other.outcomes[start] !== NOT_RUN;
      openPanel(run, suite, other, hasStart ? start : other.example);
    }),
    choice("Start", starts, start, (other) => {
      openPanel(run, suite, cell, other);
    }));
}

function drawSlider(details, views) {
  const last = Math.max(...details.map((episode) => episode?.steps ?? 0));
  const input = html("input", {type: "range", min: 0, max: last, value: last});
  const text = html("span");
  input.oninput = () => {
    text.textContent = `Step ${input.value}`;
    for (const view of views) view.showStep(Number(input.value));
  };
  input.oninput();
  return html("label", {class: "slider"}, text, input);
}

function drawEpisode(run, suite, cell, start, episode, bounds) {
  const [task, trial] = suite.starts[start];
  const outcome = run.outcomes[cell.outcomes[start]];
  const ending = episode ? `, after ${episode.steps} steps` : "";
  const title = `${cell.label}: ${outcome.words}${ending}`;
  const map = episode?.path && drawMap(episode.path, bounds, title);
  const events = episode && drawEvents(episode.events);
  const strip = episode?.images && drawStrip(episode.images, title);
  const instruction = cell.instructions[task] ?? suite.instructions[task];
  const command = `${cell.command} --task=${task} --trial=${trial}`;
  const node = html("section", {},
    html("h4", {}, title),
    instruction && html("p", {}, `Task: ${instruction}`),
    html("div", {class: "beside"}, map?.node, events?.node),
    strip?.node,
    episode?.remark && html("p", {}, episode.remark),
    !episode && html("p", {}, "This file does not hold its path."),
    cell.command && html("p", {}, "To film it: ", html("code", {}, command)));
  const parts = [map, events, strip].filter((part) => part);
  const showStep = (step) => parts.forEach((part) => part.showStep(step));
  return {node, showStep};
}

function drawEvents(events) {
  const items = events.map(([step, text]) => html("li", {}, `${step}: ${text}`));
  const showStep = (step) => items.forEach((item, number) => {
    item.className = events[number][0] > step ? "later" : "";
  });
  return {node: html("ol", {"aria-label": "Events by step"}, items), showStep};
}

function drawStrip({steps, jpeg}, title) {
  const frame = html("div");
  const src = `data:image/jpeg;base64,${jpeg}`;
  const node = html("div", {style: `max-width: ${7 * steps.length}rem`},
    html("div", {class: "strip"}, html("img", {src, alt: title}), frame),
    html("div", {class: "strip-steps"}, steps.map(
      (step) => html("span", {}, `step ${step}`),
    )));
  const showStep = (step) => {
    const current = steps.findLastIndex((shown) => shown <= step);
    frame.style.left = `${100 * current / steps.length}%`;
    frame.style.width = `${100 / steps.length}%`;
  };
  return {node, showStep};
}

// One square for both episodes, so that their maps can be compared.
function boundsOf(paths) {
  const points = paths.filter((path) => path).flatMap(
    (path) => [path.hand, ...path.things.map(([, track]) => track)].flat(),
  );
  const ranges = [0, 1].map((axis) => {
    const values = points.map((point) => point[axis]);
    return [Math.min(...values), Math.max(...values)];
  });
  const side = 1.35 * Math.max(100, ...ranges.map(([low, high]) => high - low));
  return {side, corner: ranges.map(([low, high]) => (low + high - side) / 2)};
}

// From above, with the robot at the top: x runs down, and y to the right.
function drawMap(path, {side, corner}, title) {
  const project = ([x, y]) => [y - corner[1], x - corner[0]].map(
    (offset) => offset * MAP_SIDE / side,
  );
  const tracks = [...path.things, ["hand", path.hand]].map(([name, points]) => {
    const isHand = points === path.hand;
    const colour = isHand ? "#0072B2" : points.length > 1 ? "#D55E00" : "#666";
    const line = svg("polyline", {fill: "none", stroke: colour});
    const marker = svg("g", {fill: colour},
      svg("circle", {r: isHand ? 3 : 5, opacity: isHand ? 1 : 0.7}),
      svg("text", {"y": isHand ? -7 : 15, "text-anchor": "middle"}, name));
    return {points, line, marker};
  });
  const height = svg("text", {x: 4, y: MAP_SIDE - 5});
  const node = svg("svg", {
    "viewBox": `0 0 ${MAP_SIDE} ${MAP_SIDE}`, "role": "img",
    "aria-label": `Seen from above. ${title}`,
  }, tracks.flatMap(({line, marker}) => [line, marker]), height);
  const showStep = (step) => {
    const count = Math.max(1, path.steps.filter((one) => one <= step).length);
    for (const {points, line, marker} of tracks) {
      const past = points.slice(0, count).map(project);
      line.setAttribute("points", past.join(" "));
      marker.setAttribute("transform", `translate(${past.at(-1)})`);
    }
    const centimetres = (path.hand[count - 1][2] / 10).toFixed(0);
    height.textContent = `From above. The hand's height is ${centimetres} cm.`;
  };
  return {node, showStep};
}

for (const root of document.querySelectorAll(".explorer")) {
  const run = JSON.parse(root.querySelector("script").textContent);
  for (const suite of run.suites) {
    for (const cell of suite.cells) {
      cellsByAnchor.set(`#${cell.anchor}`, [run, suite, cell, cell.example]);
    }
  }
  drawExplorer(root, run);
}

document.addEventListener("click", (event) => {
  const chosen = cellsByAnchor.get(event.target.closest("a")?.hash);
  if (!chosen) return;
  event.preventDefault();
  openPanel(...chosen);
});
